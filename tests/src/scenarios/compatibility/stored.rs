//! The current daemon starts on the files that the release stored, byte for byte, and carries on.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::super::{items, says};
use super::recording::fixtures;
use super::{install_hook, let_writer_stop, start_blocked_writer, until_writer_blocks};
use crate::guest::Guest;
use crate::site::Site;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub fn story(site: &Site) -> Result<()> {
    site.sh(&format!("tar -cf stored.tar -C '{}' stored", fixtures(site).display()))?;
    let guest = &mut site.guest("one", &[site.dir.join("stored.tar")])?;
    install_hook(guest)?;
    guest.sh(&format!(
        "systemctl start node-watcher multi-user.target; tar -xmf /usr/local/bin/stored.tar -C /root
         cat /etc/machine-id >/root/machine-id; mount --bind /root/machine-id /etc/machine-id
         touch /root/product_uuid; mount --bind /root/product_uuid /sys/class/dmi/id/product_uuid
         cat {BOOT_ID} >/root/boot_id; mount --bind /root/boot_id {BOOT_ID}"
    ))?;
    guest.mount_data()?;
    commanded_drain(guest)?;

    let status = open(guest, "bypassed", "")?;
    ensure!(status["hold"]["bypass_reason"] == "maintenance", "{status}");

    // The fence's process is not in this guest. The daemon has to notice, and say so in the log.
    open(guest, "fenced", "")?;
    guest.until(
        "since=$(($(wc -l </root/stored/fenced/state/facts.log) - 1))
         node-watcher facts --since $since --json | grep /srv/whole | grep '\"fenced\":false'",
    )?;

    // Nor is the shutdown under way here, so the daemon undoes the drain that it finds.
    open(guest, "holding", "")?;
    guest.until_events("shutdown-cancelled", 1)?;

    after_a_power_cut(site, guest)?;
    open(guest, "next-boot", "")?;
    open(guest, "trimmed", "")?;
    let status = open(guest, "nomad", "")?;
    ensure!(status["drain"]["phase"] == "draining", "{status}");
    Ok(())
}

/// The drain goes on, and `resume` undoes what the release had done.
fn commanded_drain(guest: &mut Guest) -> Result<()> {
    start_blocked_writer(guest)?;
    guest.sh(
        "systemd-run --unit=web /usr/local/bin/lab-web 8080; systemctl stop --no-block writer",
    )?;
    open(guest, "draining", "")?;
    until_writer_blocks(guest)?;
    let_writer_stop(guest)?;
    guest.until_status("the drain to end", |status| status["drain"]["outcome"] == "drained")?;
    guest.sh("node-watcher resume; mountpoint /srv/data; systemctl is-active writer")?;
    says(&guest.until("cat /root/hooks/traffic-restore.env")?, ":8080")?;
    guest.sh("systemctl stop writer web").map(drop)
}

/// Only the state directory outlasts a boot. No webhook answers, so delivery stays where it was.
fn after_a_power_cut(site: &Site, guest: &mut Guest) -> Result<()> {
    let new_boot = "cat /proc/sys/kernel/random/uuid >/root/boot_id; rm /run/node-watcher/*.json";
    let status = open(guest, "holding", new_boot)?;
    let stored = |file: &str| -> Result<Value> {
        let path = fixtures(site).join("stored/holding/state").join(file);
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    };
    let delivered = &stored("outbox.json")?["delivered"];
    ensure!(delivered.is_u64() && status["last_delivered"] == *delivered, "{status}");
    let facts = guest.ask("facts")?;
    let ended = items(&facts).iter().rfind(|it| it["kind"] == "boot-ended");
    let reported = &ended.context("no boot-ended")?["not_released"];
    let in_use = &stored("in-use.json")?["volumes"];
    let losses = super::compare::losses("not_released", in_use, reported);
    ensure!(in_use.is_array() && losses.is_empty(), "{losses:#?}");
    Ok(())
}

/// Restarts the daemon on the files of a `moment`, as the same machine in the same boot, after
/// running `change`. Returns its status, once it has kept the log and the key and lost no file.
fn open(guest: &mut Guest, moment: &str, change: &str) -> Result<Value> {
    guest.sh(&format!(
        "systemctl stop node-watcher; systemctl reset-failed; cd /root/stored/{moment}
         rm -rf /var/lib/node-watcher/* /run/node-watcher/*
         cp -r state/* /var/lib/node-watcher; cp runtime/* /run/node-watcher
         cp config.toml /etc/node-watcher; cp machine-id boot_id /root
         if test -e product_uuid; then cat product_uuid; fi >/root/product_uuid
         {change}
         systemctl start node-watcher
         cmp -n $(wc -c <state/facts.log) state/facts.log /var/lib/node-watcher/facts.log
         node-watcher facts verify
         test -z \"$(find /var/lib/node-watcher /run/node-watcher -name '*.unreadable' -o -name 'earlier-*')\""
    ))?;
    let status = guest.ask("status")?;
    let problems = status["problems"].to_string();
    ensure!(!problems.contains(".json") && !problems.contains("fact log"), "{moment}: {problems}");
    Ok(status)
}
