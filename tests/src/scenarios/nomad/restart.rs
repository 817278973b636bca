//! What must drain nothing, and what must drain with the cluster in trouble. All over mutual TLS.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::super::{gate_says, items, says};
use super::{guest, id, until_well};
use crate::disk::Disk;
use crate::guest::Guest;
use crate::nomad::Nomad;
use crate::site::Site;
use crate::wait_for;

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let mut nomad = Nomad::start(site, true)?;
    nomad.join(&mut one, "")?;
    let disk = nomad.add_volume(1)?;
    nomad.run("db", "db", "")?;
    restarts(&nomad, &mut one)?;
    weak_token(&nomad, &mut one)?;
    terminating(&nomad, &mut one, &disk)?;
    cold_start(&mut nomad, &mut one)?;
    servers_down(&mut nomad, &mut one, &disk)?;
    leave(&nomad, &mut one)
}

fn restarts(nomad: &Nomad, one: &mut Guest) -> Result<()> {
    let before = nomad.until_running("db", "one", 1)?;
    until_well(one)?;
    one.sh("systemctl restart nomad")?;
    one.until("node-watcher status | grep 'Nomad cannot be read'")?;
    until_well(one)?;
    one.sh("systemctl restart node-watcher")?;
    ensure!(until_well(one)?["drain"].is_null() && nomad.is_eligible("one")?);
    ensure!(
        id(&nomad.until_running("db", "one", 1)?) == id(&before),
        "the allocation was replaced"
    );
    ensure!(one.journal().events("freed-while-held").is_empty());
    Ok(())
}

/// It sees no allocation of the default namespace, so the node looks empty to it.
fn weak_token(nomad: &Nomad, one: &mut Guest) -> Result<()> {
    let policy = "agent {\npolicy = \"read\"\n}\nnode {\npolicy = \"write\"\n}\n\
                  namespace \"*\" {\npolicy = \"write\"\n}\nnamespace \"default\" {\npolicy = \"deny\"\n}";
    one.write("/etc/node-watcher/token", &nomad.token_with("weak", policy)?)?;
    one.sh("systemctl restart node-watcher")?;
    one.until("node-watcher status | grep 'cannot see every namespace'")?;
    says(&one.sh_exits(1, "node-watcher drain")?, "lacks read-job in namespace \"default\"")?;
    ensure!(nomad.is_eligible("one")?);

    one.sh("node-watcher drain --force --detach")?;
    wait_for("the cordon", || Ok((!nomad.is_eligible("one")?).then_some(())))?;
    let status =
        one.until_status("time to pass", |it| it["drain"]["seconds_elapsed"].as_f64() > Some(8.0))?;
    ensure!(
        status["drain"]["phase"] == "draining" && gate_says(&status, "cordon", "every namespace"),
        "{status}"
    );
    ensure!(one.journal().events("freed-while-held").is_empty());
    one.sh("node-watcher resume")?;
    one.write("/etc/node-watcher/token", &nomad.token)?;
    one.sh("systemctl restart node-watcher")?;
    until_well(one)?;
    ensure!(nomad.is_eligible("one")? && !one.journal().as_text().contains(&nomad.token));
    Ok(())
}

fn terminating(nomad: &Nomad, one: &mut Guest, disk: &Disk) -> Result<()> {
    nomad.run("script", "batch", "-var type=batch -var nodes=one")?;
    nomad.until_running("batch", "one", 1)?;
    // The batch job would have had an hour, and the plugin never finishes.
    one.sh("mkdir /run/lab-csi; touch /run/lab-csi/slow")?;
    one.sh("node-watcher drain --terminating --deadline 1h --detach")?;
    one.sh("node-watcher drain --terminating --deadline 40s --detach; sleep 40")?;
    one.qemu.cut_power()?;
    ensure!(disk.is_clean()?, "the volume was not unmounted in time");
    ensure!(disk.read("/log")?.ends_with("last write on one"));
    ensure!(nomad.running("batch", "one")?.is_empty());
    nomad.sh("nomad job stop -detach -purge batch; nomad job stop -detach db").map(drop)
}

/// The node boots first, and gives back the eligibility that it took only once there are servers.
fn cold_start(nomad: &mut Nomad, one: &mut Guest) -> Result<()> {
    nomad.stop_server();
    one.power_on()?;
    one.until("node-watcher status | grep 'Nomad cannot be read' && pgrep -x nomad")?;
    ensure!(one.ask("status")?["hold"]["state"] == "armed");
    nomad.start_server()?;
    nomad.until_eligible("one")?;
    nomad.until_running("csi", "one", 1)?;
    nomad.until_plugins(1)?;
    nomad.run("db", "db", "")?;
    nomad.until_running("db", "one", 1)?;
    until_well(one).map(drop)
}

fn servers_down(nomad: &mut Nomad, one: &mut Guest, disk: &Disk) -> Result<()> {
    nomad.configure(one, "shutdown.deadline = '80s'")?;
    until_well(one)?;
    let node = nomad.node_id("one")?;
    // The operator's own, which has to outlast the boot.
    nomad.set_eligible("one", false)?;
    nomad.stop_server();
    one.sh("systemctl poweroff")?;
    let journal = one.until_off()?;
    let passed = |gate: &str| {
        let passed = journal
            .events("gate-passed")
            .into_iter()
            .find(|it| it.field("NW_GATE").starts_with(gate));
        passed.map_or(f64::NAN, |it| it.at())
    };
    let began = journal.event("drain-started")?.at();
    let order =
        [began + 39.0, passed("agent"), passed("stop:db"), passed("volume:"), passed("stop:csi")];
    ensure!(order.is_sorted(), "{order:?}");
    says(journal.event("drain-unfinished")?.message(), "incomplete")?;
    ensure!(disk.is_clean()? && disk.read("/log")?.ends_with("last write on one"));

    nomad.start_server()?;
    one.power_on()?;
    until_well(one)?;
    let facts = nomad.facts(&node)?;
    let is_it = |fact: &Value| {
        fact["outcome"] == "incomplete"
            && items(&fact["volumes"]).iter().any(|it| it["verdict"] == "gone")
    };
    ensure!(facts.iter().any(is_it), "the final fact was never delivered");

    // A whole drain and its undoing leave the operator's word standing too.
    one.sh("node-watcher drain --force; node-watcher resume")?;
    ensure!(!nomad.is_eligible("one")?, "the operator's ineligibility was undone");
    Ok(())
}

fn leave(nomad: &Nomad, one: &mut Guest) -> Result<()> {
    says(&one.sh("node-watcher leave")?, "the node is removed")?;
    one.sh_exits(3, "systemctl is-active nomad")?;
    ensure!(nomad.node("one")?.is_null(), "the node is still listed");
    one.sh("systemctl poweroff")?;
    ensure!(one.until_off()?.events("drain-unfinished").is_empty());
    Ok(())
}
