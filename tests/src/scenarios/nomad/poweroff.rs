//! A power-off with 101 files on a sticky disk.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::super::operating::until_found;
use super::super::says;
use super::{guest, id, until_well};
use crate::guest::Guest;
use crate::nomad::Nomad;
use crate::site::Site;

/// An emulated guest sends about a megabyte a second. The larger size is that of the comparison in
/// docs/nomad.md, and needs the machine to itself.
const FEW_MEGABYTES: u32 = 25;
const MANY_MEGABYTES: u32 = 200;

pub fn held(site: &Site) -> Result<()> {
    held_with(site, FEW_MEGABYTES)
}

pub fn held_with_much_data(site: &Site) -> Result<()> {
    held_with(site, MANY_MEGABYTES)
}

fn held_with(site: &Site, megabytes: u32) -> Result<()> {
    let mut one = guest(site, "one")?;
    let nomad = Nomad::start(site, false)?;
    nomad.join(&mut one, "")?;
    let sums = put_to_work(&nomad, &mut one, megabytes)?;
    until_well(&mut one)?;
    says(&one.sh("node-watcher doctor --strict")?, "may cordon, stop and publish")?;
    ensure!(nomad.is_eligible("one")?);

    one.sh("systemctl poweroff")?;
    let journal = one.until_off()?;
    let new = nomad.running("web", "spare")?.pop().unwrap_or_default();
    ensure!(new["DeploymentStatus"]["Healthy"] == true, "the machine is off, and there is {new}");
    let finished = journal.event("drain-finished")?;
    let arrived = count_whole(site, &new, &sums)?;
    println!("{arrived} of 101 files arrived. {}", finished.message());
    ensure!(arrived == 101 && finished.at() < journal.going_down()?.at());
    ensure!(!journal.as_text().contains(&nomad.token), "the token is in the journal");
    says(&journal.as_text(), "has ended; whether it succeeded is not reported")?;

    // By Nomad's own order of events, the system job was stopped after the replacement was healthy.
    let evaluations = nomad.get("job/logs/evaluations?namespace=ops")?;
    let stop =
        super::super::items(&evaluations).iter().find(|it| it["TriggeredBy"] == "alloc-stop");
    ensure!(
        stop.and_then(|it| it["CreateIndex"].as_u64()) > new["ModifyIndex"].as_u64(),
        "{evaluations}"
    );
    ensure!(nomad.running("logs", "one")?.is_empty() && !nomad.is_eligible("one")?);

    one.power_on()?;
    nomad.until_eligible("one")?;
    nomad.until_running("logs", "one", 1)?;
    println!("{}", one.sh("node-watcher report")?);

    // doctor finds out what the token lacks by trying it.
    nomad.configure(&mut one, "nomad.token_file = '/etc/node-watcher/token'")?;
    let policy = include_str!("../../../../deploy/nomad-policy.hcl");
    for (name, right, less, words) in [
        ("mute", "facts/*", "other/*", "trying to publish"),
        ("meek", "= \"write\"", "= \"read\"", "trying a cordon"),
    ] {
        let weaker = policy.replace(right, less);
        one.write("/etc/node-watcher/token", &nomad.token_with(name, &weaker)?)?;
        until_found(&mut one, "failure", "credentials", words)?;
    }
    Ok(())
}

pub fn by_stop_unit(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let nomad = Nomad::start(site, false)?;
    nomad.join(&mut one, "")?;
    let sums = put_to_work(&nomad, &mut one, MANY_MEGABYTES)?;
    until_well(&mut one)?;
    one.sh("systemctl start --no-block poweroff.target")?;
    one.until_off()?.event("drain-finished")?;
    ensure!(count_whole(site, &nomad.until_running("web", "spare", 1)?, &sums)? == 101);
    Ok(())
}

pub fn drain_on_shutdown(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let nomad = Nomad::start(site, false)?;
    nomad.join(
        &mut one,
        "leave_on_interrupt = true\nclient {\ndrain_on_shutdown {\ndeadline = \"5m\"\n}\n}",
    )?;
    let sums = put_to_work(&nomad, &mut one, MANY_MEGABYTES)?;
    one.until("node-watcher status | grep drain_on_shutdown")?;
    one.sh("systemctl disable --now node-watcher; systemctl poweroff")?;
    one.until_off()?;
    let at_power_off = nomad.running("web", "spare")?.pop().unwrap_or_default();
    let new = nomad.until_running("web", "spare", 1).unwrap_or_default();
    println!(
        "{} of 101 files arrived; the replacement was healthy at power-off: {}",
        count_whole(site, &new, &sums)?,
        at_power_off["DeploymentStatus"]["Healthy"] == true
    );
    one.power_on()?;
    one.until("curl -fsS localhost:4646/v1/agent/health")?;
    ensure!(!nomad.is_eligible("one")?, "Nomad now restores eligibility: correct docs/nomad.md");
    Ok(())
}

/// Returns the checksums of the sticky files.
fn put_to_work(nomad: &Nomad, one: &mut Guest, megabytes: u32) -> Result<String> {
    nomad.until_ready("one")?;
    nomad.sh("nomad namespace apply ops")?;
    nomad.run("script", "logs", "-namespace ops -var type=system -var nodes=one")?;
    nomad.run("web", "web", "-var sticky=true")?;
    let old = nomad.until_running("web", "one", 1)?;
    nomad.until_running("logs", "one", 1)?;
    nomad.set_eligible("spare", true)?;
    one.sh(&format!(
        "cd /opt/nomad/data/alloc/{}/alloc/data
         head -c {megabytes}000K /dev/urandom | split -b {megabytes}0K -d -a 3; date >stamp; md5sum *",
        id(&old)
    ))
}

fn count_whole(site: &Site, new: &Value, sums: &str) -> Result<usize> {
    let found = site.sh(&format!("cd spare/alloc/{}/alloc/data && md5sum * || true", id(new)))?;
    Ok(sums.lines().filter(|line| found.lines().any(|it| it == *line)).count())
}
