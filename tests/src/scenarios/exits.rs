//! Observe mode, and the two ways out of a hold.

use anyhow::{Result, ensure};

use super::{is_locked, says, start_hold};
use crate::guest::Guest;
use crate::journal::Journal;

pub fn observe(guest: &mut Guest) -> Result<()> {
    // An agent that nobody has configured the daemon for makes it observe by itself.
    guest.sh("cp /bin/sleep /usr/local/bin/kubelet; systemd-run --unit=agent kubelet infinity")?;
    let status =
        guest.until_status("observing", |status| status["hold"]["state"] == "observing")?;
    says(&status["problems"].to_string(), "kubelet runs here")?;
    guest.sh("systemctl stop agent")?;
    guest.until_status("the lock to return", |status| status["hold"]["state"] == "armed")?;

    guest.configure("[shutdown]\nmode = 'observe'")?;
    guest.mount_data()?;
    guest.start_writer("8", "90s")?;
    ensure!(!is_locked(guest)?, "an observer holds a lock");
    let plan = guest.sh_exits(1, "node-watcher drain")?;
    says(
        &plan,
        "Would stop writer.service, which uses /srv/data\nWould free volume /srv/data (/dev/vda)",
    )?;
    guest.sh("systemctl is-active writer; mountpoint /srv/data")?;

    guest.sh("systemctl poweroff")?;
    let journal = guest.until_off()?;
    let going_down = journal.going_down()?.at();
    let mut writer = journal.0.iter().filter(|entry| entry.field("UNIT") == "writer.service");
    ensure!(
        writer.all(|it| it.field("JOB_TYPE") != "stop" || it.at() > going_down),
        "it was drained"
    );
    ensure!(
        journal.events("drain-started").is_empty() && journal.events("gate-waiting").is_empty()
    );
    says(journal.event("would-drain")?.message(), "would stop writer.service")?;
    ensure!(journal.event("drain-finished")?.field("NW_OUTCOME") == "observed");
    Ok(())
}

pub fn hurry(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("forever", "1h")?;
    start_hold(guest)?;
    guest.sh("node-watcher hurry")?;

    let journal = guest.until_off()?;
    // "drained" can only be reached inside the hurried deadline.
    says(journal.event("hurried")?.message(), "ends within 8s")?;
    ensure!(journal.event("drain-finished")?.field("NW_OUTCOME") == "drained");
    ensure!(guest.disk.is_clean()?, "the disk was not cleanly unmounted");
    ended_promptly(&journal, journal.event("hurried")?.at())
}

pub fn bypass(guest: &mut Guest) -> Result<()> {
    // It lasts through a restart, until `resume`.
    guest.sh("node-watcher bypass --reason rehearsal; systemctl restart node-watcher")?;
    ensure!(!is_locked(guest)?, "a bypassed daemon took the lock");
    guest.sh("node-watcher resume")?;
    guest.until_status("the lock to return", |status| status["hold"]["state"] == "armed")?;

    guest.mount_data()?;
    guest.start_writer("forever", "15s")?;
    start_hold(guest)?;
    guest.sh("node-watcher bypass --reason 'fire in the hall'")?;
    let journal = guest.until_off()?;
    ensure!(journal.event("drain-unfinished")?.field("NW_OUTCOME") == "bypassed");
    let asked = journal.events("bypassed").last().map_or(f64::NAN, |entry| entry.at());
    ended_promptly(&journal, asked)?;

    // The next boot is armed again. This time the daemon is frozen, with no watchdog to help.
    guest.power_on()?;
    guest.sh("mkdir -p /run/systemd/system/node-watcher.service.d")?;
    guest
        .write("/run/systemd/system/node-watcher.service.d/dog.conf", "[Service]\nWatchdogSec=0")?;
    guest.sh("systemctl daemon-reload; systemctl restart node-watcher")?;
    guest.mount_data()?;
    guest.start_writer("forever", "15s")?;
    start_hold(guest)?;
    guest.sh("kill -STOP $(systemctl show -P MainPID node-watcher)")?;
    let asked: f64 = guest.sh("cut -d ' ' -f 1 /proc/uptime")?.parse()?;
    says(&guest.sh("node-watcher bypass --reason frozen")?, "did not answer")?;
    ended_promptly(&guest.until_off()?, asked)
}

/// The hold had five minutes left.
fn ended_promptly(journal: &Journal, asked: f64) -> Result<()> {
    let took = journal.going_down()?.at() - asked;
    println!("  released {took:.1} s after the operator asked");
    ensure!(took < 20.0, "the way out did not end the hold");
    Ok(())
}
