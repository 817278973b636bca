//! The mappings on a disk are closed so that it can be proven, and opened again afterwards.

use anyhow::{Result, ensure};

use super::{
    fill, final_fact, has_free_disk, is_authorised, is_not_authorised, is_not_released,
    is_released, mounted,
};
use crate::drive::{Bus, Drive};
use crate::guest::Guest;
use crate::scenarios::{items, says};

const DRAIN: &str = "node-watcher drain --deadline 120s";
const TERMINATE: &str = "node-watcher drain --terminating --deadline 120s";
/// The names of the active device-mapper devices.
const MAPPINGS: &str = "dmsetup info -c -o name --noheadings | sort";

/// The last drain has left nothing on these drives, and says that they are free.
fn are_closed(guest: &mut Guest, drives: &[&Drive]) -> Result<()> {
    let fact = final_fact(guest)?;
    for drive in drives {
        let left = guest.sh(&format!("above {}", drive.nodes().collect::<Vec<_>>().join(" ")))?;
        ensure!(left.is_empty(), "{left} is left on {}", drive.serial);
        ensure!(has_free_disk(&fact["volumes"], &drive.serial), "no {} in {fact}", drive.serial);
    }
    Ok(())
}

fn is_back(guest: &mut Guest, name: &str) -> Result<()> {
    guest.sh(&format!("mountpoint /srv/{name}; grep -x {name} /srv/{name}/kept")).map(drop)
}

pub fn stacked_disk(guest: &mut Guest) -> Result<()> {
    let (drive, _) = mounted(guest, Bus::Virtio, "stacked", "crypttab lvm")?;
    guest.sh("lvcreate -qy -n idle -l 100%FREE stacked_lvm; udevadm settle")?;
    let mappings = guest.sh(MAPPINGS)?;

    guest.sh(TERMINATE)?;
    are_closed(guest, &[&drive])?;
    guest.sh("node-watcher resume; systemctl is-active systemd-cryptsetup@stacked_crypttab")?;
    is_back(guest, "stacked")?;
    ensure!(guest.sh(MAPPINGS)? == mappings, "`resume` did not open all of:\n{mappings}");

    is_released(guest, &drive)?;
    guest.sh(&format!("node-watcher unfence {}", drive.node()))?;
    ensure!(guest.sh(MAPPINGS)? == mappings, "`unfence` did not open all of:\n{mappings}");
    is_not_authorised(guest, "serial", "stacked")?;
    guest.sh("mount /dev/stacked_lvm/data /srv/stacked")?;
    is_back(guest, "stacked")
}

pub fn every_mapping(guest: &mut Guest) -> Result<()> {
    const LAYERS: [&str; 5] = ["lvm", "thin", "bcache", "loop", "linear"];
    let mut drives = Vec::new();
    for layer in LAYERS {
        drives.push(mounted(guest, Bus::Virtio, layer, layer)?.0);
    }
    let left = Drive::plug(guest, Bus::Virtio, "left")?;
    let right = Drive::plug(guest, Bus::Nvme, "right")?;
    let mirror = guest.sh(&format!("add_md {} mirror {}", left.node(), right.node()))?;
    fill(guest, &mirror, "md", "")?;
    guest.sh("start_multipathd")?;
    let mut twin = Drive::plug(guest, Bus::Multipath, "multipath")?;
    twin.attach(guest)?;
    fill(guest, twin.node(), "multipath", "multipath partition")?;
    drives.extend([left, right, twin]);
    let mappings = guest.sh(MAPPINGS)?;

    guest.sh(DRAIN)?;
    are_closed(guest, &drives.iter().collect::<Vec<_>>())?;
    guest.sh("node-watcher resume")?;
    for name in LAYERS.into_iter().chain(["md", "multipath"]) {
        is_back(guest, name)?;
    }
    ensure!(guest.sh(MAPPINGS)? == mappings, "`resume` did not open all of:\n{mappings}");
    says(&guest.sh("cat /proc/mdstat")?, "[UU]")
}

pub fn typed_passphrase(guest: &mut Guest) -> Result<()> {
    let (drive, _) = mounted(guest, Bus::Virtio, "typed", "luks")?;
    let said = guest.sh(DRAIN)?;
    guest.sh("cryptsetup status typed_luks; ! mountpoint /srv/typed")?;
    let fact = final_fact(guest)?;
    let mut devices = items(&fact["exceptions"]).iter().flat_map(|it| items(&it["devices"]));
    ensure!(devices.any(|it| it["path"] == drive.node()), "the disk is no exception: {fact}");
    ensure!(!has_free_disk(&fact["volumes"], "typed"), "{fact}");
    says(&said, "typed_luks")?;
    is_not_authorised(guest, "serial", "typed")?;
    guest.sh("node-watcher resume")?;
    is_back(guest, "typed")?;

    // A machine that is about to be taken away needs no way back.
    guest.sh(TERMINATE)?;
    are_closed(guest, &[&drive])?;
    says(&guest.sh_exits(1, "node-watcher resume")?, "typed_luks")
}

