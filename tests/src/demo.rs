//! `cargo xtask demo`: a held power-off, told as it happens.

use anyhow::{Result, ensure};

use crate::guest::Guest;
use crate::image::Debian;
use crate::{Lab, Story, wait_for};

pub fn demo(lab: &Lab) -> Result<()> {
    println!("Booting a throwaway Debian guest with node-watcher installed...");
    lab.play("demo", Story::Alone(Debian::Twelve, story))
}

fn story(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("15", "90s")?;
    println!("writer.service appends to /srv/data, and needs 15 s to stop.");
    for command in ["node-watcher status", "node-watcher volumes"] {
        println!("\nguest# {command}\n{}", guest.sh(command)?);
    }

    println!("\nguest# systemctl poweroff");
    let mut shown = guest.journal().0.len();
    guest.sh("systemctl poweroff")?;
    wait_for("the guest to go down", || {
        let off = guest.is_off()?;
        for entry in guest.journal().0.iter().skip(shown) {
            shown += 1;
            let source = entry.field("SYSLOG_IDENTIFIER");
            if matches!(source, "node-watcher" | "systemd-logind") {
                println!("[{:6.1}] {source}: {}", entry.at(), entry.message());
            }
        }
        Ok(off.then_some(()))
    })?;

    ensure!(guest.disk.is_clean()?, "the disk is not clean");
    let log = guest.disk.read("/log")?;
    let last = log.lines().last().unwrap_or_default();
    println!("\nThe guest is off. From outside, its disk is clean, and the log ends: {last}");
    Ok(())
}
