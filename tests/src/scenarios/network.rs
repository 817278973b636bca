//! Volumes whose data is somewhere else. The servers run in the guest too.

use anyhow::{Result, ensure};

use super::{gate_says, items, says};
use crate::guest::Guest;

pub const NFS_SERVER: &str = "mkdir -p /var/export/{a,b} /srv/{a,b,fuse}
    echo '/var/export *(rw,insecure,no_root_squash,no_subtree_check,fsid=0)' >/etc/exports
    printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' >/etc/nfs.conf
    systemctl start nfs-server";

pub fn nfs_and_fuse(guest: &mut Guest) -> Result<()> {
    guest.sh(NFS_SERVER)?;
    for ebpf in [true, false] {
        guest.configure(&format!("[daemon]\nebpf = {ebpf}"))?;
        guest.sh("mount -t nfs4 127.0.0.1:/a /srv/a; mount -t nfs4 127.0.0.1:/b /srv/b")?;
        says(&guest.sh_exits(1, "node-watcher release /srv/a")?, "is shared with /srv/b")?;
        guest.sh("mountpoint /srv/b; ! mountpoint /srv/a")?;
        guest.sh("systemd-run --unit=pin -p WorkingDirectory=/srv/b -p Type=exec sleep 1d; umount -l /srv/b")?;
        says(
            &guest.sh_exits(1, "node-watcher check /srv/b")?,
            "of pin.service (working-directory",
        )?;
        says(
            &guest.sh("systemctl stop pin; node-watcher check /srv/b --wait 30s")?,
            "superblock-ended",
        )?;
        guest.sh("node-watcher check /srv/a")?;

        // A server that has not got round to exiting may still have data to write.
        guest.sh("bindfs /var/export /srv/fuse")?;
        guest.until("grep -q '\"servers\":\\[{' /run/node-watcher/state.json")?;
        guest.sh("pkill -STOP -x bindfs; umount --no-canonicalize /srv/fuse")?;
        says(&guest.sh_exits(1, "node-watcher check /srv/fuse")?, "(fuse-server")?;
        says(
            &guest.sh("pkill -CONT -x bindfs; node-watcher check /srv/fuse --wait 30s")?,
            "server-exited",
        )?;
        guest.sh("systemctl stop node-watcher; rm /run/node-watcher/state.json")?;
    }
    Ok(())
}

