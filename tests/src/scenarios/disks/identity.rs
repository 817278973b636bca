//! A disk is what its serial or WWID names, however many devices lead to it or look like it.

use anyhow::{Result, ensure};

use super::lasting::power_off_slowly;
use super::{
    fill, is_authorised, is_not_authorised, is_not_released, is_released, mounted, uuid_of, wwid_of,
};
use crate::drive::{Bus, Drive};
use crate::guest::Guest;
use crate::scenarios::says;

/// No multipath map ties the two paths together.
pub fn twin_paths(guest: &mut Guest) -> Result<()> {
    let mut drive = Drive::plug(guest, Bus::Scsi, "twin")?;
    let (first, second) = (drive.node().to_owned(), drive.attach(guest)?);
    let wwid = wwid_of(guest, &first)?;
    fill(guest, &second, "twin", "")?;
    for hold in ["directory:/srv/twin".to_owned(), format!("write:{second}")] {
        guest.sh(&format!("hold {hold}"))?;
        is_not_released(guest, &first)?;
        is_not_authorised(guest, "wwid", &wwid)?;
        is_not_authorised(guest, "serial", "twin")?;
        guest.sh("let_go")?;
    }
    guest.sh("umount /srv/twin")?;
    is_released(guest, &drive)?;
    is_authorised(guest, "wwid", &wwid)
}

pub fn shared_serial(guest: &mut Guest) -> Result<()> {
    let [one, two] = ["one", "two"].map(|serial| Drive::plug(guest, Bus::Virtio, serial));
    guest.sh(&format!("serve_nvme {} {}", one?.node(), two?.node()))?;
    fill(guest, "/dev/nvme0n1", "first", "")?;
    fill(guest, "/dev/nvme0n2", "second", "")?;
    let (first, second) = (wwid_of(guest, "/dev/nvme0n1")?, wwid_of(guest, "/dev/nvme0n2")?);

    guest.sh("node-watcher release /dev/nvme0n1; mountpoint /srv/second")?;
    is_not_authorised(guest, "serial", "fabric")?;
    is_not_authorised(guest, "wwid", &second)?;
    is_authorised(guest, "wwid", &first)?;

    guest.sh("node-watcher release /dev/nvme0n2")?;
    is_authorised(guest, "wwid", &second)?;
    is_authorised(guest, "serial", "fabric")
}

pub fn cloned_uuid(guest: &mut Guest) -> Result<()> {
    let original = Drive::plug(guest, Bus::Virtio, "original")?;
    let clone = Drive::plug(guest, Bus::Virtio, "clone")?;
    let (from, to) = (original.node(), clone.node());
    guest.sh(&format!(
        "mkfs.ext4 -q {from} 8M; dd if={from} of={to} bs=1M count=8 conv=fsync; udevadm settle
         mount -m {from} /srv/original; mount -m {to} /srv/clone; await is_listed /srv/clone"
    ))?;
    let uuid = uuid_of(guest, to)?;
    is_released(guest, &original)?;
    guest.sh("mountpoint /srv/clone")?;
    is_not_authorised(guest, "uuid", &uuid)?;
    is_not_authorised(guest, "serial", "clone")?;

    is_released(guest, &clone)?;
    is_authorised(guest, "uuid", &uuid)?;

    // In a shutdown, a partition rests on its disk's fence, and its clone is resident.
    let (_, parts) = mounted(guest, Bus::Virtio, "split", "partition")?;
    let home = Drive::plug(guest, Bus::Virtio, "home")?;
    let (from, to) = (&parts[0], home.node());
    guest.sh(&format!(
        "mount -o remount,ro /srv/split; dd if={from} of={to} bs=1M conv=fsync; udevadm settle
         mount {to} /home; await is_listed /home"
    ))?;
    let uuid = uuid_of(guest, to)?;
    power_off_slowly(guest)?;
    is_authorised(guest, "serial", "split")?;
    ensure!(!guest.sh("node-watcher facts")?.contains("retracted"), "the clone was found late");
    says(&guest.sh_exits(1, &format!("node-watcher facts may-detach --uuid {uuid}"))?, "same UUID")
}

pub fn none(guest: &mut Guest) -> Result<()> {
    let (free, _) = mounted(guest, Bus::Anonymous, "free", "lvm")?;
    let (busy, _) = mounted(guest, Bus::Anonymous, "busy", "")?;
    let uuid = uuid_of(guest, busy.node())?;
    guest.sh(&format!("hold directory:/srv/busy; node-watcher release {}", free.node()))?;
    guest.sh(&format!("is_fenced {}; mountpoint /srv/busy", free.node()))?;
    is_not_authorised(guest, "uuid", &uuid)?;
    // Neither an empty serial nor a device's name stands in for an identity.
    for made_up in ["", free.node(), free.node().trim_start_matches("/dev/")] {
        for by in ["serial", "wwid"] {
            let ask = format!("node-watcher facts may-detach --{by} '{made_up}'");
            let (status, said) = guest.qemu.execute(&ask)?;
            ensure!(status != 0, "`{ask}` said yes:\n{said}");
        }
    }
    Ok(())
}

/// The disk is taken from under a live mount and attached again, and the dead mount is cleaned up.
pub fn reattached(guest: &mut Guest) -> Result<()> {
    let (mut drive, _) = mounted(guest, Bus::Virtio, "back", "")?;
    let uuid = uuid_of(guest, drive.node())?;
    guest.sh("sync")?;
    drive.detach(guest)?;
    let node = drive.attach(guest)?;
    guest.sh(&format!("mount -m {node} /srv/new; hold write:/srv/new/kept"))?;
    guest.sh("await is_listed /srv/new")?;

    guest.qemu.execute("node-watcher release /srv/back")?;
    guest.sh("if mountpoint /srv/back; then exit 1; fi; echo live >>/srv/new/kept")?;
    is_not_authorised(guest, "serial", "back")?;
    is_not_authorised(guest, "uuid", &uuid)?;
    guest.sh("let_go")?;
    is_released(guest, &drive)
}
