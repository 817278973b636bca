//! Things go wrong in the middle of a drain.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{gate_says, has_last_write, is_locked, items, says, start_hold};
use crate::guest::Guest;

const DAEMON: &str = "$(systemctl show -P MainPID node-watcher)";

fn override_unit(guest: &mut Guest, settings: &str) -> Result<()> {
    guest.sh("mkdir -p /run/systemd/system/node-watcher.service.d")?;
    guest.write("/run/systemd/system/node-watcher.service.d/lab.conf", settings)?;
    guest.sh("systemctl daemon-reload; systemctl restart node-watcher").map(drop)
}

fn seconds_left(guest: &mut Guest) -> Result<f64> {
    let status = guest
        .until_status("the drain", |it| gate_says(it, "stop:writer", "stopping slow-writer"))?;
    Ok(status["drain"]["seconds_left"].as_f64().unwrap_or_default())
}

pub fn story(guest: &mut Guest) -> Result<()> {
    guest.sh("node-watcher facts key >/root/keys")?;
    bad_state_disk(guest)?;
    hung_start(guest)?;
    upsets(guest)?;
    guest.power_on()?;
    killed_at_each_step(guest)?;
    crash_loop(guest)
}

/// The volume is still unmounted, and nobody is told that it is gone.
fn bad_state_disk(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    let state = "/var/lib/node-watcher";
    for (fault, cause) in [
        (
            format!("mount -t tmpfs -o size=64k full {state}; head -c 64k /dev/zero >{state}/fill"),
            "No space left",
        ),
        (format!("mount --bind -o ro {state} {state}"), "Read-only file system"),
    ] {
        guest.sh(&format!("systemctl stop node-watcher; {fault}; systemctl start node-watcher"))?;
        ensure!(is_locked(guest)?);
        says(&guest.sh_exits(1, "node-watcher drain")?, cause)?;
        ensure!(
            guest.ask("volumes")?.to_string().matches("\"gone\"").count() == 0
                && guest.disk.is_clean()?
        );
        guest.sh(&format!("node-watcher resume; systemctl stop node-watcher; umount {state}; systemctl start node-watcher"))?;
    }
    Ok(())
}

/// To open a named pipe hangs as a dead disk would.
fn hung_start(guest: &mut Guest) -> Result<()> {
    let key = "/var/lib/node-watcher/key.json";
    guest
        .sh(&format!("mv {key} /root; mkfifo {key}; systemctl restart --no-block node-watcher"))?;
    guest.until("journalctl -u node-watcher | grep 'Start-up hangs'")?;
    guest.until("! systemd-inhibit --list | grep 'node-watcher.* shutdown '")?;
    guest.sh(&format!("mv /root/key.json {key}; kill -9 {DAEMON}"))?;
    guest.until("systemd-inhibit --list | grep 'node-watcher.* shutdown '").map(drop)
}

/// None of these ends a drain, or moves its deadline later.
fn upsets(guest: &mut Guest) -> Result<()> {
    override_unit(guest, "[Unit]\nStartLimitIntervalSec=0\n[Service]\nWatchdogSec=10s")?;
    guest.configure("shutdown.deadline = '10m'")?;
    guest.start_writer("forever", "1h")?;
    let survive = |guest: &mut Guest, upsets: &[&str]| {
        for upset in upsets {
            let before = seconds_left(guest)?;
            guest.sh(upset)?;
            let after = seconds_left(guest)?;
            ensure!(
                after < before && after > before - 200.0,
                "`{upset}`: {before} s left, and then {after}"
            );
            guest.until("systemd-inhibit --list | grep 'node-watcher.* shutdown '")?;
        }
        Ok(())
    };
    // logind forgets a shutdown when it or the bus restarts, so these two meet a commanded drain.
    guest.sh("node-watcher drain --detach")?;
    survive(
        guest,
        &[
            "systemctl restart systemd-logind",
            "systemctl restart dbus; systemctl restart systemd-logind",
        ],
    )?;
    guest.until_status("a new lock", |it| it["problems"] == serde_json::json!([]))?;
    guest.sh("systemctl poweroff")?;
    guest.until_status("the hold", |it| it["hold"]["state"] == "holding")?;
    let flood = "python3 -c 'import os\nname = os.open(\"/proc/self/comm\", os.O_WRONLY)\nfor _ in range(30000): os.write(name, b\"flood\")'";
    let hog = "python3 -c 'hog = []\nwhile True: hog.append(b\"x\" * 2**24)'";
    survive(
        guest,
        &[
            "cp /usr/bin/node-watcher /usr/bin/new; mv /usr/bin/new /usr/bin/node-watcher; systemctl restart node-watcher",
            "date -s '+1 day'",
            "date -s '-2 days'",
            &format!("pid={DAEMON}; kill -STOP $pid; {flood}; kill -CONT $pid"),
            &format!("pid={DAEMON}; kill -STOP $pid; while test -d /proc/$pid; do sleep 0.5; done"),
            &format!(
                "! systemd-run --wait -p OOMScoreAdjust=1000 {hog}; dmesg | grep 'Out of memory: Killed.*python3'"
            ),
        ],
    )?;
    ensure!(guest.journal().going_down().is_err(), "the hold was dropped");
    guest.sh("systemctl kill -s KILL writer")?;
    let journal = guest.until_off()?;
    journal.event("events-lost")?;
    ensure!(
        journal.event("drain-finished")?.at() < journal.going_down()?.at()
            && guest.disk.is_clean()?
    );
    Ok(())
}

