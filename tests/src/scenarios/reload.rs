//! Reloads, as logind and systemd see them.

use anyhow::{Result, ensure};

use crate::guest::Guest;

const PID: &str = "systemctl show -P MainPID node-watcher";
const HAS_BOTH_LOCKS: &str = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 \
    org.freedesktop.login1.Manager DelayInhibited | grep shutdown:sleep";

/// logind announces what is inhibited after each lock that comes or goes.
pub fn keeps_its_locks(guest: &mut Guest) -> Result<()> {
    guest.until(HAS_BOTH_LOCKS)?;
    guest.sh("systemd-run --unit monitor -p StandardOutput=file:/run/monitor \
        busctl monitor --json=short --match type=signal,path=/org/freedesktop/login1")?;
    guest.until(
        "systemd-inhibit --mode=delay --what=sleep true; grep DelayInhibited /run/monitor",
    )?;
    let before = guest.sh("grep -c DelayInhibited /run/monitor")?.parse::<usize>()?;
    for _ in 0..3 {
        guest.sh("systemctl reload node-watcher")?;
        guest.until_status("the lock", |status| status["hold"]["state"] == "armed")?;
    }
    // Each reload takes two new locks, and then closes the two old ones.
    guest.until(&format!("test $(grep -c DelayInhibited /run/monitor) -ge {}", before + 10))?;
    let gaps = guest.sh("grep DelayInhibited /run/monitor | grep -v shutdown:sleep || true")?;
    ensure!(gaps.is_empty(), "a lock was absent:\n{gaps}");
    Ok(())
}

/// The new daemon's start waits for its state, which comes through a pipe.
pub fn outlasts_the_watchdog(guest: &mut Guest) -> Result<()> {
    guest.sh("mkdir -p /run/systemd/system/node-watcher.service.d")?;
    guest.write(
        "/run/systemd/system/node-watcher.service.d/watchdog.conf",
        "[Service]\nWatchdogSec=15s",
    )?;
    guest.sh("systemctl daemon-reload; systemctl restart node-watcher")?;
    guest.until(HAS_BOTH_LOCKS)?;
    let pid = guest.sh(PID)?;
    guest.sh("cd /run/node-watcher; mv state.json /run/state.json; mkfifo state.json
        systemctl kill -s HUP --kill-who=main node-watcher; sleep 20")?;
    ensure!(guest.sh(PID)? == pid, "the watchdog has ended the reload");
    guest.sh(HAS_BOTH_LOCKS)?;
    guest.sh(
        "test -p /run/node-watcher/state.json; cat /run/state.json >/run/node-watcher/state.json",
    )?;
    guest.until_status("the lock", |status| status["hold"]["state"] == "armed")?;
    ensure!(guest.sh(PID)? == pid);
    Ok(())
}
