//! Each provider's notices, from a mock on the loopback address of a guest that has no network.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{has_last_write, says};
use crate::guest::Guest;

const MOCK: &str = "http://127.0.0.1:8169";

pub fn story(guest: &mut Guest) -> Result<()> {
    aws(guest)?;
    guest.rewind()?;
    gce(guest)?;
    guest.rewind()?;
    azure(guest)
}

fn aws(guest: &mut Guest) -> Result<()> {
    begin(
        guest,
        "aws",
        &format!("cloud.lifecycle_hook = 'drain'\ncloud.autoscaling_endpoint = '{MOCK}'"),
    )?;
    announce(guest, "waits", 0)?;
    says(&guest.until("grep . /run/cloud/acknowledged")?, "a&b drain i-1 CONTINUE")?;
    says(&guest.sh("cat /run/cloud/acknowledged")?, "drain ends as drained: 1 of 1 volumes gone")?;
    withdraw(guest)?;
    lose_the_machine(guest, 120)
}

fn gce(guest: &mut Guest) -> Result<()> {
    begin(guest, "gce", "")?;
    announce(guest, "shared", 60)?;
    guest.until_events("drain-finished", 1)?;
    withdraw(guest)?;
    lose_the_machine(guest, 30)
}

fn azure(guest: &mut Guest) -> Result<()> {
    begin(guest, "azure", "")?;
    announce(guest, "shared", 600)?;
    guest.until_events("drain-finished", 1)?;
    guest.sh("sleep 4; test ! -e /run/cloud/acknowledged")?;
    withdraw(guest)?;
    announce(guest, "waits", 300)?;
    let acknowledged = guest.until("grep . /run/cloud/acknowledged")?;
    ensure!(
        acknowledged.starts_with("id-Terminate") && acknowledged.contains("drain ends as drained"),
        acknowledged
    );
    withdraw(guest)?;
    lose_the_machine(guest, 30)
}

/// Nothing is asked without a provider, and a live migration, a freeze or a neighbour's event drains nothing.
fn begin(guest: &mut Guest, provider: &str, extra: &str) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer("4", "90s")?;
    guest.write("/root/metadata.py", include_str!("../../guest/metadata.py"))?;
    guest.sh(&format!("mkdir /run/cloud; : >/run/cloud/event; systemd-run -u metadata python3 -u /root/metadata.py {provider}"))?;
    announce(guest, "harmless", 60)?;
    guest.until("ss -Hltn | grep :8169")?;
    guest
        .configure(&format!("cloud.provider = '{provider}'\ncloud.endpoint = '{MOCK}'\n{extra}"))?;
    guest.until("journalctl -u metadata | grep '\" 503 '")?;
    let status = guest.ask("status")?;
    ensure!(status["drain"].is_null() && status["problems"] == serde_json::json!([]), "{status}");
    Ok(())
}

fn announce(guest: &mut Guest, kind: &str, seconds: u64) -> Result<()> {
    guest.sh(&format!("echo {kind} $(($(date +%s) + {seconds})) >/run/cloud/next; mv /run/cloud/next /run/cloud/event")).map(drop)
}

fn withdraw(guest: &mut Guest) -> Result<()> {
    guest.sh(": >/run/cloud/event")?;
    guest.until_status("the resume", |it| it["drain"].is_null())?;
    guest.sh("mountpoint /srv/data; systemctl is-active writer").map(drop)
}

/// A second service never stops, so the drain needs all its time. The power goes at the notice's time.
fn lose_the_machine(guest: &mut Guest, seconds: u64) -> Result<()> {
    guest.sh("systemd-run -u stubborn -p TimeoutStopSec=10min -p KillMode=mixed slow-writer /srv/data/other forever")?;
    guest.until("test -s /srv/data/other")?;
    let facts = guest.journal().events("fact").len();
    let end = Instant::now() + Duration::from_secs(seconds);
    announce(guest, "spot", seconds)?;
    std::thread::sleep(end.saturating_duration_since(Instant::now()));
    guest.qemu.cut_power()?;
    let journal = guest.journal();
    let last = journal.events("fact")[facts..].last().map_or("no fact", |it| it.message());
    println!("With {seconds} s: {last}");
    says(last, "drain ends as drained: 1 of 1 volumes gone")?;
    has_last_write(&guest.disk)
}
