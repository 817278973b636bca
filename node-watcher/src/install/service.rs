//! Has systemd and logind take up the files, or let go of them.

use std::process::Command;

use anyhow::{Context, Result};
use host::systemctl;
use host::systemd::{STOP_UNIT, UNIT};

use crate::config::Config;

/// An upgrade only restarts the daemon, whose lock waits in the fd store meanwhile. It leaves off
/// what an operator has turned off.
pub fn activate(is_first: bool) -> Result<()> {
    if is_first {
        systemctl::run(&["reenable", "--no-reload", UNIT])?;
    }
    reload_managers()?;
    if !systemctl::is_running() || is_forbidden() {
        return Ok(());
    }
    // A daemon that cannot start again would take the lock with it.
    Config::load(None).context("no daemon is started or restarted with a bad configuration")?;
    let started = match is_first {
        true => systemctl::run(&["restart", UNIT]),
        false => systemctl::run(&["try-restart", UNIT]),
    };
    started.context("the daemon does not start; see `journalctl -u node-watcher`")?;
    // While the machine boots, this waits for multi-user.target, which may be waiting for us.
    if is_first && systemctl::run(&["is-active", "multi-user.target"]).is_ok() {
        systemctl::run(&["start", STOP_UNIT])?;
    }
    Ok(())
}

/// Stopping the daemon empties the fd store, which ends the lock.
pub fn deactivate() -> Result<()> {
    systemctl::run(&["disable", "--no-reload", UNIT])?;
    if systemctl::is_running() {
        // An installation made by hand may have none.
        let _ = systemctl::run(&["stop", STOP_UNIT]);
        systemctl::run(&["stop", UNIT])?;
        // A unit that had failed would stay listed. One that had not is an error here.
        let _ = systemctl::run(&["reset-failed", STOP_UNIT, UNIT]);
    }
    Ok(())
}

pub fn reload_managers() -> Result<()> {
    // Without it, only `journalctl -x` is the poorer.
    let _ = Command::new("journalctl").arg("--update-catalog").output();
    if systemctl::is_running() {
        systemctl::run(&["daemon-reload"])?;
        if systemctl::run(&["is-active", "systemd-logind"]).is_ok() {
            systemctl::run(&["kill", "-s", "HUP", "systemd-logind"])?;
        }
    }
    Ok(())
}

/// Debian's way for an operator or an image builder to keep services from starting.
fn is_forbidden() -> bool {
    let asked = Command::new("/usr/sbin/policy-rc.d").args([UNIT, "start"]).output();
    asked.is_ok_and(|answer| answer.status.code() == Some(101))
}
