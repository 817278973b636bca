//! A fact that authorises a detach stays true, or is retracted.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    final_fact, has_free_disk, is_authorised, is_not_authorised, is_released, mounted,
    read_by_hand, stays_untouched, uuid_of,
};
use crate::drive::{Bus, Drive};
use crate::guest::Guest;
use crate::scenarios::items;
use crate::scenarios::network::NFS_SERVER;
use crate::wait_for;

/// The daemon has to notice by itself: nothing asks it for a proof meanwhile.
fn until_retracted(guest: &mut Guest, serial: &str) -> Result<()> {
    wait_for(&format!("the fact about {serial} to be retracted"), || {
        let facts = guest.ask("facts")?;
        Ok(read_by_hand(items(&facts), "serial", serial).is_none().then_some(()))
    })?;
    is_not_authorised(guest, "serial", serial)
}

pub fn disk_returns(guest: &mut Guest) -> Result<()> {
    let (mut drive, _) = mounted(guest, Bus::Virtio, "returns", "")?;
    guest.sh("node-watcher release /srv/returns")?;
    drive.detach(guest)?;
    guest.until("node-watcher facts | grep device-removed")?;
    drive.attach(guest)?;
    until_retracted(guest, "returns")?;
    is_released(guest, &drive)?;

    // The fence stands, but a new path leads around it.
    let (mut drive, _) = mounted(guest, Bus::Scsi, "grows", "")?;
    is_released(guest, &drive)?;
    let second = drive.attach(guest)?;
    guest
        .until(&format!("! node-watcher facts may-detach --serial grows || is_claimed {second}"))?;
    is_released(guest, &drive)
}

/// A device's dirty pages are written at its last close, and a fence keeps it open.
pub fn dirty_under_fence(guest: &mut Guest) -> Result<()> {
    let (drive, _) = mounted(guest, Bus::Virtio, "dirty", "")?;
    let node = drive.node();
    let write = |words: &str| format!("echo {words} | dd of={node} bs=1M seek=60 status=none");
    guest.sh("sysctl -q vm.dirty_writeback_centisecs=0; node-watcher release /srv/dirty")?;
    let (status, said) =
        guest.qemu.execute(&format!("{}; node-watcher check {node}", write("first-write")))?;
    ensure!(status != 0 || drive.contains("first-write")?, "a write is still cached, yet: {said}");

    is_released(guest, &drive)?;
    let since = facts_from_now(guest)?;
    guest.sh(&write("second-write"))?;
    guest.until(&format!("{since} | grep 'in spite of its fence'"))?;
    guest.until("node-watcher facts may-detach --serial dirty")?;
    ensure!(drive.contains("second-write")?, "the write never reached the disk");

    // The fence is on the whole disk, and these are other nodes.
    let (drive, layers) = mounted(guest, Bus::Scsi, "nodes", "partition")?;
    let unit = format!("{}/device", drive.node().replace("/dev/", "/sys/block/"));
    for write in [
        format!("echo late >{}", layers[0]),
        format!("sg_write_same --lba 999 --num 1 /dev/$(ls {unit}/scsi_generic)"),
        format!("cp -a {} /dev/other; echo later >/dev/other", drive.node()),
    ] {
        is_released(guest, &drive)?;
        let since = facts_from_now(guest)?;
        guest.sh(&write)?;
        guest.until(&format!("{since} | grep '\"fenced\":false'"))?;
    }
    Ok(())
}

/// A command that prints the facts that have yet to be written.
fn facts_from_now(guest: &mut Guest) -> Result<String> {
    Ok(format!("node-watcher facts --json --since {}", items(&guest.ask("facts")?).len()))
}

/// Powers off while another program's delay lock keeps the machine running, and returns the fact.
pub fn power_off_slowly(guest: &mut Guest) -> Result<Value> {
    guest
        .sh("systemd-run -u laggard systemd-inhibit --what=shutdown --mode=delay sleep infinity")?;
    guest.until("systemd-inhibit --list | grep 'sleep infinity'")?;
    guest.sh("systemctl poweroff")?;
    guest.until_status("the end of the drain", |status| status["drain"]["outcome"].is_string())?;
    guest.until("node-watcher facts --json | grep '\"kind\":\"final\"'")?;
    let fact = final_fact(guest)?;
    ensure!(fact["detach"] == true, "{fact}");
    Ok(fact)
}

