//! Every way to a disk counts, and so does every holder, whether or not a scan can see it.

use anyhow::{Result, ensure};

use super::{
    is_authorised, is_not_authorised, is_not_released, is_released, mounted, uuid_of, wwid_of,
};
use crate::drive::{Bus, Drive};
use crate::guest::Guest;
use crate::scenarios::{items, says};
use crate::wait_for;

pub fn generic_nodes(guest: &mut Guest) -> Result<()> {
    let scsi = Drive::plug(guest, Bus::Scsi, "scsi")?;
    let nvme = Drive::plug(guest, Bus::Nvme, "nvme")?;
    let unit = format!("{}/device", scsi.node().replace("/dev/", "/sys/block/"));
    let sg = guest.sh(&format!("echo /dev/$(ls {unit}/scsi_generic)"))?;
    let bsg = guest.sh(&format!("echo /dev/bsg/$(ls {unit}/bsg)"))?;
    let ng = nvme.node().replace("nvme", "ng");
    for (drive, node) in [(&scsi, sg), (&scsi, bsg), (&nvme, ng)] {
        guest.sh(&format!("hold write:{node}"))?;
        says(&is_not_released(guest, drive.node())?, &node)?;
        is_not_authorised(guest, "serial", &drive.serial)?;
        // No scan sees this one.
        guest.sh(&format!("let_go; hold in-flight:{node}"))?;
        is_not_released(guest, drive.node())?;
        guest.sh("let_go")?;
        is_released(guest, drive)?;
        guest.sh(&format!("node-watcher unfence {}", drive.node()))?;
    }

    // The kernel's own target exports a controller with no node open.
    guest.sh("mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
         cd /sys/kernel/config/nvmet/subsystems; mkdir through; cd through/passthru
         echo -n /dev/nvme0 >device_path; echo 1 >enable")?;
    is_not_released(guest, nvme.node())?;
    guest.sh("echo 0 >/sys/kernel/config/nvmet/subsystems/through/passthru/enable")?;
    is_released(guest, &nvme)
}

pub fn nvme_over_tcp(guest: &mut Guest) -> Result<()> {
    let backing = Drive::plug(guest, Bus::Virtio, "backing")?;
    guest.sh(&format!("serve_nvme {}; hold nvme-writer:/dev/ng0n1", backing.node()))?;
    let wwid = wwid_of(guest, "/dev/nvme0n1")?;
    is_not_released(guest, "/dev/nvme0n1")?;
    is_not_authorised(guest, "wwid", &wwid)?;
    let before = backing.checksum()?;
    wait_for("the next write", || Ok((backing.checksum()? != before).then_some(())))?;

    guest.sh("let_go")?;
    let released = guest.ask("release /dev/nvme0n1")?;
    ensure!(released["verdict"] == "gone", "{released}");
    ensure!(released["devices"][0]["mapped"].is_string(), "it is still attached: {released}");
    let before = backing.measure(guest)?;
    is_authorised(guest, "wwid", &wwid)?;
    guest.sh("is_fenced /dev/nvme0n1")?;
    ensure!(backing.measure(guest)? == before, "written to after the fact");
    Ok(())
}

/// The second partition is in use, so the kernel's count for the whole disk is never zero.
pub fn unseen_holders(guest: &mut Guest) -> Result<()> {
    let drive = Drive::plug(guest, Bus::Virtio, "split")?;
    let disk = drive.node();
    guest.sh(&format!("add_partition {disk}; format_and_mount ext4 {disk}2 /srv/other"))?;
    for (kind, tries) in [("forking", 12), ("in-flight", 1), ("in-thread", 1), ("mapped", 1)] {
        guest.sh(&format!("udevadm settle; hold {kind}:{disk}"))?;
        for _ in 0..tries {
            let (status, said) = guest.qemu.execute(&format!("node-watcher check {disk}1"))?;
            ensure!(matches!(status, 1 | 3), "with a {kind} holder of {disk}: {said}");
        }
        guest.sh("kill -0 -- -$(</run/holders); let_go")?;
    }
    guest.sh(&format!("node-watcher check {disk}1 --wait 20s"))?;
    is_released(guest, &drive)
}

pub fn no_probes(guest: &mut Guest) -> Result<()> {
    guest.configure("[daemon]\nebpf = false")?;
    let (drive, _) = mounted(guest, Bus::Virtio, "plain", "")?;
    guest.sh(&format!("hold in-flight:{}", drive.node()))?;
    is_not_released(guest, drive.node())?;
    is_not_authorised(guest, "serial", "plain")?;
    // To a scan, a free disk looks just the same.
    guest.sh("let_go")?;
    guest.sh_exits(3, &format!("node-watcher release {}", drive.node()))?;
    is_not_authorised(guest, "serial", "plain")?;

    guest.configure("")?;
    is_released(guest, &drive)
}

pub fn sibling_partition(guest: &mut Guest) -> Result<()> {
    let (drive, _) = mounted(guest, Bus::Scsi, "split", "partition")?;
    let disk = drive.node();
    let (wwid, uuid) = (wwid_of(guest, disk)?, uuid_of(guest, &format!("{disk}1"))?);
    guest.sh(&format!("format_and_mount ext4 {disk}2 /srv/other; hold directory:/srv/other"))?;
    guest.sh("udevadm settle; node-watcher release /srv/split; mountpoint /srv/other")?;
    for (by, value) in [("wwid", wwid.as_str()), ("serial", "split"), ("uuid", &uuid)] {
        is_not_authorised(guest, by, value)?;
    }
    let facts = guest.ask("facts")?;
    let fenced = items(&facts).iter().map(|fact| &fact["volume"]).find(|it| it["fenced"] == true);
    ensure!(fenced.is_some_and(|it| it["disks"][0]["free"] == false), "{facts}");
    is_not_released(guest, disk)?;

    guest.sh(&format!("let_go; hold read:{disk}2"))?;
    is_not_released(guest, disk)?;
    is_not_authorised(guest, "wwid", &wwid)?;
    guest.sh("let_go")?;
    is_released(guest, &drive)?;
    is_authorised(guest, "wwid", &wwid)?;
    guest.sh(&format!("is_claimed {disk}1; is_claimed {disk}2")).map(drop)
}

pub fn lower_layer(guest: &mut Guest) -> Result<()> {
    let (drive, layers) = mounted(guest, Bus::Virtio, "deep", "partition luks lvm")?;
    let uuid = uuid_of(guest, &layers[2])?;
    // From the top, since each attempt may close what is above its holder.
    for node in [&layers[1], &layers[0], drive.node()] {
        guest.sh(&format!("hold write:{node}"))?;
        if node == layers[1] {
            guest.sh_exits(1, &format!("umount /srv/deep; node-watcher check {}", layers[2]))?;
            is_not_released(guest, "/srv/deep")?;
            is_not_authorised(guest, "uuid", &uuid)?;
        }
        is_not_released(guest, drive.node())?;
        is_not_authorised(guest, "serial", "deep")?;
        guest.sh("let_go")?;
    }
    is_released(guest, &drive)
}