pub fn resident_stack(guest: &mut Guest) -> Result<()> {
    let (drive, _) = mounted(guest, Bus::Virtio, "shared", "lvm")?;
    guest
        .sh("lvcreate -qy -n idle -L 1M shared_lvm; lvcreate -qy -n home -l 100%FREE shared_lvm
         format_and_mount ext4 /dev/shared_lvm/home /home; await is_listed /home")?;
    let mappings = guest.sh(MAPPINGS)?;

    guest.sh(TERMINATE)?;
    guest.sh("mountpoint /home; ! mountpoint /srv/shared")?;
    ensure!(guest.sh(MAPPINGS)? == mappings, "the drain closed one of:\n{mappings}");
    ensure!(!has_free_disk(&final_fact(guest)?["volumes"], "shared"));
    is_not_authorised(guest, "serial", "shared")?;
    guest.sh("node-watcher resume")?;

    is_not_released(guest, drive.node())?;
    guest.sh("mountpoint /home")?;
    ensure!(guest.sh(MAPPINGS)? == mappings, "`release` closed one of:\n{mappings}");
    is_not_authorised(guest, "serial", "shared")
}

pub fn random_key(guest: &mut Guest) -> Result<()> {
    let drive = Drive::plug(guest, Bus::Virtio, "scratch")?;
    guest.sh(&format!(
        "cryptsetup -q open --type plain -c aes-xts-plain64 -s 256 -d /dev/urandom {} scratch",
        drive.node()
    ))?;
    fill(guest, "/dev/mapper/scratch", "scratch", "")?;
    says(&guest.sh("node-watcher release /srv/scratch")?, "its data may not outlast it")?;
    is_not_authorised(guest, "serial", "scratch")?;
    guest.sh("node-watcher unfence /srv/scratch; mount /dev/mapper/scratch /srv/scratch")?;
    is_back(guest, "scratch")
}

pub fn two_loops(guest: &mut Guest) -> Result<()> {
    let drive = Drive::plug(guest, Bus::Virtio, "halves")?;
    for (name, offset) in [("low", "0"), ("high", "32M")] {
        let node = drive.node();
        let half = guest.sh(&format!("losetup -f --show -o {offset} --sizelimit 32M {node}"))?;
        fill(guest, &half, name, "")?;
    }
    guest.sh(DRAIN)?;
    are_closed(guest, &[&drive])?;
    guest.sh("node-watcher resume")?;
    is_back(guest, "low")?;
    is_back(guest, "high")
}

/// multipathd has each path open for as long as the map exists.
pub fn multipath_raw(guest: &mut Guest) -> Result<()> {
    guest.sh("start_multipathd")?;
    let mut drive = Drive::plug(guest, Bus::Multipath, "raw")?;
    drive.attach(guest)?;
    let map = guest.sh(&format!("add_multipath {}", drive.node()))?;
    guest.write(
        "/etc/systemd/system/database.service",
        &format!("[Service]\nType=exec\nStandardInput=file:{map}\nExecStart=sleep infinity"),
    )?;
    guest.sh("systemctl start database")?;

    guest.sh("node-watcher drain --terminating --deadline 40s")?;
    guest.sh("systemctl is-active multipathd; ! systemctl is-active database")?;
    are_closed(guest, &[&drive])
}

pub fn offline_disk(guest: &mut Guest) -> Result<()> {
    let (drive, _) = mounted(guest, Bus::Scsi, "offline", "")?;
    let state = format!("{}/device/state", drive.node().replace("/dev/", "/sys/block/"));
    guest.sh(&format!("umount /srv/offline; echo offline >{state}"))?;
    let (_, said) = guest.qemu.execute("node-watcher drain --deadline 40s")?;
    let fact = final_fact(guest)?;
    ensure!(fact["outcome"] != "deadline", "the drain waited for its deadline:\n{said}");
    ensure!(fact["milliseconds"].as_u64() < Some(20_000), "{fact}");

    // It can come back to life, and nothing could fence it while it was offline.
    guest
        .sh(&format!("node-watcher resume; echo running >{state}; mount {} /mnt", drive.node()))?;
    guest.sh("await is_listed /mnt")?;
    is_not_authorised(guest, "serial", "offline")?;

    // A disk that goes offline under its fence holds up no drain either.
    is_released(guest, &drive)?;
    guest.sh(&format!("echo offline >{state}; node-watcher drain --deadline 40s"))?;
    is_authorised(guest, "serial", "offline")
}
