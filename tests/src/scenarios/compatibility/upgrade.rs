//! The release's package is upgraded to the current one in the middle of a held power-off.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::super::{has_last_write, is_locked, items};
use super::{
    let_writer_stop, plug, release_verifies_log, start_blocked_writer, until_writer_blocks,
};
use crate::guest::Guest;
use crate::release::Version;
use crate::site::Site;

const DAEMON: &str = "$(systemctl show -P MainPID node-watcher)";

pub fn story(site: &Site) -> Result<()> {
    let guest = &mut Version::Release.guest(site, "one", &[Version::Current.package(site.lab)?])?;
    let fenced = plug(site, guest, "fenced")?;
    guest.sh(&format!(
        "node-watcher facts key >/root/keys
         mkdir /srv/fenced; mount {fenced} /srv/fenced; node-watcher release /srv/fenced"
    ))?;
    let fence = guest.sh("pgrep -x nw-fence")?;
    guest.mount_data()?;
    start_blocked_writer(guest)?;
    guest.sh("systemctl poweroff")?;
    let before = until_writer_blocks(guest)?;

    upgrade(guest)?;
    let after = until_writer_blocks(guest)?;
    let left = |status: &Value| status["drain"]["seconds_left"].as_f64();
    ensure!(left(&after) < left(&before), "the deadline began again");
    ensure!(after["hold"]["state"] == "holding" && after["problems"] == json!([]), "{after}");
    ensure!(is_locked(guest)? && guest.journal().going_down().is_err(), "the hold was dropped");

    // The release's fence process still stands, and the new daemon knows it.
    guest.sh(&format!("pgrep -x nw-fence | grep -x {fence}"))?;
    guest.sh_exits(32, &format!("mount {fenced} /srv/fenced"))?;
    ensure!(is_fenced(&after, &fenced), "the new daemon does not list the fence: {after}");
    let found = guest.ask("check /srv/fenced")?;
    ensure!(found["verdict"] == "gone" && found["fenced"] == true, "{found}");

    let_writer_stop(guest)?;
    let journal = guest.until_off()?;
    let finished = journal.event("drain-finished")?;
    ensure!(journal.events("drain-started").len() == 1, "the drain began again");
    ensure!(finished.at() < journal.going_down()?.at());
    ensure!(journal.events("released").iter().all(|it| it.at() >= finished.at()));
    has_last_write(&guest.disk)?;

    guest.power_on()?;
    guest.until("node-watcher doctor --strict")?;
    guest.sh(
        "node-watcher facts verify --keys /root/keys; node-watcher facts key | cmp - /root/keys",
    )?;
    let facts = guest.ask("facts")?;
    let last = items(&facts).iter().rfind(|it| it["kind"] == "final").context("no final fact")?;
    ensure!(last["outcome"] == "drained" && last["detach"] == true, "{last}");
    ensure!(is_fenced(last, &fenced), "the final fact has lost the fence: {last}");
    let report = guest.ask("report")?;
    ensure!(report["number"] == 1 && report["outcome"] == "drained", "two timelines: {report}");
    release_verifies_log(site, guest)
}

/// A watcher asks logind for its locks all the while.
fn upgrade(guest: &mut Guest) -> Result<()> {
    let old = guest.sh(&format!("echo {DAEMON}"))?;
    guest.sh(&format!(
        "(until test -e /run/upgraded; do
             systemd-inhibit --list | grep 'node-watcher.* shutdown ' >/dev/null || {{ echo 'the lock was absent'; exit 1; }}
         done) &
         dpkg -i /usr/local/bin/node-watcher.deb; touch /run/upgraded; wait $!
         test {DAEMON} != {old}; test /proc/{DAEMON}/exe -ef /usr/bin/node-watcher"
    ))
    .map(drop)
}

/// Whether a status or a final fact lists the device as gone and fenced.
fn is_fenced(listing: &Value, device: &str) -> bool {
    items(&listing["volumes"])
        .iter()
        .any(|it| it["source"] == device && it["verdict"] == "gone" && it["fenced"] == true)
}
