//! `node-watcher drain`, which may refuse and may abort.

use anyhow::{Result, ensure};

use super::super::{gate_says, says};
use super::{guest, id, until_well};
use crate::guest::Guest;
use crate::nomad::Nomad;
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let nomad = Nomad::start(site, false)?;
    nomad.join(&mut one, "")?;
    nomad.until_ready("one")?;
    refuses_and_aborts(&nomad, &mut one)?;
    follows_and_forces(&nomad, &mut one)?;
    joins(&nomad, &mut one)
}

fn refuses_and_aborts(nomad: &Nomad, one: &mut Guest) -> Result<()> {
    nomad.run("web", "web", "-var count=2 -var sticky=true -var broken_on=spare")?;
    nomad.until_running("web", "one", 2)?;
    until_well(one)?;
    let plan = one.sh("node-watcher drain --dry-run")?;
    for line in
        ["Would move web.app[1]", "nowhere to go: no other node", "downtime", "never copied"]
    {
        says(&plan, line)?;
    }
    says(&one.sh_exits(1, "node-watcher drain")?, "nothing was changed")?;
    ensure!(nomad.is_eligible("one")?);

    nomad.set_eligible("spare", true)?;
    let plan = one.sh("node-watcher drain --dry-run")?;
    ensure!(
        !plan.contains("nowhere")
            && !plan.contains("downtime")
            && plan.contains("The drain would finish")
            && !plan.contains("not known"),
        "{plan}"
    );
    let output = one.sh_exits(1, "node-watcher drain")?;
    for line in ["max_parallel is 1", "on spare is unhealthy", "ended: aborted"] {
        says(&output, line)?;
    }
    ensure!(nomad.running("web", "one")?.len() == 1, "the second instance was not left running");
    one.sh("node-watcher resume")?;
    ensure!(nomad.is_eligible("one")?);
    nomad.sh("nomad job stop -detach -purge web").map(drop)
}

fn follows_and_forces(nomad: &Nomad, one: &mut Guest) -> Result<()> {
    nomad.set_eligible("spare", false)?;
    // Its first replacement fails at once.
    let flaky = "test $NODE = spare && mkdir /mnt/failed && exit 1; exec sleep 3600";
    nomad.run("script", "flaky", &format!("-var 'script={flaky}'"))?;
    nomad.run("script", "batch", "-var type=batch -var nodes=one")?;
    let flaky = nomad.until_running("flaky", "one", 1)?;
    nomad.until_running("batch", "one", 1)?;
    nomad.set_eligible("spare", true)?;
    // As a dead executor leaves one: in an allocation's cgroup, and unknown to the agent.
    let orphan = format!("/sys/fs/cgroup/nomad.slice/share.slice/{}.lost.scope", id(&flaky));
    one.sh(&format!(
        "mkdir {orphan}; systemd-run sh -c 'echo 0 >{orphan}/cgroup.procs; exec tail -f /dev/null'"
    ))?;

    one.sh("node-watcher drain --deadline 50s --detach")?;
    let named = format!("of allocation {} still runs", id(&flaky));
    one.until_status("the orphan", |it| {
        gate_says(it, "stop:flaky", "tail[") && gate_says(it, "stop:flaky", &named)
    })?;
    one.sh("systemctl restart node-watcher")?;
    let status = one.until_status("the second replacement", |it| {
        gate_says(it, "replacement:flaky", "is healthy")
            && nomad.running("flaky", "spare").is_ok_and(|it| it.len() == 1)
    })?;
    ensure!(gate_says(&status, "stop:batch", "may finish until the deadline"), "{status}");
    one.until_status("the deadline", |it| gate_says(it, "stop:batch", "processes are gone"))?;
    one.sh("node-watcher drain --kill-holders")?;
    says(&one.journal().as_text(), "is yet to be rescheduled")?;
    one.sh("node-watcher resume")?;
    nomad.sh("nomad job stop -detach -purge flaky; nomad job stop -detach -purge batch").map(drop)
}

fn joins(nomad: &Nomad, one: &mut Guest) -> Result<()> {
    nomad.run("script", "slow", "-var type=batch -var nodes=one")?;
    nomad.until_running("slow", "one", 1)?;
    let node = nomad.node_id("one")?;
    nomad.sh(&format!("nomad node drain -enable -detach -yes -deadline 2h -m theirs {node}"))?;
    let before = nomad.get(&format!("node/{node}"))?;
    one.sh("node-watcher drain --detach")?;
    one.until_status("the join", |it| gate_says(it, "cordon", "someone else's drain is joined"))?;
    let after = nomad.get(&format!("node/{node}"))?;
    ensure!(
        after["DrainStrategy"] == before["DrainStrategy"]
            && after["LastDrain"] == before["LastDrain"]
    );
    one.sh("node-watcher drain --force; node-watcher resume")?;
    ensure!(!nomad.is_eligible("one")?, "their drain's ineligibility was undone");
    Ok(())
}
