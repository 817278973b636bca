//! Time since boot, and which boot that is.

use std::io;
use std::time::Duration;

use model::time::BootTime;
use nix::time::{ClockId, clock_gettime};

pub fn now() -> BootTime {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has had this clock since 2.6");
    BootTime(0) + Duration::from(now)
}

/// For a time that systemd gives. It is late by any sleep of the machine since then.
pub fn from_monotonic(time: Duration) -> BootTime {
    let monotonic =
        clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has had this clock since 2.6");
    BootTime(0) + now().since(BootTime(0) + Duration::from(monotonic)) + time
}

/// Never returns if there is nothing to wait for.
pub async fn sleep_until(moment: Option<BootTime>) {
    match moment {
        Some(moment) => tokio::time::sleep(moment.since(now())).await,
        None => std::future::pending().await,
    }
}

pub fn boot_id() -> io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().replace('-', ""))
}
