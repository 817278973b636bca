//! What serves a volume stops after it, and its own volumes go after that.

use anyhow::{Result, ensure};

use super::{Events, is_resumed, round_trip};
use crate::drive::Bus;
use crate::guest::Guest;
use crate::scenarios::disks::mounted;
use crate::scenarios::{gate_says, says};

/// One server is slow to exit, and nothing shows that it has a use for the disk.
pub fn fuse(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh(
        "mkdir /srv/{union,late} /var/cache/late
        echo '/srv/data /srv/union fuse.bindfs noauto' >>/etc/fstab
        unit late.service '[Service]' 'ExecStart=bindfs -f /var/cache/late /srv/late'
        service writer '1 /srv/union/log'
        start srv-union.mount late; start writer; have_started writer; await is_listed /srv/late",
    )?;
    let mounts = guest.sh("mounts")?;
    guest.until("test $(grep -o '\"servers\":\\[{' /run/node-watcher/state.json | wc -l) = 2")?;
    guest.sh("systemctl kill -s STOP late; node-watcher drain --detach")?;
    guest.until_status("the server that has not exited", |it| {
        gate_says(it, "volume:fuse", "its FUSE server is stopped")
            && gate_says(it, "volume:fuse", "/srv/union is gone")
    })?;
    guest.sh("mountpoint /srv/data; systemctl kill -s CONT late")?;
    guest.until_status("the end", |it| it["drain"]["outcome"] == "drained")?;
    guest.sh("! mountpoint /srv/data")?;
    is_resumed(guest, &mounts)?;
    guest.sh("all_active late writer; grep 'last write' /srv/data/log").map(drop)
}

pub fn nbd(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("mkfs.ext4 -q /srv/data/nbd.img 16M; serve_nbd /srv/data/nbd.img; mkdir /srv/nbd; mount /dev/nbd0 /srv/nbd
        service writer '2 /srv/nbd/log'; start writer; have_started writer; await is_listed /srv/nbd")?;
    says(&guest.sh("node-watcher drain --dry-run")?, "nbd-client.service, which serves /srv/nbd")?;
    let said = round_trip(guest, "none_active nbd-client")?;
    ensure!(!said.contains("WRITE-BACK FAILED"), "{said}");
    guest.sh("all_active nbd-client nbd-server writer; grep 'last write' /srv/nbd/log").map(drop)
}

/// This host mounts what it exports. Then one of two exported volumes is taken out alone.
pub fn nfs(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    mounted(guest, Bus::Virtio, "other", "")?;
    guest.sh("serve_nfs /srv/data; serve_nfs /srv/other; mkdir /srv/nfs; mount -t nfs4 127.0.0.1:/srv/data /srv/nfs
        service writer '3 /srv/nfs/log'; start writer; have_started writer")?;
    let exports = guest.sh("exportfs -s | sort")?;
    says(&guest.sh_exits(1, "node-watcher release /srv/data")?, "nfsd")?;
    round_trip(guest, "none_active nfs-server")?;
    guest.sh("grep 'last write' /srv/data/log")?;
    ensure!(guest.sh("exportfs -s | sort")? == exports);

    guest.sh("node-watcher drain --volume /srv/other; all_active nfs-server writer; node-watcher resume --volume /srv/other")?;
    ensure!(guest.sh("exportfs -s | sort")? == exports);
    ensure!(Events::read(guest)?.count("writer TERM") == 1);
    Ok(())
}

/// An image and a swap file on a volume, and an SMB share that this host serves from it.
pub fn files_and_shares(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.configure("volumes.include = ['/srv']")?;
    guest.sh(r"cd /srv; mkdir image share data/share; chmod 777 data/share
        mkfs.ext4 -q data/image 8M; mount -o loop data/image image
        dd if=/dev/zero of=data/swap bs=1M count=4 status=none; chmod 600 data/swap; mkswap -q data/swap; swapon data/swap
        printf '%s\n' '[global]' interfaces=lo 'bind interfaces only=yes' 'map to guest=bad user' 'load printers=no' \
            '[share]' path=/srv/data/share 'guest ok=yes' 'read only=no' 'force user=root' >/etc/samba/smb.conf
        systemctl start smbd; mount -t cifs -o guest //127.0.0.1/share share
        service one '1 /srv/share/log'; service two '1 /srv/image/log'; start one two; have_started one two")?;
    round_trip(guest, "! grep /srv /proc/swaps")?;
    guest.sh("grep /srv/data/swap /proc/swaps; grep 'last write' /srv/share/log; grep 'last write' /srv/image/log").map(drop)
}

/// Some go before the daemon has learnt who serves them.
pub fn short_lived_fuse(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("mkdir -p /srv/union /srv/origin
        for pause in 0.5 0.5 0.5 0.5 0.1 0.1 0 0; do bindfs /srv/origin /srv/union; sleep $pause; umount /srv/union; done")?;
    guest.until("! pgrep -x bindfs")?;
    guest
        .sh("for _ in 1 2; do node-watcher drain --deadline 40s; node-watcher resume; done")
        .map(drop)
}
