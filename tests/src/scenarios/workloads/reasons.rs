//! Whatever blocks, is forced, or cannot be undone is named.

use anyhow::{Result, ensure};

use crate::guest::Guest;
use crate::scenarios::disks::final_fact;
use crate::scenarios::{gate_says, says};

pub fn frozen(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("fsfreeze -f /srv/data; node-watcher drain --detach")?;
    let remedy = "thaw it with `fsfreeze --unfreeze /srv/data`";
    guest.until_status("the freeze", |it| gate_says(it, "volume:", remedy))?;
    guest.sh("fsfreeze --unfreeze /srv/data")?;
    guest.until_status("the end", |it| it["drain"]["outcome"] == "drained")?;

    // This writer hangs in its last write, so the unmount is never tried.
    guest.sh(
        "node-watcher resume; service writer '0 /srv/data/log'; start writer; have_started writer
        fsfreeze -f /srv/data; node-watcher drain --detach",
    )?;
    guest
        .until_status("the freeze", |it| {
            gate_says(it, "volume:", &format!("writer.service; it is frozen; {remedy}"))
        })
        .map(drop)
}

pub fn dead_server(guest: &mut Guest) -> Result<()> {
    guest.sh("mkdir /var/export /srv/nfs; serve_nfs /var/export; mount -t nfs4 127.0.0.1:/var/export /srv/nfs
        service writer '0 /srv/nfs/log'; start writer; have_started writer
        systemctl stop nfs-server; node-watcher drain --detach")?;
    guest
        .until_status("the server", |it| {
            gate_says(it, "volume:", "its server 127.0.0.1:2049 does not answer")
        })
        .map(drop)
}

pub fn forced_and_lost(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("service stubborn '1d /srv/data/log'; echo TimeoutStopSec=1 >>/etc/systemd/system/stubborn.service; start stubborn
        systemd-run -u passing workload passing 0 /srv/data/passing; have_started stubborn passing
        mkdir /srv/fuse /var/fuse; bindfs /var/fuse /srv/fuse")?;
    guest.until("grep -q '\"servers\":\\[{' /run/node-watcher/state.json")?;
    let said = guest.sh("node-watcher drain")?;
    says(&said, "`resume` cannot mount /srv/fuse again")?;
    says(&said, "`resume` cannot start passing.service again")?;
    let forced = &final_fact(guest)?["forced"];
    ensure!(
        *forced == serde_json::json!([{"subject": "stubborn.service", "how": "killed"}]),
        "{forced}"
    );
    says(&guest.sh("node-watcher status")?, "stubborn.service (killed)")?;
    guest.until("node-watcher report | grep 'Forced *stubborn.service'")?;
    says(
        &guest.sh("curl -s http://127.0.0.1:9917/metrics")?,
        "node_watcher_drain_forced{how=\"killed\"} 1",
    )?;

    says(&guest.sh_exits(1, "node-watcher resume")?, "mounting /srv/fuse")?;
    says(
        &guest.sh("bindfs /var/fuse /srv/fuse; node-watcher resume")?,
        "not fully in service: start passing.service",
    )
}
