//! The daemon comes and goes; the workloads and the lock do not.

use anyhow::{Result, ensure};

use super::{gate_says, has_last_write, is_locked, start_hold};
use crate::guest::Guest;

pub fn idle(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("0", "90s")?;
    let writer = guest.sh("systemctl show -P MainPID writer")?;

    guest.sh("systemctl restart node-watcher")?;
    ensure!(is_locked(guest)?, "no lock after a restart");

    // With the next daemon kept waiting, only systemd's fd store can be holding the lock.
    kill_and_keep_down(guest)?;
    ensure!(is_locked(guest)?, "the lock died with the daemon");
    let_it_return(guest)?;
    guest.until_status("the next daemon", |status| status["hold"]["state"] == "armed")?;
    ensure!(is_locked(guest)?, "no lock after kill -9");

    guest.sh("systemctl stop node-watcher")?;
    guest.until("! systemd-inhibit --list | grep node-watcher")?;
    guest.sh("systemctl start node-watcher")?;
    ensure!(is_locked(guest)?, "no lock after a start");

    // A daemon that hangs is replaced by the watchdog.
    guest.sh("mkdir -p /run/systemd/system/node-watcher.service.d")?;
    guest.write(
        "/run/systemd/system/node-watcher.service.d/dog.conf",
        "[Service]\nWatchdogSec=6s",
    )?;
    guest.sh("systemctl daemon-reload; systemctl restart node-watcher")?;
    let hung = guest.sh("systemctl show -P MainPID node-watcher")?;
    guest.sh(&format!("kill -STOP {hung}"))?;
    guest.until(&format!("! test -d /proc/{hung}"))?;
    guest.until_status("the next daemon", |status| status["hold"]["state"] == "armed")?;

    ensure!(guest.sh("systemctl show -P MainPID writer")? == writer, "the writer was stopped");
    guest.sh("mountpoint /srv/data")?;
    ensure!(guest.until_events("started", 6)?.events("drain-started").is_empty(), "a drain began");
    Ok(())
}

pub fn mid_drain(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("25", "90s")?;
    let before = start_hold(guest)?;

    kill_and_keep_down(guest)?;
    ensure!(is_locked(guest)? && guest.journal().going_down().is_err(), "the hold was dropped");
    let_it_return(guest)?;
    let after = guest.until_status("the drain to go on", |it| gate_says(it, "stop:writer", ""))?;
    let left = |status: &serde_json::Value| status["drain"]["seconds_left"].as_f64();
    ensure!(left(&after) < left(&before), "the deadline began again");

    let journal = guest.until_off()?;
    ensure!(journal.events("drain-started").len() == 1);
    ensure!(journal.event("drain-finished")?.at() < journal.going_down()?.at());
    has_last_write(&guest.disk)
}

fn kill_and_keep_down(guest: &mut Guest) -> Result<()> {
    guest.sh("mkdir -p /run/systemd/system/node-watcher.service.d; touch /run/wait")?;
    let wait = "[Service]\nExecStartPre=/bin/sh -c 'while test -e /run/wait; do sleep 0.2; done'";
    guest.write("/run/systemd/system/node-watcher.service.d/wait.conf", wait)?;
    guest.sh("systemctl daemon-reload; kill -9 $(systemctl show -P MainPID node-watcher)")?;
    guest.until("systemctl show -P SubState node-watcher | grep start-pre").map(drop)
}

fn let_it_return(guest: &mut Guest) -> Result<()> {
    guest.sh("rm /run/wait").map(drop)
}
