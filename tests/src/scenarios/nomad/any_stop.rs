//! A job of two allocations behind HAProxy, which Nomad itself stops.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::{guest, solo, until_well};
use crate::haproxy::Haproxy;
use crate::ingress::{self, Source};
use crate::nomad::Nomad;
use crate::site::Site;

const SOLO: Source = Source::Nomad("solo");
/// The delay is longer than the lab waits for anything.
const JOB: &str = "-var count=2 -var surge=false -var delay=10m";

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let nomad = Nomad::start(site, false)?;
    nomad.join(&mut one, "")?;
    nomad.configure(&mut one, &Haproxy::setting())?;
    nomad.until_ready("one")?;
    solo::deploy(&nomad, JOB)?;
    until_well(&mut one)?;
    let until_two_run = |node: &str| {
        crate::wait_for("the old allocations to end", || {
            let all = nomad.get("job/solo/allocations")?;
            let running: Vec<_> = super::super::items(&all)
                .iter()
                .filter(|it| it["ClientStatus"] == "running")
                .collect();
            Ok((running.len() == 2 && running.iter().all(|it| it["NodeName"] == node))
                .then_some(()))
        })
    };
    let deploy = |flags: &str| {
        let began = Instant::now();
        solo::deploy(&nomad, flags)?;
        until_two_run("one")
            .map(|()| println!("The deployment took {} s", began.elapsed().as_secs()))
    };
    ingress::during(site, SOLO, "nomad job run", || deploy(&format!("{JOB} -var release=1")))?
        .lost_nothing()?;

    nomad.set_eligible("spare", true)?;
    let drain = || {
        nomad.sh(&format!("nomad node drain -enable -yes -detach {}", nomad.node_id("one")?))?;
        until_two_run("spare")
    };
    ingress::during(site, SOLO, "nomad node drain", drain)?.lost_nothing()?;
    let journal = one.journal();
    ensure!(journal.events("traffic-left").len() == 4 && journal.events("traffic-cut").is_empty());

    // The control: the daemon is down, and the delay is as short as the lab can wait for.
    solo::purge(&nomad)?;
    one.sh("systemctl stop node-watcher")?;
    nomad.sh(&format!("nomad node drain -disable -yes {}", nomad.node_id("one")?))?;
    nomad.only_on("one", &["one", "spare"])?;
    let job = JOB.replace("10m", "10s");
    solo::deploy(&nomad, &job)?;
    let control = ingress::during(site, SOLO, "nomad job run, without the daemon", || {
        deploy(&format!("{job} -var release=1"))
    })?;
    ensure!(control.failed > 0, "nothing fails even without the daemon");
    Ok(())
}
