//! Short-lived processes, one after the other.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::programs::BtfTracePoint;
use aya::sys::{Stats, enable_stats};
use lab::shell::{Process, sbin};

use super::measure::{RUNS, cpu, medians, milliseconds, of_bpf, resident_megabytes, until};
use super::rig::Rig;

const SPAWNS: usize = 30_000;
const SCRIPT: &str = r#"
    tracepoint:sched:sched_process_fork { printf("fork %d\n", pid); }
    tracepoint:sched:sched_process_exec { printf("exec %d %s\n", pid, comm); }
    tracepoint:sched:sched_process_exit { printf("exit %d\n", pid); }"#;

pub fn beside_peers(rig: &Rig) -> Result<()> {
    println!("\n{SPAWNS} spawns; all times are for one");
    let [plain] = medians(RUNS, || Ok([spawn(SPAWNS)?]))?;
    println!("  unwatched: {plain:.0} µs");
    let mut peers = Vec::new();
    let mut bpftrace = sbin("bpftrace");
    bpftrace.args(["-e", SCRIPT]);
    for (name, mut command) in [("execsnoop", sbin("execsnoop")), ("bpftrace", bpftrace)] {
        match start_peer(rig, &mut command) {
            Ok(peer) => peers.push((name, report(name, &peer)?)),
            Err(error) => println!("  {name} CANNOT RUN HERE: {error:#}"),
        }
    }
    let daemon = rig.daemon()?;
    let ours = report("node-watcher", &daemon)?;
    for (name, theirs) in peers {
        println!("  node-watcher's CPU is {:.2} of {name}'s", ours / theirs);
    }
    tally(rig, RUNS * SPAWNS)
}

pub fn probes(rig: &Rig) -> Result<()> {
    println!("\nThe probes' time for each spawn");
    let daemon = rig.daemon()?;
    let _statistics = enable_stats(Stats::RunTime)?;
    let [probes] = medians(RUNS, || {
        let before = of_bpf(&daemon, "prog_id:", "run_time_ns:")?;
        spawn(SPAWNS)?;
        Ok([(of_bpf(&daemon, "prog_id:", "run_time_ns:")? - before) / 1e3 / SPAWNS as f64])
    })?;
    tally(rig, RUNS * SPAWNS)?;
    drop(daemon);
    let empty = empty_probes()?;
    println!(
        "  node-watcher's probes: {probes:.2} µs, {:.1} times the {empty:.2} µs of empty ones",
        probes / empty
    );
    Ok(())
}

/// The microseconds for each spawn of programs that do nothing, on the hooks that a spawn passes.
fn empty_probes() -> Result<f64> {
    let (object, btf) =
        (crate::checkout().join("crates/host/src/ebpf/probes.o"), aya::Btf::from_sys_fs()?);
    let attach = |hook: &str| {
        let mut loaded = aya::Ebpf::load_file(&object)?;
        let program: &mut BtfTracePoint =
            loaded.program_mut("on_nothing").context("no such probe")?.try_into()?;
        program.load(hook, &btf)?;
        program.attach()?;
        anyhow::Ok(loaded)
    };
    let hooks = ["sched_process_fork", "sched_process_exec", "task_rename", "sched_process_exit"];
    let probes = hooks.into_iter().map(attach).collect::<Result<Vec<aya::Ebpf>>>()?;
    let run_time = || -> Duration {
        let programs = probes.iter().filter_map(|it| it.program("on_nothing")?.info().ok());
        programs.map(|it| it.run_time()).sum()
    };
    let [each] = medians(RUNS, || {
        let before = run_time();
        spawn(SPAWNS)?;
        Ok([1e6 * (run_time() - before).as_secs_f64() / SPAWNS as f64])
    })?;
    Ok(each)
}

pub fn a_million(rig: &Rig) -> Result<()> {
    println!("\nA million spawns");
    let daemon = rig.daemon()?;
    let mut done = 0;
    for total in [SPAWNS, 10 * SPAWNS, 1_000_000] {
        let [_, used] = watched(&daemon, total - std::mem::replace(&mut done, total))?;
        println!(
            "  up to {total}: {used:.1} µs of CPU each, {:.1} MB",
            resident_megabytes(&daemon)?
        );
    }
    tally(rig, done)
}

fn start_peer(rig: &Rig, command: &mut Command) -> Result<Process> {
    let (mut peer, file) = rig.record(command)?;
    until("its first line", || {
        spawn(100)?;
        let printed = fs::read_to_string(&file)?;
        ensure!(peer.0.try_wait()?.is_none(), "{}", printed.trim());
        Ok(printed.contains("true"))
    })?;
    Ok(peer)
}

fn report(name: &str, watcher: &Process) -> Result<f64> {
    let [took, used] = medians(RUNS, || watched(watcher, SPAWNS))?;
    println!(
        "  {name}: {took:.0} µs, and {used:.1} µs of its own CPU; {:.1} MB",
        resident_megabytes(watcher)?
    );
    Ok(used)
}

/// Microseconds for each spawn: the workload's, and the watcher's CPU.
fn watched(watcher: &Process, count: usize) -> Result<[f64; 2]> {
    let before = cpu(watcher)?;
    let took = spawn(count)?;
    std::thread::sleep(Duration::from_millis(300));
    Ok([took, 1e6 * (cpu(watcher)? - before) / count as f64])
}

fn spawn(count: usize) -> Result<f64> {
    let one = |_: usize| Command::new("/bin/true").status().map(drop);
    Ok(1e3 * milliseconds(|| Ok((0..count).try_for_each(one)?))? / count as f64)
}

fn tally(rig: &Rig, spawns: usize) -> Result<()> {
    let counts = &rig.ask("status")?["processes"];
    let events = counts["events"].as_f64().context("no count of events")? / spawns as f64;
    ensure!(
        events >= 3.0 && counts["lost"] == 0,
        "not every fork, exec and exit was seen: {counts}"
    );
    println!("  {events:.1} events a spawn, {} lost", counts["lost"]);
    Ok(())
}
