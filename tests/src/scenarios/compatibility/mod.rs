//! The current program against the last release: its interface, its files, and its running copies.

mod compare;
pub mod fleet;
pub mod mixed;
pub mod node;
pub mod offline;
mod recording;
pub mod records;
pub mod stored;
pub mod upgrade;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::guest::Guest;
use crate::release::Version;
use crate::site::Site;

/// Plugs in a new ext4 disk with this serial, and returns its path in the guest.
fn plug(site: &Site, guest: &mut Guest, serial: &str) -> Result<String> {
    guest.qemu.monitor.plug(serial, &site.disk(serial)?.image)?;
    guest.until(&format!("udevadm settle; realpath -e /dev/disk/by-id/virtio-{serial}"))
}

/// Installs /root/hook. `hook NAME` keeps its environment and its input in /root/hooks.
fn install_hook(guest: &mut Guest) -> Result<()> {
    guest.write(
        "/root/hook",
        "#!/bin/sh\ncd /root/hooks; call=$1-$NODE_WATCHER_EVENT
         cat >$call.input; env >draft.$$; mv draft.$$ $call.env",
    )?;
    guest.sh("chmod +x /root/hook; mkdir /root/hooks").map(drop)
}

/// Starts writer.service on /srv/data. It does not stop before [`let_writer_stop`], so a drain
/// stays in the middle for as long as a story needs.
fn start_blocked_writer(guest: &mut Guest) -> Result<()> {
    guest.sh("mkdir -p /run/systemd/system/writer.service.d; rm -f /run/writer-may-stop")?;
    guest.write(
        "/run/systemd/system/writer.service.d/blocked.conf",
        "[Service]\nExecStop=/bin/sh -c 'until test -e /run/writer-may-stop; do sleep 0.5; done'",
    )?;
    guest.start_writer("0", "4min")
}

fn until_writer_blocks(guest: &mut Guest) -> Result<Value> {
    guest.until("systemctl show -P SubState writer | grep -x stop")?;
    guest.until_status("the drain to wait for the writer", |status| {
        super::gate_says(status, "stop:writer", "stopping")
    })
}

fn let_writer_stop(guest: &mut Guest) -> Result<()> {
    guest.sh("touch /run/writer-may-stop").map(drop)
}

/// Has the release's `facts verify` read the guest's whole log, with the keys in /root/keys. It
/// parses facts as the release's controller does.
fn release_verifies_log(site: &Site, guest: &mut Guest) -> Result<()> {
    let log = guest.sh("cat /var/lib/node-watcher/facts.log")?;
    site.write("guest.log", &format!("{log}\n"))?;
    site.write("guest.keys", &guest.sh("cat /root/keys")?)?;
    let report: Value = serde_json::from_str(&site.sh(&format!(
        "'{}' --config /dev/null facts verify guest.log --keys guest.keys --json",
        Version::Release.program(site.lab)?.display()
    ))?)?;
    ensure!(report["facts"] == log.lines().count() - 1, "the release skipped facts: {report}");
    Ok(())
}
