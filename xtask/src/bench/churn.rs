//! What is left behind by things that come and go: devices, bind mounts and facts.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::log::Recorder;
use facts::statement::Statement;
use lab::shell::{output, sbin};

use super::measure::{anonymous_megabytes, cpu, milliseconds, peak_megabytes, until};
use super::rig::{Rig, attach, bind, detach};

pub fn devices(rig: &Rig) -> Result<()> {
    println!("\nDevices with new names, each mounted, unmounted and removed");
    rig.let_the_daemon_unmount()?;
    // All are set up first, so that no name is used twice.
    let volumes = (0..600).map(|_| rig.volume()).collect::<Result<Vec<_>>>()?;
    let _daemon = rig.daemon()?;
    for (round, chunk) in volumes.chunks(200).enumerate() {
        for (device, point) in chunk {
            attach(device, point, "ext4")?;
            rig.ask("volumes")?;
            detach(point)?;
            rig.remove(device)?;
        }
        let listed = rig.ask("status")?["volumes"].as_array().context("no volumes")?.len();
        let stored = fs::metadata(rig.mounts.join("run/state.json"))?.len() / 1000;
        let drain = milliseconds(|| output(&mut rig.verb("drain")).map(drop))?;
        output(&mut rig.verb("resume"))?;
        println!(
            "  after {}: {listed} volumes, {stored} kB of state, a drain in {drain:.0} ms",
            200 * (round + 1)
        );
    }
    Ok(())
}

pub fn binds(rig: &Rig) -> Result<()> {
    println!("\n2,000 binds of a volume, each made and removed, among 10,000 mounts");
    rig.grow_table(10_000)?;
    let ((device, point), place) = (rig.volume()?, rig.mounts.join("volumes/bind"));
    attach(&device, &point, "ext4")?;
    let churn = || {
        milliseconds(|| {
            (0..2000).try_for_each(|_| bind(&point, &place).and_then(|()| detach(&place)))
        })
    };
    let plain = churn()?;
    let daemon = rig.daemon()?;
    let (before, wall) = (cpu(&daemon)?, churn()?);
    std::thread::sleep(Duration::from_millis(300));
    let used = 1e3 * (cpu(&daemon)? - before);
    println!("  {plain:.0} ms unwatched, {wall:.0} ms watched; {used:.0} ms of the daemon's CPU");
    output(sbin("umount").arg(&point)).map(drop)
}

pub fn long_log(rig: &Rig) -> Result<()> {
    println!("\nThe daemon's memory with a long fact log");
    rig.configure("facts.keep = 100000")?;
    let (device, point) = rig.volume()?;
    {
        let _daemon = rig.daemon()?;
        attach(&device, &point, "ext4")?;
        rig.ask("status")?;
        detach(&point)?;
        rig.ask(&format!("check {device}"))?;
    }
    let dir = rig.home.path().join("state");
    let fact = facts::log::read(&dir)?.facts.pop().context("no fact")?;
    let mut written = 0;
    for total in [10_000, 100_000] {
        append(
            &dir,
            &fact.boot_id,
            &fact.statement,
            total - std::mem::replace(&mut written, total),
        )?;
        let daemon = rig.daemon()?;
        let printed = output(&mut rig.verb("facts --json"))?.lines().count();
        let (anonymous, peak) = (anonymous_megabytes(&daemon)?, peak_megabytes(&daemon)?);
        println!(
            "  {printed} facts, all read: {anonymous:.1} MB anonymous, {peak:.1} MB resident at the peak"
        );
    }
    Ok(())
}

fn append(dir: &std::path::Path, boot_id: &str, statement: &Statement, count: u64) -> Result<()> {
    let recorder = Recorder::start(dir, "bench".into(), boot_id.to_owned(), 100_000)?;
    for _ in 0..count / 10_000 {
        let end = recorder.cache.borrow().last_seq() + 10_000;
        (0..10_000).for_each(|_| drop(recorder.record(statement.clone())));
        until("the facts", || Ok(recorder.cache.borrow().last_seq() >= end))?;
    }
    let closed = recorder.cache.clone();
    drop(recorder);
    until("the log's lock", || Ok(closed.has_changed().is_err()))?;
    std::thread::sleep(Duration::from_millis(100));
    Ok(())
}
