//! What /etc/crypttab says of an encrypted mapping.

use std::path::Path;

/// Whether the mapping is listed, and if so, whether systemd can open it with nobody to ask.
pub fn opens_unattended(name: &str) -> Option<bool> {
    let table = std::fs::read("/etc/crypttab").ok()?;
    look_up(&String::from_utf8_lossy(&table), name, |file| Path::new(file).exists())
}

fn look_up(table: &str, name: &str, exists: impl Fn(&str) -> bool) -> Option<bool> {
    let mut lines = table.trim_start_matches('\u{feff}').lines().map(str::split_whitespace);
    let mut fields = lines.find_map(|mut fields| (fields.next()? == name).then_some(fields))?;
    let key = fields.nth(1).filter(|it| !["none", "-"].contains(it));
    let options: Vec<&str> = fields.next().unwrap_or_default().split(',').collect();
    let has = |option: &str| options.iter().any(|it| it.split('=').next() == Some(option));
    // The first two format the device as they open it, and systemd ignores the third.
    if has("swap")
        || has("tmp")
        || has("keyscript")
        || key.is_some_and(|it| it.starts_with("/dev/") && it.ends_with("random"))
    {
        return Some(false);
    }
    let has_key = match key {
        Some(file) => exists(file),
        None => {
            ["/etc", "/run"].iter().any(|it| exists(&format!("{it}/cryptsetup-keys.d/{name}.key")))
        }
    };
    Some(has_key || has("tpm2-device") && !has("tpm2-pin"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mapping_with_a_lasting_key_opens_unattended() {
        let table = "\u{feff}file /dev/vdb /root/key luks\r\n# hidden /dev/vdb /root/key\n\n\
            typed\tUUID=1 none luks\nbare /dev/vdc\nlost /dev/vdc /root/lost\nfound /dev/vdc -\n\
            chip /dev/vdd - tpm2-device=auto\npin /dev/vdd - tpm2-device=auto,tpm2-pin=yes\n\
            scratch /dev/vde /root/key tmp=ext4\nrandom /dev/vde /dev/urandom plain";
        let exists = |file: &str| {
            ["/root/key", "/dev/urandom", "/etc/cryptsetup-keys.d/found.key"].contains(&file)
        };
        for name in ["file", "found", "chip"] {
            assert_eq!(look_up(table, name, exists), Some(true), "{name}");
        }
        for name in ["typed", "bare", "lost", "pin", "scratch", "random"] {
            assert_eq!(look_up(table, name, exists), Some(false), "{name}");
        }
        assert_eq!(look_up(table, "hidden", exists), None);
    }
}
