//! What a commanded drain makes of replacements, batch work and sticky disks. It needs no guest.

use anyhow::{Result, ensure};

use super::super::{items, says, steps};
use super::id;
use crate::local_daemon::LocalDaemon;
use crate::nomad::{Nomad, OLDEST, TOOL};
use crate::release::Version;
use crate::site::Site;
use crate::tools::Tool;
use crate::wait_for;

pub fn current(site: &Site) -> Result<()> {
    story(site, &TOOL)
}

pub fn oldest(site: &Site) -> Result<()> {
    story(site, &OLDEST)
}

fn story(site: &Site, tool: &Tool) -> Result<()> {
    let nomad = &Nomad::start_version(site, tool, false)?;
    let _one = nomad.client("one", 6646)?;
    let clean = || {
        nomad.sh(
            "for job in batch dying disk; do nomad job stop -detach -purge $job || true; done",
        )?;
        start_daemon(nomad, &nomad.token, "")?.run(0, "resume")?;
        nomad.set_eligible("one", true)
    };
    steps(&[&|| batch_work(nomad), &|| sticky_disks(nomad), &|| dying_replacement(nomad)], clean)
}

pub fn start_daemon<'a>(nomad: &Nomad<'a>, token: &str, extra: &str) -> Result<LocalDaemon<'a>> {
    let site = nomad.site;
    site.write("daemon.token", token)?;
    let config = format!(
        "orchestrator.kind = 'nomad'\nnomad.address = 'http://127.0.0.1:6646'\nnomad.token_file = '{}/daemon.token'\n{extra}",
        site.dir.display()
    );
    LocalDaemon::start(site, &config)
}

/// Starts a job on `one`, and leaves `spare` free to take it. Returns its first allocation's id.
fn run_on_one(nomad: &Nomad, job: &str, count: usize, script: &str, flags: &str) -> Result<String> {
    nomad.only_on("one", &["one", "spare"])?;
    nomad.run("unchecked", job, &format!("-var count={count} -var 'script={script}' {flags}"))?;
    let allocation = nomad.until_running(job, "one", count)?;
    nomad.set_eligible("spare", true).map(|()| id(&allocation).to_owned())
}

/// The drain is one that the controller has ordered, so its roll has to stop before the reboot.
fn dying_replacement(nomad: &Nomad) -> Result<()> {
    let (site, script) = (nomad.site, "test $NODE = one && exec sleep 3600; sleep 5; exit 1");
    run_on_one(nomad, "dying", 1, script, "-var min_healthy=15s")?;
    let asking = format!(
        "roll.reboot_when_required = true\nroll.sentinel = '{}/daemon.toml'",
        site.dir.display()
    );
    let daemon = start_daemon(nomad, &nomad.token, &asking)?;
    let _controller = nomad.controller(Version::Current, "")?;
    site.until_logged("controller", 0, "has stopped, and reboots no further node")?;
    says(&site.read("controller.log")?, "its drain ended as aborted: replacement:dying")?;
    says(&daemon.run(0, "status")?, "on spare has failed")
}

/// The node takes work again while two allocations of one job are still stopping.
fn batch_work(nomad: &Nomad) -> Result<()> {
    let (daemon, node) = (start_daemon(nomad, &nomad.token, "")?, nomad.node_id("one")?);
    let allocations =
        || Ok::<_, anyhow::Error>(items(&nomad.get("job/batch/allocations")?).to_vec());
    let until_all = |field: &str, value: &str| {
        wait_for(&format!("{field} {value}"), || {
            let mut first = allocations()?;
            first.sort_by_key(|it| it["CreateIndex"].as_u64());
            Ok(first[..2].iter().all(|it| it[field] == value).then_some(()))
        })
    };
    let runs = |drain: &dyn Fn() -> Result<()>| {
        let script = r#"trap "sleep 6; exit 1" INT TERM; while :; do sleep 0.2; done"#;
        run_on_one(nomad, "batch", 2, script, "-var type=batch")?;
        drain()?;
        wait_for("the evaluations", || {
            Ok((!nomad.get("job/batch/evaluations")?.to_string().contains("\"pending\""))
                .then_some(()))
        })?;
        let count = allocations()?.len();
        nomad.sh("nomad job stop -detach -purge batch")?;
        Ok::<_, anyhow::Error>(count)
    };
    let ours = runs(&|| {
        daemon.run(0, "drain --deadline 1s --detach")?;
        until_all("DesiredStatus", "stop")?;
        daemon.run(0, "resume")?;
        ensure!(nomad.is_eligible("one")?, "resume has left the node ineligible");
        Ok(())
    })?;
    let nomads = runs(&|| {
        nomad.sh(&format!("nomad node drain -enable -detach -yes -deadline 1s {node}"))?;
        until_all("DesiredStatus", "stop")?;
        until_all("ClientStatus", "complete")?;
        nomad.set_eligible("one", true)
    })?;
    println!("Two batch allocations ran {ours} times, and {nomads} times under Nomad's own drain");
    ensure!(ours <= nomads);
    Ok(())
}

fn sticky_disks(nomad: &Nomad) -> Result<()> {
    // The replacement changes its files at once, or makes them anew.
    let script = |more: &str| {
        format!(
            "cd $NOMAD_ALLOC_DIR/data; if test $NODE = one; then mkdir db; seq 9999 >db/rows; seq 99 >log; echo 1 >pid; {more}; \
             else rm -f pid; : >log; mkdir -p db; touch -a db/rows; fi; exec sleep 3600"
        )
    };
    // Nomad gives up a copy that has such a link in it, and says nothing.
    let (whole, broken) = (script(":"), script("ln -s ../../../../outside link"));
    let reader = nomad.token_of(&["nomad-policy", "nomad-files-policy"])?;
    for (token, script, status, words) in [
        (&reader, &whole, 0, "its files are there"),
        (&reader, &broken, 1, "is not copied"),
        (&nomad.token, &broken, 0, "whether it succeeded is not reported"),
    ] {
        let (daemon, old) = (
            start_daemon(nomad, token, "")?,
            run_on_one(nomad, "disk", 1, script, "-var sticky=true")?,
        );
        let output = daemon.run(status, "drain")?;
        says(&output, words)?;
        if status == 1 {
            says(&output, "ended: aborted")?;
            says(&output, &format!("still in /mnt/alloc/{old}"))?;
            nomad.site.read(&format!("one/alloc/{old}/alloc/data/db/rows"))?;
        }
        nomad.sh("nomad job stop -detach -purge disk")?;
        daemon.run(0, "resume")?;
    }
    Ok(())
}
