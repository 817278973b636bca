//! Volumes beyond one ext4 disk in the host's mount table.

use anyhow::{Context, Result, ensure};

use super::{items, says};
use crate::guest::Guest;

pub fn hidden(guest: &mut Guest) -> Result<()> {
    guest.until("test -b /dev/vda")?;
    guest.sh(
        "systemd-run --unit=private -p PrivateMounts=yes sh -c 'mount /dev/vda /mnt; exec sleep infinity'
         truncate -s 8M /var/raw.img; losetup /dev/loop5 /var/raw.img
         systemd-run --unit=machine sh -c 'exec sleep infinity 3<>/dev/loop5'",
    )?;
    guest.until("node-watcher check /dev/vda | grep 'of private.service (namespace /mnt)' || test ${PIPESTATUS[1]} = 0")?;
    says(&guest.sh_exits(1, "node-watcher check /dev/loop5")?, "of machine.service (raw-device")?;

    let lines = guest.sh("node-watcher drain")?;
    for gate in
        ["stop:private.service", "stop:machine.service", "/dev/vda is gone", "/dev/loop5 is gone"]
    {
        says(&lines, gate)?;
    }
    ensure!(guest.disk.snapshot()?.is_clean()?);
    Ok(())
}

pub fn other_storage(guest: &mut Guest) -> Result<()> {
    guest.sh("mkdir /srv/{nfs,xfs,btrfs,part} /var/export; cd /var
         truncate -s 310M xfs.img; truncate -s 130M b1.img b2.img; truncate -s 32M disk.img
         mkfs.xfs -q xfs.img; mount -o loop xfs.img /srv/xfs
         one=$(losetup -f --show b1.img) two=$(losetup -f --show b2.img)
         mkfs.btrfs -q $one $two; mount $one /srv/btrfs
         echo , | sfdisk -q disk.img; disk=$(losetup -fP --show disk.img)
         mkfs.ext4 -q ${disk}p1; mount ${disk}p1 /srv/part
         echo '/var/export 127.0.0.1(rw,no_root_squash,no_subtree_check,fsid=0)' >/etc/exports
         printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' >/etc/nfs.conf
         systemctl start nfs-server; mount -t nfs4 127.0.0.1:/ /srv/nfs")?;

    // A lazy unmount fools the mount table, but the superblock lives on.
    guest.sh("systemd-run --unit=pin -p WorkingDirectory=/srv/nfs -p Type=exec sleep infinity")?;
    guest.sh("node-watcher volumes | grep /srv/nfs; umount --lazy /srv/nfs")?;
    says(&guest.sh_exits(1, "node-watcher check /srv/nfs")?, "of pin.service (working-directory")?;

    guest.sh("node-watcher drain")?;
    let facts = guest.ask("facts")?;
    let last = items(&facts).last().context("no facts")?;
    let mut proofs: Vec<String> = items(&last["volumes"])
        .iter()
        .map(|it| {
            format!("{} {} {}", it["fstype"], items(&it["devices"]).len(), it["proof"])
                .replace('"', "")
        })
        .collect();
    proofs.sort();
    let expected = [
        "btrfs 2 exclusive-open",
        "ext4 1 exclusive-open",
        "nfs4 0 superblock-ended",
        // The disk beneath the partition.
        "null 1 exclusive-open",
        "xfs 1 device-removed",
    ];
    ensure!(proofs == expected, "{proofs:?}");

    // `mount -o loop` gave its device up with the mount, so that one is mounted from its image.
    says(&guest.sh("node-watcher resume")?, "start pin.service again by hand")?;
    guest.sh("mountpoint /srv/btrfs; mountpoint /srv/part")?;
    says(&guest.sh("losetup -nO BACK-FILE $(findmnt -no SOURCE /srv/xfs)")?, "/var/xfs.img")
}
