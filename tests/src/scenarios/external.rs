//! An outside orchestrator does the work, and has to be both heard and believed.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{gate_says, has_last_write};
use crate::guest::Guest;

pub fn command(guest: &mut Guest) -> Result<()> {
    guest.configure(
        "[orchestrator]\nkind = 'external'\n[shutdown]\nleftovers = 'wait'\n\
         [external]\ncommand = ['sh', '-c', 'cat >/run/notice-$NODE_WATCHER_EVENT']",
    )?;
    guest.mount_data()?;
    guest.start_writer("0", "90s")?;
    guest.sh_exits(1, "node-watcher confirm")?;

    guest.sh("systemctl poweroff")?;
    guest.until_status("the orchestrator to be told", |it| gate_says(it, "cordon", "1 volume"))?;
    let notice: Value = serde_json::from_str(&guest.sh("cat /run/notice-drain")?)?;
    ensure!(notice["shutdown"] == "poweroff" && notice["volumes"][0]["source"] == "/dev/vda");

    // The volume is free, but nobody has confirmed.
    guest.sh("systemctl is-active writer; systemctl stop writer; umount /srv/data")?;
    still_held(guest, "confirm", "waiting for the orchestrator")?;

    // Confirmed, but the volume is mounted.
    guest.sh("mount /dev/vda /srv/data; node-watcher confirm")?;
    still_held(guest, "volume:", "still mounted")?;

    // Confirmed and out of the mount table, but still in use.
    guest.sh("systemd-run --unit=pin -p WorkingDirectory=/srv/data -p Type=exec sleep infinity")?;
    guest.sh("umount --lazy /srv/data")?;
    still_held(guest, "volume:", "of pin.service (working-directory")?;

    guest.sh("systemctl stop --no-block pin")?;
    let journal = guest.until_off()?;
    ensure!(journal.event("drain-finished")?.at() < journal.going_down()?.at());
    has_last_write(&guest.disk)
}

/// Sees the hold stay for several seconds of the daemon's own clock, blocked by one gate.
fn still_held(guest: &mut Guest, gate: &str, detail: &str) -> Result<()> {
    let elapsed = |status: &Value| status["drain"]["seconds_elapsed"].as_f64().unwrap_or_default();
    let first = guest.until_status(detail, |status| gate_says(status, gate, detail))?;
    let later = guest.until_status("time to pass", |it| elapsed(it) > elapsed(&first) + 4.0)?;
    ensure!(later["hold"]["state"] == "holding" && gate_says(&later, gate, detail), "{later}");
    let journal = guest.journal();
    ensure!(journal.going_down().is_err(), "the machine is going down");
    ensure!(journal.events("fact").iter().all(|fact| fact.field("NW_VERDICT") != "gone"));
    Ok(())
}