/// Mounts /srv/nfs, /srv/iscsi and /srv/nbd from a network namespace called "far".
fn mount_from_afar(guest: &mut Guest) -> Result<()> {
    guest.sh(
        "ip netns add far; ip link add near type veth peer name far netns far
         ip address add 10.9.0.1/24 dev near; ip link set near up
         ip -n far address add 10.9.0.2/24 dev far; ip -n far link set far up; ip -n far link set lo up
         mkdir -p /srv/{nfs,iscsi,nbd} /var/export /var/lib/nfs/v4recovery; cd /var
         mkfs.ext4 -q iscsi.img 16M; mkfs.ext4 -q nbd.img 16M
         far() { nsenter --net=/run/netns/far \"$@\"; }
         printf '[generic]\\n[disk]\\nexportname=/var/nbd.img\\n' >nbd.conf; far nbd-server -C /var/nbd.conf
         far tgtd; until tgtadm --op show --mode sys; do sleep 0.2; done
         tgtadm --lld iscsi --op new --mode target --tid 1 -T iqn.2026-01.test:disk
         tgtadm --lld iscsi --op new --mode logicalunit --tid 1 --lun 1 -b /var/iscsi.img
         tgtadm --lld iscsi --op bind --mode target --tid 1 -I ALL
         modprobe -a nfsd nbd
         far unshare -m sh -ec 'mount -t nfsd nfsd /proc/fs/nfsd; rpc.nfsd -N 3 -G 10 -L 10 2
             exportfs -o rw,no_root_squash,no_subtree_check,fsid=0 10.9.0.1:/var/export; rpc.mountd -N 2 -N 3'
         mount -t nfs4 10.9.0.2:/ /srv/nfs
         nbd-client 10.9.0.2 -N disk /dev/nbd0; mount /dev/nbd0 /srv/nbd
         systemctl start iscsid; iscsiadm -m discovery -t st -p 10.9.0.2; iscsiadm -m node --login",
    )?;
    guest.until("mount /dev/disk/by-path/*iscsi*lun-1 /srv/iscsi")?;
    let with = |status: &serde_json::Value, test: fn(&serde_json::Value) -> bool| {
        items(&status["volumes"]).iter().filter(|volume| test(volume)).count()
    };
    guest.until_status("three peers", |status| {
        with(status, |it| it["peers"][0] == "10.9.0.2") == 3
    })?;
    Ok(())
}

pub fn hang(guest: &mut Guest) -> Result<()> {
    guest.configure("shutdown.deadline = '40s'")?;
    mount_from_afar(guest)?;
    guest.mount_data()?;
    guest.start_writer("2", "90s")?;
    guest.sh("mkdir /srv/fuse /var/fuse; bindfs /var/fuse /srv/fuse")?;
    guest.until("grep -q '\"servers\":\\[{' /run/node-watcher/state.json")?;
    // The link and the route stay. The NFS client writes back on close, so its file stays open.
    guest.sh("systemd-run --unit=nfs-user -p TimeoutStopSec=2s sh -c 'exec 3>/srv/nfs/dirty; echo dirty >&3; touch /run/dirty; exec sleep 1d'")?;
    guest.until("test -e /run/dirty")?;
    guest.sh("head -c 1M /dev/urandom >/srv/iscsi/dirty; pkill -STOP -x bindfs
        ip -n far address flush dev far; systemctl poweroff")?;

    guest.until_status("the causes", |it| {
        gate_says(it, "volume:sd", "still waits for its server 10.9.0.2")
            && gate_says(it, "volume:nfs", "10.9.0.2")
            && gate_says(it, "volume:fuse", "bindfs[")
            && gate_says(it, "volume:vda", "is gone")
    })?;
    guest.sh("curl -sf -m 10 http://127.0.0.1:9917/healthz")?;
    // What systemd then makes of those mounts is its own affair.
    let journal = guest.until_going_down()?;
    ensure!(journal.event("drain-unfinished")?.field("NW_OUTCOME") == "deadline");
    let gone = journal.events("fact").into_iter().filter(|it| it.field("NW_VERDICT") == "gone");
    let gone: Vec<&str> = gone.map(|it| it.field("NW_VOLUME")).collect();
    ensure!(gone.iter().all(|it| ["/srv/data", "/srv/nbd"].contains(it)), "{gone:?}");
    ensure!(journal.going_down()?.at() < journal.event("drain-started")?.at() + 60.0);
    guest.qemu.cut_power()?;
    super::has_last_write(&guest.disk)
}

pub fn path_lost(guest: &mut Guest) -> Result<()> {
    mount_from_afar(guest)?;
    super::operating::until_found(
        guest,
        "warning",
        "netdev",
        "/srv/iscsi is on iscsi without _netdev",
    )?;
    guest.sh("echo \"$(findmnt -no SOURCE /srv/iscsi) /srv/iscsi ext4 _netdev,noauto\" >>/etc/fstab; systemctl daemon-reload")?;
    // Neither a reload nor a remount makes systemd order a live mount anew.
    guest.sh("umount /srv/iscsi; mount /srv/iscsi")?;
    says(
        &guest.until(
            "found=$(node-watcher doctor) && [[ $found != */srv/iscsi* ]] && echo \"$found\"",
        )?,
        "/srv/nbd is on nbd",
    )?;

    // The carrier goes, which leaves the route in the table.
    guest.sh("ip -n far link set far down")?;
    let journal = guest.until_events("storage-path-lost", 3)?;
    says(
        journal.event("storage-path-lost")?.message(),
        "near, the link to 10.9.0.2, has no carrier",
    )?;
    guest.sh("ip -n far link set far up")?;
    guest.until_events("storage-path-restored", 3)?;
    says(&guest.sh("node-watcher release /srv/iscsi --no-fence")?, "still mapped here by iscsi")?;

    // The route goes under dirty data, so the unmount hangs.
    guest.sh("head -c 1M /dev/urandom >/srv/nbd/dirty; ip route del 10.9.0.0/24; node-watcher drain --detach")?;
    let reason = "/srv/nbd is being unmounted; storage path lost: no route to 10.9.0.2";
    guest.until_status("the reason", |status| gate_says(status, "volume:nbd0", reason))?;
    guest.sh("ip route add 10.9.0.0/24 dev near")?;
    let status =
        guest.until_status("the drain's end", |status| status["drain"]["phase"] == "ended")?;
    ensure!(status["drain"]["outcome"] == "drained", "{status}");
    Ok(())
}
