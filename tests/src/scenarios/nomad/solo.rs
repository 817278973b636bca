//! The job `solo`, which the scenarios about surges and deployments run.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::super::items;
use crate::nomad::Nomad;
use crate::wait_for;

/// Submits it, and waits for its deployment.
pub fn deploy(nomad: &Nomad, flags: &str) -> Result<()> {
    nomad.run(
        "solo",
        "solo",
        &format!("-var 'program={}' {flags}", nomad.site.program("lab-web")),
    )?;
    until_deployed(nomad)
}

pub fn until_deployed(nomad: &Nomad) -> Result<()> {
    wait_for("the deployment", || {
        let (job, deployment) = (nomad.get("job/solo")?, nomad.get("job/solo/deployment")?);
        let is_its = deployment["JobVersion"] == job["Version"]
            && deployment["JobCreateIndex"] == job["CreateIndex"];
        Ok((is_its && deployment["Status"] == "successful").then_some(()))
    })
}

/// Starts it on `one`, and leaves `spare` free to take it. Returns its allocation.
pub fn start_on_one(nomad: &Nomad, flags: &str) -> Result<Value> {
    nomad.only_on("one", &["one", "spare"])?;
    deploy(nomad, flags)?;
    nomad.set_eligible("spare", true)?;
    Ok(nomad.running("solo", "one")?.remove(0))
}

pub fn count(nomad: &Nomad) -> Result<Value> {
    Ok(nomad.get("job/solo")?["TaskGroups"][0]["Count"].take())
}

pub fn until_count(nomad: &Nomad, wanted: usize) -> Result<()> {
    wait_for(&format!("a count of {wanted}"), || Ok((count(nomad)? == wanted).then_some(())))
}

pub fn until_no_record(nomad: &Nomad) -> Result<()> {
    wait_for("the surge's record to go", || {
        Ok(items(&nomad.get("vars?prefix=node-watcher/surges")?).is_empty().then_some(()))
    })
}

/// Waits until the count is 1, and exactly one allocation runs, on `node`. Returns it.
pub fn until_back(nomad: &Nomad, node: &str) -> Result<Value> {
    until_count(nomad, 1)?;
    until_no_record(nomad)?;
    until_deployed(nomad)?;
    nomad.until_running("solo", if node == "one" { "spare" } else { "one" }, 0)?;
    nomad.until_running("solo", node, 1)
}

/// The same, and it is the allocation `old`, which has never been restarted.
pub fn until_back_with(nomad: &Nomad, old: &Value) -> Result<()> {
    let now = until_back(nomad, "one")?;
    ensure!(
        now["ID"] == old["ID"] && now["TaskStates"]["server"]["Restarts"] == 0,
        "the old allocation has not lasted: {now}"
    );
    Ok(())
}

pub fn purge(nomad: &Nomad) -> Result<()> {
    nomad.sh("nomad job stop -detach -purge -no-shutdown-delay solo || true")?;
    wait_for("its end", || Ok(nomad.addresses("solo")?.is_empty().then_some(())))
}
