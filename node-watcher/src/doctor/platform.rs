//! How long the platform waits for a machine that it has told to stop. Only the firmware is asked.

use std::path::Path;
use std::time::Duration;

use fleet::finding::{Check, Finding};
use model::time::spoken;

pub const FIRMWARE: &str = "/sys/class/dmi/id";

/// For systemd's own shutdown, which comes after the hold.
const AFTER_HOLD: Duration = Duration::from_secs(20);

struct Platform {
    name: &'static str,
    /// A file of [`FIRMWARE`], and what it holds there.
    sign: (&'static str, &'static str),
    seconds: u64,
    /// How well the limit is known, and what is shorter still.
    note: &'static str,
}

const PLATFORMS: [Platform; 3] = [
    Platform {
        name: "EC2",
        sign: ("sys_vendor", "Amazon EC2"),
        seconds: 180,
        note: "it promises only \"a few minutes\", and gives a Spot instance 2m",
    },
    Platform {
        name: "GCE",
        sign: ("product_name", "Google Compute Engine"),
        seconds: 120,
        note: "it gives a Spot VM 30s",
    },
    Platform {
        name: "Azure",
        sign: ("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77"),
        seconds: 300,
        note: "that is an estimate, and it gives a Spot VM 30s",
    },
];

/// None on a machine that is on no platform that is known to have a limit.
pub fn limit(firmware: &Path, deadline: Duration) -> Option<Finding> {
    let is_here = |(file, value): (&str, &str)| {
        std::fs::read_to_string(firmware.join(file)).is_ok_and(|it| it.trim() == value)
    };
    let Platform { name, seconds, note, .. } = PLATFORMS.iter().find(|it| is_here(it.sign))?;
    let limit = Duration::from_secs(*seconds);
    let message = format!(
        "{name} cuts the power about {} after it has asked for a shutdown ({note})",
        spoken(limit)
    );
    Some(match deadline + AFTER_HOLD <= limit {
        true => Check::Platform.ok(message),
        false => Check::Platform.warning(
            format!("{message}, so a drain that takes its deadline of {} is cut off before it unmounts the volumes and records the result", spoken(deadline)),
            format!("set shutdown.deadline = \"{}s\", then `systemctl reload node-watcher`", (limit - AFTER_HOLD).as_secs()),
        ),
    })
}

#[cfg(test)]
mod tests {
    use fleet::finding::Level;

    use super::*;

    #[test]
    fn the_deadline_that_is_advised_passes() {
        let firmware = tempfile::tempdir().unwrap();
        let finding = |seconds| limit(firmware.path(), Duration::from_secs(seconds));
        assert!(finding(300).is_none());
        std::fs::write(firmware.path().join("product_name"), "Google Compute Engine\n").unwrap();
        assert!(finding(300).unwrap().fix.unwrap().contains("shutdown.deadline = \"100s\""));
        assert_eq!(finding(100).unwrap().level, Level::Ok);
    }
}
