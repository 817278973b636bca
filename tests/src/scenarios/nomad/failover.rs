//! A partition and a dead agent, on a node whose job Nomad would wait twelve hours for.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::super::says;
use super::{guest, until_well};
use crate::bmc::{self, Bmc, PASSWORD};
use crate::nomad::Nomad;
use crate::release::Version;
use crate::shared_disk::SharedDisk;
use crate::site::Site;
use crate::wait_for;

pub fn story(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let bmcs = [Bmc::start(site, "one", &one)?, Bmc::start(site, "two", &two)?];
    bmc::write_devices(site, PASSWORD, &[("one", bmcs[0].port), ("two", bmcs[1].port)])?;
    let nomad = Nomad::start_with_default_heartbeats(site)?;
    for guest in [&mut one, &mut two] {
        nomad.join(
            guest,
            &format!("client {{\nmeta {{\nsystem_uuid = \"{}\"\n}}\n}}", guest.uuid()),
        )?;
    }
    let shared = SharedDisk::serve(nomad.add_volume(2)?)?;
    nomad.set_eligible("spare", false)?;
    nomad.set_eligible("two", false)?;
    nomad.run("db", "db", "-var patient=true -var syncs=true")?;
    nomad.until_running("db", "one", 1)?;
    nomad.set_eligible("two", true)?;
    let settings = bmc::settings(site, "silence = '15s'\npower_on = true");
    let _controller = nomad.controller(Version::Current, &settings)?;
    says(&bmc::failovers(site, "--check one")?, "the BMC's GUID is the node's system UUID")?;
    let until_written_by = |fault: &str, writers: &[&str]| {
        let began = Instant::now();
        wait_for(fault, || Ok((shared.writers().len() >= writers.len()).then_some(())))?;
        println!("{fault}: written by the other node after {:.1} s", began.elapsed().as_secs_f64());
        nomad.until_running("db", writers[writers.len() - 1], 1)?;
        ensure!(shared.writers() == writers, "{:?}", shared.writers());
        Ok(())
    };

    until_well(&mut one)?;
    one.sh("sync")?;
    site.sh("ip link set dev one down")?;
    until_written_by("A partition", &["one", "two"])?;
    bmc::until_ended(site, 0, "silent fenced off freed detached powered-on running-elsewhere")?;
    site.sh("ip link set dev one up")?;
    bmcs[0].boot_when_told(&mut one)?;
    nomad.until_ready("one")?;
    nomad.until_plugins(2)?;

    until_well(&mut two)?;
    two.sh("systemctl stop nomad")?;
    until_written_by("A dead agent", &["one", "two", "one"])?;
    bmc::until_ended(site, 1, "silent evacuating evacuated freed detached running-elsewhere")?;
    ensure!(bmcs[1].orders().is_empty(), "the dead agent has cost a power cut");
    two.sh_exits(1, "systemctl start nomad")?;
    two.sh("node-watcher resume")?;
    nomad.until_ready("two")?;
    nomad.until_plugins(2)?;
    ensure!(shared.writers() == ["one", "two", "one"], "{:?}", shared.writers());
    println!("{}", bmc::failovers(site, "")?);
    Ok(())
}
