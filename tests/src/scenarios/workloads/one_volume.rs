//! `drain --volume` and `resume --volume`

use anyhow::{Result, ensure};

use super::{Events, is_resumed};
use crate::drive::Bus;
use crate::guest::Guest;
use crate::scenarios::disks::{is_authorised, is_not_authorised, mounted};
use crate::scenarios::{items, says};

pub fn story(guest: &mut Guest) -> Result<()> {
    mounted(guest, Bus::Virtio, "first", "partition")?;
    mounted(guest, Bus::Virtio, "second", "")?;
    guest.sh("service one '1 /srv/first/log'; service two '0 /srv/second/log'
        service both '0 /srv/first/both' RequiresMountsFor=/srv/second
        start one two both; have_started one two both")?;
    let mounts = guest.sh("mounts")?;
    let plan = guest.ask("drain --volume first --dry-run")?;
    ensure!(plan["stop"] == serde_json::json!(["both.service", "one.service"]), "{plan}");

    says(&guest.sh("node-watcher drain --volume first")?, "may be detached")?;
    is_authorised(guest, "serial", "first")?;
    guest.sh("all_active two; mountpoint /srv/second; systemctl restart node-watcher")?;
    let status = guest.ask("status")?;
    ensure!(
        status["drain"].is_null() && status["volume_drains"][0]["target"] == "first",
        "{status}"
    );
    ensure!(items(&guest.ask("facts")?).iter().all(|it| it["kind"] != "final"));

    // The service that needs both volumes waits for the second to come back.
    guest.sh("node-watcher drain --volume /srv/second")?;
    says(
        &guest.sh("node-watcher resume --volume /srv/first --dry-run")?,
        "Would mount /srv/first",
    )?;
    says(&guest.sh("node-watcher resume --volume /srv/first")?, "both.service stays stopped")?;
    is_not_authorised(guest, "serial", "first")?;
    is_authorised(guest, "serial", "second")?;
    guest.sh("all_active one; none_active both two")?;
    is_resumed(guest, &mounts)?;
    guest.sh("all_active one two both")?;
    ensure!(Events::read(guest)?.count("one ended") == 1);
    Ok(())
}
