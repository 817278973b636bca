//! The guides for a host without an orchestrator.

use anyhow::{Result, ensure};

use super::super::{gate_says, has_last_write};
use crate::guest::Guest;
use crate::guide::Guide;
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    let guest = &mut site.guest("one", &[site.lab.programs.join("node-watcher.deb")])?;
    // The lab has put node-watcher there in its own way.
    guest.sh("systemctl start node-watcher multi-user.target; node-watcher uninstall
        rm -r /usr/bin/node-watcher /var/lib/node-watcher /run/node-watcher")?;
    protect_a_host(Guide::open(site.lab, "protect-a-host")?, guest)?;
    slow_shutdown(Guide::open(site.lab, "slow-shutdown")?, guest)?;
    move_one_disk(Guide::open(site.lab, "move-one-disk")?, site, guest)?;
    spot_notices(Guide::open(site.lab, "spot-notices")?, guest)
}

fn protect_a_host(mut guide: Guide, guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("15", "90s")?;
    guest.sh("mv /usr/local/bin/node-watcher.deb /tmp/node-watcher_0.deb")?;
    guide.run(|script| guest.sh(&format!("cd /tmp\n{script}")))?;
    for _ in ["doctor", "the dry run", "the power-off"] {
        guide.on(guest)?;
    }
    guest.until_off()?;
    has_last_write(&guest.disk)?;
    guest.power_on()?;
    guest.until("node-watcher doctor --strict")?;
    guide.on(guest)?;
    guide.finish()
}

fn slow_shutdown(mut guide: Guide, guest: &mut Guest) -> Result<()> {
    for _ in ["the report", "the list and the page"] {
        guide.on(guest)?;
    }
    guest.mount_data()?;
    guest.start_writer("forever", "10min")?;
    guest.sh("systemctl poweroff")?;
    guest.until_status("the hold", |it| gate_says(it, "stop:writer", "stopping slow-writer"))?;
    for _ in ["the status", "hurry"] {
        guide.on(guest)?;
    }
    guest.until_off()?;
    ensure!(guest.disk.is_clean()?);
    guest.power_on()?;
    guest.until("node-watcher doctor --strict")?;
    guide.finish()
}

fn move_one_disk(mut guide: Guide, site: &Site, guest: &mut Guest) -> Result<()> {
    let disk = site.disk("vol-data")?;
    guest.qemu.monitor.plug("vol-data", &disk.image)?;
    guest.until("mount /dev/disk/by-id/virtio-vol-data /srv/data")?;
    guest.start_writer("2", "90s")?;
    for _ in ["the volumes", "the dry run", "the drain", "may-detach"] {
        guide.on(guest)?;
    }
    has_last_write(&disk)?;
    guide.on(guest)?;
    guest.sh("mountpoint /srv/data; systemctl is-active writer")?;
    guide.finish()
}

/// The metadata service is a mock on the guest's loopback address.
fn spot_notices(mut guide: Guide, guest: &mut Guest) -> Result<()> {
    guest.write("/root/metadata.py", include_str!("../../../guest/metadata.py"))?;
    guest.sh("mkdir -p /run/cloud /etc/node-watcher/config.d; : >/run/cloud/event
        systemd-run -u metadata python3 -u /root/metadata.py aws
        echo 'cloud.endpoint = \"http://127.0.0.1:8169\"' >/etc/node-watcher/config.d/lab.toml")?;
    guest.until("ss -Hltn | grep :8169")?;
    for _ in ["the configuration", "the dry run"] {
        guide.on(guest)?;
    }
    let drains = guest.journal().events("drain-finished").len();
    guest.sh(
        "echo spot $(($(date +%s) + 120)) >/run/cloud/next; mv /run/cloud/next /run/cloud/event",
    )?;
    guest.until_events("drain-finished", drains + 1)?;
    guide.on(guest)?;
    guide.finish()
}
