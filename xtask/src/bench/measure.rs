//! What the kernel has counted of a process.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::shell::Process;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

/// How many runs a median is taken of.
pub const RUNS: usize = 3;

pub fn median(values: Vec<f64>) -> f64 {
    percentile(values, 50)
}

pub fn percentile(mut values: Vec<f64>, rank: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * rank).div_ceil(100) - 1]
}

/// Runs a measurement several times, and takes the median of each of its figures.
pub fn medians<const N: usize>(
    runs: usize,
    mut measure: impl FnMut() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let runs = (0..runs).map(|_| measure()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| median(runs.iter().map(|run| run[index]).collect())))
}

pub fn milliseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    work().map(|()| began.elapsed().as_secs_f64() * 1e3)
}

/// Seconds of CPU, with those of the children that it has reaped.
pub fn cpu(process: &Process) -> Result<f64> {
    let pid = process.0.id();
    let own = clock_gettime(clock_getcpuclockid(Pid::from_raw(pid as i32))?)?;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let children = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(13).take(2);
    Ok(Duration::from(own).as_secs_f64()
        + children.flat_map(str::parse::<f64>).sum::<f64>() / 100.0)
}

pub fn resident_megabytes(process: &Process) -> Result<f64> {
    megabytes(process, "VmRSS:")
}

pub fn peak_megabytes(process: &Process) -> Result<f64> {
    megabytes(process, "VmHWM:")
}

/// What the kernel cannot drop and read again from a file.
pub fn anonymous_megabytes(process: &Process) -> Result<f64> {
    megabytes(process, "RssAnon:")
}

fn megabytes(process: &Process, name: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.0.id()))?;
    Ok(field(&status, name).context("it has exited")? * 1024.0 / 1e6)
}

/// How often its threads have gone to sleep.
pub fn wakeups(process: &Process) -> Result<f64> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.0.id()))?.flatten();
    let states = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
    Ok(states.filter_map(|status| field(&status, "voluntary_ctxt_switches:")).sum())
}

/// The sum of a field over the BPF objects that it has open, each counted once by its `id` field.
pub fn of_bpf(process: &Process, id: &str, name: &str) -> Result<f64> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", process.0.id()))?.flatten();
    let infos = descriptors.flat_map(|it| fs::read_to_string(it.path()));
    let objects = infos.filter_map(|info| Some((field(&info, id)? as u64, field(&info, name)?)));
    Ok(objects.collect::<std::collections::BTreeMap<u64, f64>>().values().sum())
}

fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

pub fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let limit = Instant::now() + Duration::from_secs(120);
    while !holds()? {
        ensure!(Instant::now() < limit, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