pub fn write_after_detach(guest: &mut Guest) -> Result<()> {
    let (plain, _) = mounted(guest, Bus::Virtio, "plain", "")?;
    let (stacked, _) = mounted(guest, Bus::Scsi, "stacked", "partition luks lvm")?;
    let fact = power_off_slowly(guest)?;
    let drives = [(&plain, plain.measure(guest)?), (&stacked, stacked.measure(guest)?)];
    let mount = format!("mount {} /mnt", plain.node());
    guest.sh_exits(32, &mount)?;
    for (drive, _) in &drives {
        ensure!(has_free_disk(&fact["volumes"], &drive.serial), "{fact}");
        is_authorised(guest, "serial", &drive.serial)?;
    }

    guest.sh("systemctl stop node-watcher")?;
    guest.sh_exits(32, &mount)?;
    for (drive, measured) in &drives {
        stays_untouched(guest, drive, measured)?;
    }

    guest.sh("systemctl stop --no-block laggard")?;
    let began = guest.until_off()?.going_down()?.at();
    let console = guest.console()?;
    // systemd waits 90 s for a unit or a process that does not end, and says so after 10 s.
    let took = crate::cost::powered_down(&console)? - began;
    println!("  off {took:.1} s after the last lock was dropped");
    ensure!(took < 60.0 && !console.contains("Waiting for process"), "the power-off was delayed");
    for (drive, measured) in &drives {
        ensure!(drive.checksum()? == measured.checksum, "{} was written to", drive.serial);
    }
    Ok(())
}

/// The consumer acts on the final fact while the machine still runs.
pub fn detach_in_turn(guest: &mut Guest) -> Result<()> {
    let (mut first, _) = mounted(guest, Bus::Virtio, "first", "")?;
    let (_, layers) = mounted(guest, Bus::Virtio, "second", "partition")?;
    let uuid = uuid_of(guest, &layers[0])?;
    let fact = power_off_slowly(guest)?;
    first.detach(guest)?;
    wait_for("a new final fact", || Ok((final_fact(guest)?["seq"] != fact["seq"]).then_some(())))?;
    ensure!(final_fact(guest)?["detach"] == true);
    for (by, value) in [("serial", "first"), ("serial", "second"), ("uuid", &uuid)] {
        is_authorised(guest, by, value)?;
    }
    Ok(())
}

pub fn unfenced_remotes(guest: &mut Guest) -> Result<()> {
    guest.sh(NFS_SERVER)?;
    guest.sh(
        "mount -t nfs4 127.0.0.1:/a /srv/a; systemd-run -u fuse bindfs -f /var/export/b /srv/fuse
         await is_listed /srv/a; await is_listed /srv/fuse",
    )?;
    let fact = power_off_slowly(guest)?;
    for point in ["/srv/a", "/srv/fuse"] {
        let has = |list: &str| items(&fact[list]).iter().any(|it| it["mount_points"][0] == point);
        ensure!(has("exceptions") && !has("volumes"), "{point} can be mounted again: {fact}");
    }
    Ok(())
}

pub fn thin_writeback(guest: &mut Guest) -> Result<()> {
    mounted(guest, Bus::Virtio, "sound", "")?;
    let drive = Drive::plug(guest, Bus::Virtio, "thin")?;
    guest.sh(&format!(
        "vgcreate -q small {}; lvcreate -qy -T small/pool -L 24M --errorwhenfull y -V 200M -n data
         format_and_mount xfs /dev/small/data /srv/thin; await is_listed /srv/thin
         dd if=/dev/zero of=/srv/thin/big bs=1M count=40 status=none",
        drive.node()
    ))?;
    // The kernel reports the loss to this call, and to no later one.
    guest.sh_exits(1, "sync -f /srv/thin")?;
    guest.qemu.execute("node-watcher drain --terminating --deadline 60s")?;

    let fact = final_fact(guest)?;
    let at = |point: &str| {
        let volume = items(&fact["volumes"]).iter().find(|it| it["mount_points"][0] == point);
        volume.with_context(|| format!("{point} is not in {fact}"))
    };
    ensure!(at("/srv/thin")?["writeback"] != "succeeded", "data was lost: {}", at("/srv/thin")?);
    ensure!(at("/srv/sound")?["writeback"] == "succeeded", "{}", at("/srv/sound")?);
    Ok(())
}
