//! Clusters in which the nodes and the operator run different versions.

use anyhow::{Result, ensure};

use super::super::{items, kubernetes, nomad};
use super::{plug, release_verifies_log};
use crate::release::Versions;
use crate::site::Site;

pub fn old_nodes_controller(site: &Site) -> Result<()> {
    kubernetes::controller::story_with(site, Versions::OLD_NODES)
}

pub fn new_nodes_controller(site: &Site) -> Result<()> {
    kubernetes::controller::story_with(site, Versions::NEW_NODES)
}

pub fn old_nodes_roll(site: &Site) -> Result<()> {
    nomad::roll::reboot_with(site, Versions::OLD_NODES)
}

pub fn new_nodes_roll(site: &Site) -> Result<()> {
    nomad::roll::reboot_with(site, Versions::NEW_NODES)
}

pub fn old_nodes_kube_roll(site: &Site) -> Result<()> {
    kubernetes::roll::story_with(site, Versions::OLD_NODES)
}

pub fn new_nodes_kube_roll(site: &Site) -> Result<()> {
    kubernetes::roll::story_with(site, Versions::NEW_NODES)
}

/// The release has to parse what a current node says of storage that the other stories lack: a
/// stack of mappings, a FUSE mount, a disk that comes back, a holder that outlasts the drain, and a
/// retraction.
pub fn new_nodes_facts(site: &Site) -> Result<()> {
    let guest = &mut site.guest("one", &[])?;
    guest
        .sh("systemctl start node-watcher multi-user.target; node-watcher facts key >/root/keys")?;
    guest.configure("shutdown = { deadline = '40s', leftovers = 'wait' }")?;

    // systemd refuses this power-off after the final fact, which is then retracted.
    guest.sh(
        "mkdir /run/systemd/system/poweroff.target.d; cd /run/systemd/system/poweroff.target.d
         printf '[Unit]\\nRequires=absent.service' >no.conf; systemctl daemon-reload
         systemctl poweroff",
    )?;
    guest.until_events("resumed", 1)?;
    guest.until_status("the lock", |status| status["hold"]["state"] == "armed")?;
    guest.sh("rm -r /run/systemd/system/poweroff.target.d; systemctl daemon-reload")?;

    let (stacked, returns) = (plug(site, guest, "stacked")?, plug(site, guest, "returns")?);
    guest.sh(&format!(
        "mkdir /srv/{{stacked,returns,fuse}} /root/source; echo secret >/root/passphrase
         cryptsetup -q luksFormat --type luks1 --pbkdf-force-iterations 1000 {stacked} /root/passphrase
         cryptsetup open -d /root/passphrase {stacked} crypt
         vgcreate -q vg /dev/mapper/crypt; lvcreate -qy -L 16M -n lv vg; mke2fs -q -t ext4 /dev/vg/lv
         mount /dev/vg/lv /srv/stacked; mount {returns} /srv/returns; bindfs /root/source /srv/fuse
         node-watcher release /srv/stacked; node-watcher release /srv/returns"
    ))?;
    guest.qemu.monitor.unplug("returns")?;
    // The drive's name stays taken for a while after the device has gone.
    crate::wait_for("QEMU to take the disk again", || {
        Ok(guest.qemu.monitor.plug("returns", &site.dir.join("returns.img")).ok())
    })?;
    guest.until("mount /dev/disk/by-id/virtio-returns /srv/returns")?;
    // An opener that gets past the fence gives a fact that names a holder.
    guest.sh_exits(1, &format!("exec 4<{stacked}; node-watcher check {stacked}"))?;
    guest.sh("node-watcher drain")?;

    guest.mount_data()?;
    guest.sh("setsid -f sleep infinity </dev/vda >/dev/null 2>&1; systemctl poweroff")?;
    guest.until_off()?;
    guest.power_on()?;
    guest.sh("systemctl start node-watcher")?;
    let facts = guest.ask("facts")?;
    for kind in ["volume", "final", "retraction", "boot-ended"] {
        ensure!(items(&facts).iter().any(|it| it["kind"] == kind), "no {kind} fact in {facts}");
    }
    ensure!(facts.to_string().contains("\"holders\""), "no fact names a holder: {facts}");
    release_verifies_log(site, guest)
}
