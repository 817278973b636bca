//! Units are stopped by their own systemd, in its order, and with their triggers disarmed.

use anyhow::{Result, ensure};

use super::{Events, is_resumed, round_trip};
use crate::drive::Bus;
use crate::guest::Guest;
use crate::scenarios::disks::mounted;
use crate::scenarios::says;

pub fn order_and_triggers(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh(r#"service db '0 /srv/data/db'
        service shop 1 Wants=db.service After=db.service
        service kiosk 1 After=tier.target
        unit tier.target '[Unit]' After=shop.service
        service rare '0 /srv/data/rare closed' RequiresMountsFor=/srv/data
        service ssh 0 After=db.service
        service bystander 0
        unit once.service '[Unit]' After=db.service '[Service]' Type=oneshot RemainAfterExit=yes "ExecStart=sh -c 'echo once ran 0 >>/var/lab/events'"
        unit job.service '[Unit]' RequiresMountsFor=/srv/data '[Service]' Type=oneshot 'ExecStart=touch /srv/data/job'
        unit job.timer '[Timer]' OnActiveSec=1h
        unit job.path '[Path]' PathChanged=/run/go
        unit off.timer '[Timer]' OnActiveSec=1h Unit=job.service
        start db shop tier.target kiosk rare ssh bystander once job.timer job.path
        have_started db shop kiosk rare"#)?;
    let (mounts, plan) = (guest.sh("mounts")?, guest.sh("node-watcher drain --dry-run")?);
    for line in [
        "shop.service, which is ordered after db.service",
        "rare.service, which uses /srv/data",
        "job.timer, which would start job.service",
    ] {
        says(&plan, line)?;
    }
    guest.sh("node-watcher drain; touch /run/go; all_active ssh bystander once")?;
    guest.sh_exits(3, "systemctl is-active job.timer job.path rare")?;
    let events = Events::read(guest)?;
    events.are_in_order(&["kiosk ended", "shop TERM", "shop ended", "db TERM"])?;
    guest.sh("systemctl kill -s KILL node-watcher")?;
    guest.until_status("the next daemon", |it| it["hold"]["state"] == "armed")?;
    is_resumed(guest, &mounts)?;
    guest.sh("all_active db shop kiosk rare job.timer job.path; none_active off.timer")?;
    ensure!(Events::read(guest)?.count("once ran") == 1);
    Ok(())
}

pub fn user_units(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("chmod 777 /srv/data; add_app_user
        user_service writer '1 /srv/data/writer'; user_service client 1 After=writer.service
        user_service rare '0 /srv/data/rare closed' RequiresMountsFor=/srv/data; user_service other 0
        as_app systemctl --user start writer client rare other; have_started writer client rare other")?;
    let said = round_trip(guest, "as_app systemctl --user is-active other")?;
    says(&said, "stop:user@1500.service/writer.service")?;
    guest.until(
        "test $(grep -c ' started ' /var/lab/events) = 7; grep 'last write' /srv/data/rare",
    )?;
    Events::read(guest)?.are_in_order(&["client ended", "writer TERM", "writer ended"])
}

pub fn automounts(guest: &mut Guest) -> Result<()> {
    let (by_systemd, _) = mounted(guest, Bus::Virtio, "one", "")?;
    let (by_autofs, _) = mounted(guest, Bus::Virtio, "two", "")?;
    guest.sh(&format!(
        "umount /srv/one /srv/two; echo '{} /srv/one ext4 x-systemd.automount,noauto' >>/etc/fstab
         echo '/srv/auto /etc/auto.lab' >/etc/auto.master; echo 'two -fstype=ext4 :{}' >/etc/auto.lab
         service one '1 /srv/one/log'; service two '1 /srv/auto/two/log'
         start srv-one.automount autofs; start one two; have_started one two",
        by_systemd.node(),
        by_autofs.node()
    ))?;
    round_trip(guest, "! cat /srv/one/kept && ! cat /srv/auto/two/kept")?;
    guest.sh("all_active srv-one.automount autofs one two; grep 'last write' /srv/one/log; grep 'last write' /srv/auto/two/log").map(drop)
}

/// Neither service ever touches the volume.
pub fn namespace_copies(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh(r#"echo kept >/srv/data/file
        unit brief.service '[Service]' "ExecStart=sh -c 'unshare -m sh /run/brief && touch /run/ended; exec sleep 1d'"
        echo 'touch /run/copied; while grep -q /srv/data /proc/1/mounts; do sleep 0.2; done; sleep 2' >/run/brief
        unit lasting.service '[Service]' "ExecStart=unshare -m sh -c 'mount -o remount,bind,ro /srv/data; touch /run/private; exec sleep 1d'"
        start brief lasting; await test -e /run/copied -a -e /run/private"#)?;
    let pids = guest.sh("systemctl show -P MainPID brief lasting")?;
    round_trip(guest, "test -e /run/ended")?;
    ensure!(
        guest.sh("systemctl show -P MainPID brief lasting")? == pids,
        "a bystander was stopped"
    );
    let inside = "nsenter -m -t $(systemctl show -P MainPID lasting)";
    guest
        .sh(&format!("{inside} grep kept /srv/data/file; ! {inside} touch /srv/data/file"))
        .map(drop)
}