fn killed_at_each_step(guest: &mut Guest) -> Result<()> {
    override_unit(guest, "[Unit]\nStartLimitIntervalSec=0")?;
    guest.mount_data()?;
    guest.start_writer("8", "90s")?;
    guest.write("/run/assassin.py", include_str!("../../guest/assassin.py"))?;
    guest.sh("systemd-run --unit=assassin -p Nice=-10 -p Type=exec python3 /run/assassin.py")?;
    let since = guest.ask("status")?["last_fact"].clone();
    guest.sh("sleep 2; systemctl poweroff")?;
    let journal = guest.until_off()?;
    let kills = journal.0.iter().filter(|it| it.message().starts_with("killed in")).count();
    println!("  killed in {kills} states");
    ensure!(kills >= 5 && journal.event("drain-finished")?.at() < journal.going_down()?.at());
    has_last_write(&guest.disk)?;

    // Every fact that was published is still there, and they all verify.
    guest.power_on()?;
    guest.sh("node-watcher facts verify --keys /root/keys")?;
    let facts = guest.ask(&format!("facts --since {since}"))?;
    let has = |seq: &str| items(&facts).iter().any(|it| it["seq"].as_u64() == seq.parse().ok());
    ensure!(journal.events("fact").iter().all(|it| has(it.field("NW_SEQ"))));
    ensure!(items(&facts).iter().any(|it: &Value| it["detach"] == true), "{facts}");
    Ok(())
}

fn crash_loop(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("forever", "15s")?;
    start_hold(guest)?;
    guest.write(
        "/usr/bin/broken",
        "#!/bin/bash\ntest $1 = run && exit 1\nexec -a $0 /usr/bin/real \"$@\"",
    )?;
    guest.sh(&format!("cd /usr/bin; chmod +x broken; mv node-watcher real; mv broken node-watcher; kill -9 {DAEMON}"))?;
    let journal = guest.until_off()?;
    says(&journal.as_text(), "the daemon keeps failing")?;
    ensure!(journal.events("fact").is_empty());
    Ok(())
}

pub fn unprivileged(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("0", "90s")?;
    guest.sh(&format!("test $(readlink /proc/{DAEMON}/ns/mnt) = $(readlink /proc/1/ns/mnt); grep 'Seccomp:.*2' /proc/{DAEMON}/status"))?;
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    let name = guest.sh(&format!(
        "busctl list --no-legend | awk -v pid={DAEMON} '$2 == pid {{print $1; exit}}'"
    ))?;
    for to in [String::new(), format!("--destination={name}")] {
        guest.sh(&format!("{nobody} busctl emit {to} /org/freedesktop/login1 org.freedesktop.login1.Manager PrepareForShutdown b true"))?;
    }
    for attempt in [
        "node-watcher drain",
        "node-watcher bypass --reason mine",
        "node-watcher facts key",
        "touch /var/lib/node-watcher/facts.log",
    ] {
        guest.sh(&format!("! {nobody} {attempt}"))?;
    }
    // Nor does the name of a cluster's agent disarm it.
    guest.sh(&format!(
        "install -m 4755 /bin/sleep /usr/local/bin/kubelet; setsid -f {nobody} kubelet 1d"
    ))?;
    guest.until("node-watcher ps | grep kubelet")?;
    let status = guest.ask("status")?;
    ensure!(status["drain"].is_null() && status["hold"]["state"] == "armed", "{status}");
    guest.sh("systemctl is-active writer").map(drop)
}
