//! `cargo xtask bench`: node-watcher beside its peers, on this kernel, in a mount namespace of
//! its own. docs/performance.md gives the method and the figures.

mod churn;
mod drains;
mod footprint;
mod holders;
mod latency;
mod measure;
mod mounts;
mod rig;
mod spawns;

use std::path::Path;

use anyhow::Result;
use lab::shell::output;

use measure::median;
use rig::Rig;

pub const PEERS: &[&str] =
    &["libbpf-tools", "bpftrace", "util-linux", "psmisc", "lsof", "e2fsprogs", "python3"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Mounts,
    Spawns,
    Probes,
    /// A million of them.
    ManySpawns,
    DrainWithSerials,
    Drains,
    DrainBesideContainers,
    DrainHalfHeld,
    Resume,
    DeviceChurn,
    BindChurn,
    LongLog,
    Holders,
    Latency,
    Memory,
    Idle,
    /// In a guest.
    Poweroff,
}

/// Needs root, and a process with no other thread yet.
pub fn on_this_kernel(program: &Path, parts: &[Part]) -> Result<()> {
    let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    let kernel = output(std::process::Command::new("uname").arg("-r"))?;
    let cores = std::thread::available_parallelism()?;
    println!("Linux {kernel}, {cores} cores of {}", model.unwrap_or("an unknown CPU"));
    rig::enter_namespace()?;
    for part in parts {
        let measure = match part {
            Part::Mounts => mounts::run,
            Part::Spawns => spawns::beside_peers,
            Part::Probes => spawns::probes,
            Part::ManySpawns => spawns::a_million,
            Part::DrainWithSerials => drains::with_serials,
            Part::Drains => drains::idle,
            Part::DrainBesideContainers => drains::beside_containers,
            Part::DrainHalfHeld => drains::half_held,
            Part::Resume => drains::resume,
            Part::DeviceChurn => churn::devices,
            Part::BindChurn => churn::binds,
            Part::LongLog => churn::long_log,
            Part::Holders => holders::run,
            Part::Latency => latency::run,
            Part::Memory => footprint::memory,
            Part::Idle => footprint::idle,
            Part::Poweroff => continue,
        };
        measure(&Rig::new(program)?)?;
    }
    Ok(())
}

pub fn in_a_guest(lab: &lab::Lab) -> Result<()> {
    let cost = lab::cost::of_poweroff(lab)?;
    println!(
        "\nPower-off of an idle guest, where a program starts {:.1} times slower",
        cost.slowdown
    );
    let (with, without) = (median(cost.with_daemon), median(cost.without_daemon));
    println!("  {with:.2} s with node-watcher, {without:.2} s without");
    for (what, seconds, target) in [
        ("added", with - without, 250),
        ("from the last gate to the release", median(cost.last_gate_to_release), 50),
    ] {
        let (raw, scaled) = (1e3 * seconds, 1e3 * seconds / cost.slowdown);
        println!("  {what}: {raw:.0} ms, or {scaled:.0} ms scaled (target: {target} ms)");
    }
    println!("  {} wake-ups in {} idle seconds under systemd", cost.wakeups, lab::cost::IDLE);
    Ok(())
}
