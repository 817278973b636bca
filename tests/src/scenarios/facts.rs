//! Facts that a storage system acts on.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{items, says};
use crate::guest::Guest;

pub fn fence(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("echo precious >/srv/data/file; node-watcher facts key >/root/keys")?;
    says(&guest.sh("node-watcher release /srv/data")?, "fenced by node-watcher")?;
    let facts = guest.ask("facts")?;
    let volume = &items(&facts).last().context("no facts")?["volume"];
    ensure!(volume["fenced"] == true && volume["writeback"] == "succeeded", "{volume}");
    ensure!(volume["uuid"] == guest.sh("blkid -p -s UUID -o value /dev/vda")?, "{volume}");

    for upset in ["systemctl restart node-watcher", "systemctl stop node-watcher"] {
        guest.sh(upset)?;
        guest.sh_exits(32, "mount /dev/vda /srv/data")?;
        says(&guest.sh("node-watcher check /dev/vda")?, "fenced by node-watcher")?;
    }
    guest.sh(
        "systemctl start node-watcher; node-watcher unfence /srv/data; mount /dev/vda /srv/data",
    )?;
    guest.sh("node-watcher release /dev/vda; node-watcher resume; mount /dev/vda /srv/data")?;

    guest.until("grep -q '\"verdict\":\"mounted\"' /var/lib/node-watcher/in-use.json && sync")?;
    guest.qemu.cut_power()?;
    guest.power_on()?;
    let facts = guest.ask("facts")?;
    let ended =
        items(&facts).iter().find(|fact| fact["kind"] == "boot-ended").context("no boot-ended")?;
    ensure!(ended["outcome"] == "unrecorded" && ended.get("detach").is_none(), "{ended}");
    ensure!(ended["not_released"][0]["mount_points"][0] == "/srv/data", "{ended}");
    guest.sh("node-watcher facts verify --keys /root/keys").map(drop)
}

/// Writes as fast as it can, and on SIGTERM ends with a checksum of all that it wrote.
const WRITER: &str = "import hashlib, os, signal
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
noise, blocks, turn = os.urandom(65536), [b''] * 256, 0
with open('/srv/data/blob', 'wb') as blob:
    while not stop:
        block = blocks[turn % 256] = str(turn).encode().ljust(16) + noise
        os.pwrite(blob.fileno(), block, turn % 256 * len(block))
        turn += 1
        if turn == 256:
            open('/run/writing', 'w').close()
    with open('/srv/data/sum', 'w') as file:
        file.write(hashlib.sha256(b''.join(blocks)).hexdigest())";

pub fn detach_on_fact(guest: &mut Guest) -> Result<()> {
    const DISK: &str = "/dev/disk/by-id/virtio-data";
    guest.write("/run/writer.py", WRITER)?;
    guest.configure("[shutdown]\nleftover_grace = '60s'")?;
    for round in 1..=50 {
        guest.until(&format!("mount {DISK} /srv/data"))?;
        guest.sh("rm -f /run/writing /srv/data/sum; setsid -f python3 /run/writer.py")?;
        guest.until("test -e /run/writing")?;
        let mut since = guest.ask("status")?["last_fact"].clone();
        guest
            .sh("setsid -f node-watcher release /srv/data --kill-holders >/run/release.log 2>&1")?;
        loop {
            let poll = format!("curl -sf 'http://127.0.0.1:9917/v1/facts?since={since}&wait=60'");
            let page: Value = serde_json::from_str(&guest.sh(&poll)?)?;
            ensure!(page["next"] != since, "round {round}: no fact came");
            if items(&page["facts"]).iter().any(|fact| fact["volume"]["fenced"] == true) {
                break;
            }
            since = page["next"].clone();
        }
        guest.qemu.unplug()?;

        ensure!(guest.disk.is_clean()?, "round {round}: the disk is not clean");
        ensure!(
            guest.disk.read("/sum")? == guest.disk.checksum("/blob")?,
            "round {round}: data is lost"
        );
        guest.until(&format!("! test -e {DISK} && ! pgrep -x nw-fence"))?;
        guest.qemu.plug()?;
    }
    guest.sh("node-watcher facts verify").map(drop)
}

pub fn suspend(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("0", "90s")?;
    sleep_and_wake(guest)
}

pub fn sleep_and_wake(guest: &mut Guest) -> Result<()> {
    // logind's part is real. The sleep itself only notes what had been said by then.
    guest.sh("mkdir /run/systemd/system/systemd-suspend.service.d")?;
    guest.write(
        "/run/systemd/system/systemd-suspend.service.d/lab.conf",
        "[Service]\nExecStart=\nExecStart=sh -c 'node-watcher facts >/run/said; sleep 2'",
    )?;
    guest.sh("systemctl daemon-reload; systemctl suspend")?;
    guest.until("node-watcher facts | grep 'awake again'")?;
    super::says(&guest.sh("cat /run/said")?, "suspended, mounts remain: volume /srv/data")?;
    guest.sh("systemctl is-active writer; mountpoint /srv/data")?;
    guest.until("systemd-inhibit --list | grep 'node-watcher.* sleep '")?;
    ensure!(guest.ask("status")?["drain"].is_null() && super::is_locked(guest)?);
    Ok(())
}
