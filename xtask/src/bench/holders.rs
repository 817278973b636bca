//! Naming a volume's holders among many processes.

use std::process::Command;

use anyhow::{Result, ensure};

use super::measure::{RUNS, medians, milliseconds};
use super::rig::{Crowd, Rig, attach, detach, sleeper};

const DESCRIPTORS: usize = 50;
const VOLUMES: usize = 50;

pub fn run(rig: &Rig) -> Result<()> {
    let _daemon = rig.daemon()?;
    let volumes = (0..VOLUMES).map(|_| rig.volume()).collect::<Result<Vec<_>>>()?;
    let mut crowd = Crowd::default();
    for processes in [2_000, 20_000] {
        rig.grow_crowd(&mut crowd, processes, DESCRIPTORS)?;
        println!(
            "\nHolders among {processes} processes with {} descriptors",
            processes * DESCRIPTORS
        );
        let mut holders = Vec::new();
        for (device, point) in &volumes {
            attach(device, point, "ext4")?;
            holders.push(sleeper(point)?);
        }
        let (device, point) = &volumes[0];
        let pid = holders[0].0.id();
        let fuser = naming(pid, Command::new("fuser").args(["-m", device]))?;
        let lsof = naming(pid, Command::new("lsof").args(["-n", "-P", "+f", "--", device]))?;
        let all = naming(holders[VOLUMES - 1].0.id(), &mut rig.verb("drain --dry-run --in-place"))?;
        detach(point)?;
        let one = naming(pid, &mut rig.verb(&format!("check {device}")))?;
        println!("  fuser -m: {fuser:.0} ms; lsof: {lsof:.0} ms");
        println!("  node-watcher check: {one:.0} ms, {:.1} times as fast as fuser", fuser / one);
        println!("  {VOLUMES} volumes at once: {all:.0} ms, {:.2} times one", all / one);
        volumes[1..].iter().try_for_each(|(_, point)| detach(point))?;
    }
    Ok(())
}

/// The milliseconds that a command takes to name a process.
fn naming(pid: u32, command: &mut Command) -> Result<f64> {
    let mut once = || {
        let printed = command.output()?.stdout;
        ensure!(
            String::from_utf8_lossy(&printed).contains(&pid.to_string()),
            "{command:?} missed {pid}"
        );
        Ok(())
    };
    Ok(medians(RUNS, || Ok([milliseconds(&mut once)?]))?[0])
}
