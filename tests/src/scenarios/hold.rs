//! The main job: a real shutdown, held.

use anyhow::{Context, Result, bail, ensure};

use super::{has_last_write, items, says, start_hold};
use crate::guest::Guest;
use crate::wait_for;

pub fn slow_writer(guest: &mut Guest) -> Result<()> {
    held_poweroff(guest)?;
    // The notice lists what waits a moment after the drain begins. A slower guest is still at its cordon.
    says(&guest.console()?, "stop:writer.service")
}

pub fn held_poweroff(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("15", "90s")?;
    guest.sh("systemctl poweroff")?;
    disk_is_free_before_systemd_begins(guest)?;

    let journal = guest.until_off()?;
    let facts = journal.events("fact");
    let gone = facts.iter().find(|fact| fact.field("NW_VERDICT") == "gone").context("no gone")?;
    says(gone.message(), "volume /srv/data (/dev/vda) is gone (proof: exclusive-open)")?;
    ensure!(gone.field("NW_VOLUME") == "/srv/data" && gone.field("NW_DEVICE") == "/dev/vda");
    let last = facts.last().context("no facts")?;
    says(last.message(), "poweroff ends as drained: 1 of 1 volumes gone, may be detached")?;
    let going_down = journal.going_down()?.at();
    ensure!(gone.at() < last.at() && last.at() < going_down, "the facts came too late");
    let stopping = journal.0.iter().filter(|entry| entry.field("JOB_TYPE") == "stop");
    let held = journal.event("drain-started")?.at()..last.at();
    let early: Vec<&str> =
        stopping.filter(|it| held.contains(&it.at())).map(|it| it.field("UNIT")).collect();
    ensure!(early.iter().all(|unit| *unit == "writer.service"), "stopped early: {early:?}");

    let console = guest.console()?;
    for notice in ["holding the poweroff, for 4m", "node-watcher hurry"] {
        says(&console, notice)?;
    }
    has_last_write(&guest.disk)
}

pub fn without_daemon(guest: &mut Guest) -> Result<()> {
    guest.sh("systemctl stop node-watcher")?;
    guest.mount_data()?;
    guest.start_writer("15", "90s")?;
    guest.sh("systemctl poweroff")?;
    let Err(error) = disk_is_free_before_systemd_begins(guest) else {
        bail!("the slow-writer scenario passes without the daemon, and so shows nothing");
    };
    says(&error.to_string(), "not cleanly unmounted")?;
    ensure!(guest.until_off()?.events("fact").iter().all(|it| it.field("NW_VERDICT") != "gone"));
    Ok(())
}

/// Takes the disk as a storage system would: at the first word that the node is done with it.
fn disk_is_free_before_systemd_begins(guest: &mut Guest) -> Result<()> {
    wait_for("a gone, or the shutdown itself", || {
        let journal = guest.journal();
        let gone = journal.events("fact").iter().any(|fact| fact.field("NW_VERDICT") == "gone");
        Ok((gone || journal.going_down().is_ok()).then_some(()))
    })?;
    has_last_write(&guest.disk.snapshot()?)
}

pub fn never_stops(guest: &mut Guest) -> Result<()> {
    guest.configure("[shutdown]\ndeadline = '12s'")?;
    guest.mount_data()?;
    // systemd's own patience ends after ours, so that the guest does go down.
    guest.start_writer("forever", "22s")?;
    start_hold(guest)?;

    let journal = guest.until_off()?;
    let end = journal.event("drain-unfinished")?;
    ensure!(end.field("NW_OUTCOME") == "deadline");
    says(end.message(), "stop:writer.service: stopping slow-writer[")?;
    let began = journal.event("drain-started")?.at();
    let held = journal.going_down()?.at() - began;
    ensure!((11.0..21.0).contains(&held), "a deadline of 12 s held for {held:.1} s");

    guest.power_on()?;
    let facts = guest.ask("facts")?;
    ensure!(!facts.to_string().contains("\"gone\""), "a false gone: {facts}");
    let last =
        items(&facts).iter().find(|fact| fact["kind"] == "final").context("no final fact")?;
    ensure!(last["detach"] == false && last["volumes"][0]["verdict"] == "mounted", "{last}");
    says(&guest.sh("node-watcher status")?, "poweroff, deadline after")?;
    let metrics = guest.sh("curl -sf http://127.0.0.1:9917/metrics")?;
    says(&metrics, "node_watcher_previous_shutdown{outcome=\"deadline\"} 1")?;
    guest.sh("curl -sf http://127.0.0.1:9917/metrics | promtool check metrics").map(drop)
}

pub fn short_limit(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("forever", "20s")?;
    guest.sh("systemctl stop node-watcher-stop")?;
    guest.write("/etc/systemd/logind.conf.d/zzz-later.conf", "[Login]\nInhibitDelayMaxSec=10")?;
    guest.sh("systemctl kill -s HUP systemd-logind")?;
    let status = guest.until_status("the new limit", |it| it["hold"]["deadline_seconds"] == 7.0)?;
    says(&status["problems"].to_string(), "logind waits only 10s")?;

    guest.sh("systemctl reboot")?;
    let journal = guest.until_off()?;
    says(journal.event("drain-started")?.message(), "Holding the reboot for up to 7s")?;
    ensure!(journal.event("drain-unfinished")?.field("NW_OUTCOME") == "deadline");
    let overruled = journal.0.iter().any(|entry| entry.message().contains("inhibitor timeout"));
    ensure!(!overruled, "logind had to end the hold");
    Ok(())
}

pub fn unheld(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("systemctl stop node-watcher-stop; systemctl start --no-block reboot.target")?;
    guest.until_off()?;
    guest.power_on()?;
    let previous = &guest.ask("status")?["previous_shutdown"];
    ensure!(previous["outcome"] == "unheld" && previous["shutdown"] == "reboot", "{previous}");
    ensure!(!guest.ask("facts")?.to_string().contains("\"detach\":true"));
    Ok(())
}
