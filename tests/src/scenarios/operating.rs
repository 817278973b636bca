//! What an operator does between shutdowns: `doctor`, reloads, and `report`.

use anyhow::{Context, Result, ensure};

use super::{is_locked, items, says, start_hold};
use crate::guest::Guest;

const CONFIG: &str = "/etc/node-watcher/config.toml";

/// Waits until `doctor` has a finding of this check and level, with a fix.
pub fn until_found(guest: &mut Guest, level: &str, check: &str, words: &str) -> Result<()> {
    let mut last = String::new();
    let found = crate::wait_for(&format!("a {level} of {check}"), || {
        let report = guest.ask("doctor")?;
        last = report.to_string();
        let is_it = |it: &serde_json::Value| {
            it["check"] == check
                && it["level"] == level
                && it.to_string().contains(words)
                && it["fix"].is_string()
        };
        Ok(items(&report["findings"]).iter().any(is_it).then_some(report))
    });
    ensure!(found.context(last)?["protected"] == (level == "warning"));
    Ok(())
}

pub fn doctor(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.until("node-watcher doctor --strict")?;
    guest.start_writer("0", "1h")?;
    until_found(guest, "warning", "grace-periods", "writer.service (1h)")?;
    guest.sh("node-watcher doctor; systemctl stop writer")?;
    let (cap, unit) =
        ("/etc/systemd/logind.conf.d/zzz.conf", "/run/systemd/system/node-watcher.service.d");
    let restart = "systemctl daemon-reload; systemctl restart node-watcher";
    let hup = "systemctl kill -s HUP systemd-logind";
    #[rustfmt::skip]
    let faults: [[&str; 5]; 11] = [
        [&format!("printf '[Login]\\nInhibitDelayMaxSec=30' >{cap}; {hup}"), "warning", "logind-limit", cap, &format!("rm {cap}; {hup}")],
        ["systemctl stop node-watcher-stop", "failure", "ordering", "skips logind", "systemctl start node-watcher-stop"],
        ["mv /usr/bin/node-watcher /usr/local/bin", "failure", "ordering", "is not there", "mv /usr/local/bin/node-watcher /usr/bin"],
        ["systemctl disable node-watcher", "failure", "ordering", "next boot", "systemctl enable node-watcher"],
        ["systemctl stop node-watcher", "failure", "lock", "lists no lock", "systemctl start node-watcher"],
        ["node-watcher bypass --reason lab", "failure", "lock", "bypassed: lab", "node-watcher resume"],
        [&format!("mkdir {unit}; printf '[Service]\\nPrivateTmp=yes' >{unit}/a.conf; {restart}"), "failure", "namespace", "PrivateTmp", &format!("rm -r {unit}; {restart}")],
        ["cp /bin/sleep /usr/local/bin/kubelet; systemd-run -u agent kubelet 1d", "failure", "orchestrator", "kubelet runs here", "systemctl stop agent"],
        ["systemd-run -u pin unshare -m sleep 1d", "warning", "pins", "pin.service", "systemctl stop pin"],
        [&format!("echo 'shutdown.deadline = 5' >{CONFIG}"), "failure", "config", "shutdown.deadline", &format!("rm {CONFIG}")],
        [&format!("echo 'daemon.ebpf = false' >{CONFIG}; systemctl reload node-watcher"), "warning", "kernel", "no process probes", &format!("rm {CONFIG}; systemctl reload node-watcher")],
    ];
    for [cause, level, check, words, cure] in faults {
        guest.sh(cause)?;
        until_found(guest, level, check, words)?;
        guest.sh_exits(1, "node-watcher doctor --strict")?;
        guest.sh(cure)?;
        guest.until("node-watcher doctor --strict")?;
    }
    Ok(())
}

pub fn reload_and_report(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("forever", "20s")?;
    // A restart first, so that the lock has come from the fd store.
    guest.configure("")?;
    guest.write(CONFIG, "shutdown.deadline = '12 sec'")?;
    until_found(guest, "warning", "config", "have changed")?;
    guest.sh("systemctl reload node-watcher")?;
    ensure!(guest.ask("status")?["hold"]["deadline_seconds"] == 12.0 && is_locked(guest)?);

    guest.write(CONFIG, "shutdown.deadline = 'soon'")?;
    guest.sh_exits(1, "systemctl reload node-watcher")?;
    guest.sh("systemctl kill -s HUP --kill-who=main node-watcher")?;
    guest.until(
        "journalctl -u node-watcher | grep 'old configuration stays in force.*config.toml:1'",
    )?;
    says(&guest.sh("curl -s 127.0.0.1:9917/metrics")?, "node_watcher_deadline_seconds 12")?;
    guest.write(CONFIG, "shutdown.deadline = '12s'")?;
    guest.sh("systemctl reload node-watcher; systemctl is-active writer")?;

    start_hold(guest)?;
    says(&guest.sh_exits(1, "node-watcher reload")?, "a drain is under way")?;
    let journal = guest.until_off()?;
    let (released, going_down) = (journal.event("released")?.at(), journal.going_down()?.at());
    ensure!(going_down - released < 60.0, "a copy of the lock outlived the reload");

    guest.power_on()?;
    let report = guest.sh("node-watcher report")?;
    for words in [
        "deadline after 1",
        "Blocked  stop:writer.service: stopping slow-writer",
        "volume:/srv/data",
    ] {
        says(&report, words)?;
    }
    says(&guest.sh("node-watcher report --list")?, "poweroff  deadline")?;
    says(
        &guest.sh("node-watcher report 1 --html /run/page; cat /run/page")?,
        "<title>poweroff of lab: deadline",
    )?;
    guest.mount_data()?;
    guest.until("journalctl -b NW_VOLUME=/srv/data | grep 'is mounted, and managed'")?;
    guest.until("journalctl -b MESSAGE_ID=c09f894caca64d72a9b0332404c8426e | grep Armed").map(drop)
}
