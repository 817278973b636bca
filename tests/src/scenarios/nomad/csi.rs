//! A CSI volume goes from one guest to another and back.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::super::{gate_says, says};
use super::{guest, until_well};
use crate::nomad::Nomad;
use crate::site::Site;

pub fn moves(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let nomad = Nomad::start(site, false)?;
    nomad.join(&mut one, "")?;
    nomad.join(&mut two, "")?;
    nomad.add_volume(2)?;
    nomad.set_eligible("two", false)?;
    nomad.run("db", "db", "")?;
    nomad.until_running("db", "one", 1)?;
    nomad.set_eligible("two", true)?;
    until_well(&mut one)?;
    one.sh_exits(1, "node-watcher check db")?;
    site.write("keys", &one.sh("node-watcher facts key")?)?;

    // The task has ended, which is all that Nomad's drain waits for, and the plugin is slow.
    one.sh("mkdir /run/lab-csi; touch /run/lab-csi/slow; systemctl poweroff")?;
    let status =
        one.until_status("the task's end", |it| gate_says(it, "stop:db", "processes are gone"))?;
    ensure!(gate_says(&status, "volume:", "db waits for its plugin to unmount it"), "{status}");
    ensure!(gate_says(&status, "stop:csi", "stops last"), "{status}");
    one.sh("rm /run/lab-csi/slow")?;
    one.until_off()?.event("drain-finished")?;
    ensure!(
        nomad.running("db", "two")?.len() == 1,
        "the machine is off before its replacement runs"
    );
    two.until(
        "grep -x 'started on two' /opt/nomad/data/client/csi/node/lab/staging/default/db/*/log",
    )?;
    two.sh(
        "grep -x 'last write on one' /opt/nomad/data/client/csi/node/lab/staging/default/db/*/log",
    )?;

    let facts = nomad.facts(&nomad.node_id("one")?)?;
    let last = facts.last().context("no facts")?;
    let claims =
        json!([{"volume": "db", "namespace": "default", "plugin": "lab", "handle": "disk-7"}]);
    ensure!(last["detach"] == true && last["volumes"][0]["claims"] == claims, "{last}");
    site.sh(&format!(
        "'{}'/node-watcher facts verify facts.json --keys keys",
        site.lab.programs.display()
    ))?;

    // On the way back, the plugin leaks a mount and tells Nomad that all is well.
    one.power_on()?;
    nomad.until_eligible("one")?;
    nomad.until_running("csi", "one", 1)?;
    nomad.until_plugins(2)?;
    nomad.until_running("db", "two", 1)?;
    two.sh("sync; mkdir /run/lab-csi; touch /run/lab-csi/leak; node-watcher drain --detach")?;
    let journal = two.until_events("freed-while-held", 1)?;
    let alarm = journal.event("freed-while-held")?;
    says(alarm.message(), "Nomad has freed db, but /dev/vdb is still mounted at /mnt/leak")?;
    ensure!(alarm.field("PRIORITY") == "3");
    says(&two.sh("curl -sS 127.0.0.1:9917/metrics")?, "node_watcher_freed_while_held_volumes 1")?;
    nomad.until_running("db", "one", 1)?;
    let status =
        two.until_status("the replacement", |it| gate_says(it, "replacement:db", " on one is"))?;
    ensure!(
        gate_says(&status, "volume:", "is leaked")
            && gate_says(&status, "volume:", "umount /mnt/leak"),
        "{status}"
    );
    let is_gone = |fact: &Value| fact["volume"]["verdict"] == "gone";
    ensure!(!nomad.facts(&nomad.node_id("two")?)?.iter().any(is_gone), "a false gone");

    two.sh("umount /mnt/leak")?;
    two.until_events("drain-finished", 1)?;
    ensure!(nomad.facts(&nomad.node_id("two")?)?.iter().any(is_gone));
    says(&two.sh("node-watcher check disk-7")?, "device-removed")
}
