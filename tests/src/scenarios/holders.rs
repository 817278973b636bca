//! Whatever keeps a volume in use is named, and can be ended.

use anyhow::{Result, ensure};

use super::{gate_says, says};
use crate::guest::Guest;

pub fn ext4(guest: &mut Guest) -> Result<()> {
    let manual = include_str!("../../../docs/holders.md");
    for row in table(guest, "ext4")?.lines() {
        ensure!(manual.contains(row), "docs/holders.md lacks this row:\n{row}");
    }
    Ok(())
}

pub fn xfs(guest: &mut Guest) -> Result<()> {
    table(guest, "xfs").map(drop)
}

pub fn btrfs(guest: &mut Guest) -> Result<()> {
    table(guest, "btrfs").map(drop)
}

/// Without a daemon, which is the harder case: nothing remembers where the volume was mounted.
fn table(guest: &mut Guest, fstype: &str) -> Result<String> {
    guest.write("/run/holders.py", include_str!("../../guest/holders.py"))?;
    let table =
        guest.sh(&format!("systemctl stop node-watcher; python3 /run/holders.py {fstype}"))?;
    println!("{table}");
    Ok(table)
}

pub fn leftovers(guest: &mut Guest) -> Result<()> {
    // With a list of units, anything else that holds the volume is a leftover.
    guest.configure("[standalone]\nunits = ['writer']\n[shutdown]\nleftover_grace = '2s'")?;
    let stubborn = "systemd-run --collect --unit=stubborn -p WorkingDirectory=/srv/data -p Type=exec \
                    slow-writer /srv/data/other forever";
    guest.mount_data()?;
    guest.sh(stubborn)?;

    let refusal = guest.sh_exits(1, "node-watcher release /srv/data")?;
    says(&refusal, "to free it: systemctl stop stubborn.service")?;
    guest.sh("mountpoint /srv/data; systemctl is-active stubborn; umount --lazy /srv/data")?;
    let story = guest.sh_exits(1, "node-watcher check /srv/data")?;
    for line in
        ["ancestry:   systemd[1]", "by mount[", "Lazily unmounted at", "by umount[", "in lab-agent"]
    {
        says(&story, line)?;
    }
    let release = guest.sh("node-watcher release /dev/vda --kill-holders --no-fence")?;
    says(&release, "SIGKILL to slow-writer")?;

    guest.mount_data()?;
    guest.start_writer("0", "90s")?;
    guest.sh(stubborn)?;
    guest.sh("cp /bin/sleep /usr/bin/my-csi-plugin")?;
    guest.sh(
        "systemd-run --unit=plugin -p WorkingDirectory=/srv/data -p Type=exec my-csi-plugin 1d",
    )?;
    guest.sh("systemctl poweroff")?;
    guest.until("! systemctl is-active stubborn")?;
    guest.until_status("the plugin alone", |it| {
        gate_says(it, "volume:", "; stop what holds it: my-csi-plugin[")
    })?;
    guest.sh("systemctl is-active plugin; systemctl stop --no-block plugin")?;

    let journal = guest.until_off()?;
    let signals: Vec<&str> =
        journal.events("holder-signalled").iter().map(|it| it.message()).collect();
    let at = |text: &str| signals.iter().position(|message| message.contains(text));
    ensure!(
        at("SIGTERM to slow-writer").is_some() && at("SIGTERM to slow") < at("SIGKILL to slow"),
        "{signals:?}"
    );
    ensure!(at("csi").is_none(), "{signals:?}");
    ensure!(journal.event("drain-finished")?.field("NW_OUTCOME") == "drained");
    super::has_last_write(&guest.disk)
}

pub fn linked(guest: &mut Guest) -> Result<()> {
    // One free logical volume does not free its disk.
    guest.sh(
        "cd /var; truncate -s 32M pv path one; losetup /dev/loop1 pv; losetup /dev/loop2 path
         vgcreate -q vg /dev/loop1; lvcreate -qy -L 8M -n a vg; udevadm settle",
    )?;
    guest.sh("node-watcher check /dev/mapper/vg-a --wait 10s; node-watcher check /dev/vg/a")?;
    says(&guest.sh_exits(1, "node-watcher check /dev/loop1")?, "stacked-device /dev/mapper/vg-a")?;

    // An idle multipath map is the device itself, and one of its paths is a way in.
    guest.sh("dmsetup create map -u mpath-1 --table '0 65536 multipath 0 0 1 1 round-robin 0 1 1 /dev/loop2 1'")?;
    guest.sh("node-watcher check /dev/loop2 --wait 10s")?;
    says(
        &guest.sh_exits(1, "exec 4<>/dev/loop2; node-watcher check /dev/mapper/map 4>&-")?,
        "raw-device /dev/loop2",
    )?;

    // A tag that two clones share is free only if both are.
    guest.sh("cd /var; mkfs.ext4 -q -L twin one; cp one two; losetup /dev/loop3 one; losetup /dev/loop4 two")?;
    guest.sh("mount /dev/loop4 /mnt")?;
    guest.sh_exits(1, "node-watcher check LABEL=twin")?;
    says(&guest.sh_exits(1, "node-watcher release LABEL=twin")?, "name one")?;
    guest.sh(
        "umount /mnt; node-watcher check UUID=$(blkid -s UUID -o value /dev/loop3) --wait 10s",
    )?;

    // The other half of a btrfs is in use though no mount names it.
    guest.sh("cd /var; truncate -s 130M b1 b2; losetup /dev/loop5 b1; losetup /dev/loop6 b2
         mkfs.btrfs -q /dev/loop5 /dev/loop6; mount /dev/loop5 /mnt")?;
    says(&guest.sh_exits(1, "node-watcher check /dev/loop6")?, "mounted at /mnt")?;
    guest.sh("node-watcher release /dev/loop6; ! mount /dev/loop5 /mnt; node-watcher resume")?;

    // A disk that vanishes under a live mount is not gone until its filesystem is.
    guest.mount_data()?;
    guest.sh_exits(1, "node-watcher check /dev/disk/by-id/virtio-data")?;
    guest.sh("head -c 1M /dev/urandom >/srv/data/unsaved")?;
    let watch =
        "node-watcher check /dev/vda --wait 8s --config /run/alone.toml; echo $? >/run/watched";
    guest.write("/run/alone.toml", "[daemon]\nsocket = '/run/no-daemon'")?;
    guest.sh(&format!("setsid -f sh -c '{watch}' >/dev/null 2>&1; node-watcher status"))?;
    guest.qemu.unplug()?;
    ensure!(
        guest.until("grep . /run/watched")? != "0",
        "a false gone for a mounted, removed device"
    );
    guest.until("! test -e /dev/vda")?;
    guest.sh_exits(1, "node-watcher check /dev/vda")?;
    let released = guest.ask("release /srv/data")?;
    ensure!(
        released["proof"] == "device-removed" && released["writeback"] == "failed",
        "{released}"
    );
    ensure!(released["devices"][0]["serial"] == "data", "{released}");
    Ok(())
}
