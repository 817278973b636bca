//! A shutdown that does not happen.

use anyhow::{Result, ensure};

use super::{is_locked, items, says, start_hold};
use crate::guest::Guest;

pub fn resumes(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("5", "90s")?;

    // A logind that is restarted forgets the shutdown, and says nothing.
    start_hold(guest)?;
    guest.sh("systemctl restart systemd-logind")?;
    back_in_service(guest, 1)?;

    // This one is called off after the final fact: systemd refuses the job that logind asks for.
    guest.sh("mkdir /run/systemd/system/poweroff.target.d")?;
    guest.write(
        "/run/systemd/system/poweroff.target.d/no.conf",
        "[Unit]\nRequires=absent.service",
    )?;
    guest.sh("systemctl daemon-reload")?;
    start_hold(guest)?;
    back_in_service(guest, 2)?;
    let facts = guest.ask("facts")?;
    let story: Vec<String> = items(&facts)
        .iter()
        .skip_while(|fact| fact["detach"] != true)
        .map(|fact| format!("{} {}", fact["kind"], fact["volume"]["verdict"]))
        .collect();
    // The last one says that the shutdown's fence is dropped.
    ensure!(
        story == ["\"final\" null", "\"retraction\" null", "\"volume\" \"unknown\""],
        "{story:?}"
    );

    guest.sh("rm -r /run/systemd/system/poweroff.target.d; systemctl daemon-reload")?;
    start_hold(guest)?;
    guest.until_off()?;
    super::has_last_write(&guest.disk)
}

/// logind sends no signal for this.
pub fn by_shutdown_c(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("10", "90s")?;
    start_hold(guest)?;
    guest.sh("shutdown -c")?;
    back_in_service(guest, 1)
}

/// The boot id and /run stay, so the next daemon finds the state of a shutdown that has ended.
pub fn not_by_a_soft_reboot(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("1", "90s")?;
    guest.sh("setsid -f sh -c 'sleep 1; systemctl soft-reboot' >/dev/null 2>&1")?;
    let journal = guest.until_events("resumed", 1)?;
    ensure!(journal.events("shutdown-cancelled").is_empty(), "it was taken for a cancelled one");
    let facts: Vec<&str> = journal.events("fact").iter().map(|it| it.message()).collect();
    says(&facts.join("\n"), "soft-reboot ends as drained")?;
    says(&facts.join("\n"), "the machine has soft-rebooted")?;
    guest.until_events("armed", 2).map(drop)
}

fn back_in_service(guest: &mut Guest, times: usize) -> Result<()> {
    guest.until_events("resumed", times)?;
    guest.until_status("the lock", |status| status["hold"]["state"] == "armed")?;
    guest.sh("systemctl is-active writer; mountpoint /srv/data")?;
    ensure!(is_locked(guest)?, "logind does not know of the lock");
    Ok(())
}
