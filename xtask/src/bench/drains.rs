//! Drains and resumes of many volumes, each beside plain `umount` or `mount` on the same mounts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::shell::{Process, output, run};

use super::measure::{RUNS, cpu, medians, milliseconds, until};
use super::rig::{Rig, attach, attach_with, bind, detach, sleeper};

type Volume = (String, PathBuf);

/// A worker's CPU counts only when it has ended, a second after its last job.
const WORKERS_END: Duration = Duration::from_millis(1300);

fn bind_point(rig: &Rig, name: impl std::fmt::Display) -> PathBuf {
    rig.mounts.join(format!("volumes/binds/{name}"))
}

/// Mounts each volume, with one bind. Returns the points in the order in which they come down.
fn mount_all(rig: &Rig, volumes: &[Volume]) -> Result<Vec<PathBuf>> {
    let mut points = Vec::new();
    for (number, (device, point)) in volumes.iter().enumerate() {
        attach(device, point, "ext4")?;
        bind(point, &bind_point(rig, number))?;
        points.extend([bind_point(rig, number), point.clone()]);
    }
    Ok(points)
}

/// Starts a daemon that knows nothing yet, and waits until it has looked at every volume.
fn fresh_daemon(rig: &Rig) -> Result<Process> {
    let _ = fs::remove_file(rig.mounts.join("run/state.json"));
    let daemon = rig.daemon()?;
    until("the daemon to settle", || {
        let before = cpu(&daemon)?;
        std::thread::sleep(WORKERS_END);
        Ok(cpu(&daemon)? - before < 0.01)
    })?;
    Ok(daemon)
}

/// The milliseconds of plain `umount`, of a drain, and of the CPU of the daemon and its workers.
fn compare(rig: &Rig, volumes: &[Volume]) -> Result<()> {
    let [plain, wall, used] = medians(RUNS, || {
        let points = mount_all(rig, volumes)?;
        let plain = milliseconds(|| run(Command::new("umount").args(&points)))?;
        mount_all(rig, volumes)?;
        let daemon = fresh_daemon(rig)?;
        let before = cpu(&daemon)?;
        let wall = milliseconds(|| output(&mut rig.verb("drain")).map(drop))?;
        std::thread::sleep(WORKERS_END);
        let used = 1e3 * (cpu(&daemon)? - before);
        ensure!(rig.count_gone()? == volumes.len(), "not every volume is gone");
        Ok([plain, wall, used])
    })?;
    println!(
        "  {}: {wall:.0} ms, {:.2} times umount's {plain:.0} ms; {used:.0} ms of CPU",
        volumes.len(),
        wall / plain
    );
    Ok(())
}

pub fn idle(rig: &Rig) -> Result<()> {
    println!("\nDrain of idle volumes, each with a bind");
    rig.let_the_daemon_unmount()?;
    let volumes = (0..1000).map(|_| rig.volume()).collect::<Result<Vec<Volume>>>()?;
    [25, 250, 1000].into_iter().try_for_each(|count| compare(rig, &volumes[..count]))
}

/// A proof of a disk that has a serial number looks for other paths to it, among all disks.
pub fn with_serials(rig: &Rig) -> Result<()> {
    println!("\nDrain of idle volumes, each with a bind, on disks that have serial numbers");
    rig.let_the_daemon_unmount()?;
    attach("udev", Path::new("/run"), "tmpfs")?;
    fs::create_dir_all("/run/udev/data")?;
    let mut volumes = Vec::new();
    let result = [25, 250, 1000].into_iter().try_for_each(|count| {
        for number in volumes.len()..count {
            let volume = rig.volume()?;
            let name = volume.0.trim_start_matches("/dev/");
            let device = fs::read_to_string(format!("/sys/block/{name}/dev"))?;
            let record = format!("E:ID_SERIAL=disk-{number}\n");
            fs::write(format!("/run/udev/data/b{}", device.trim()), record)?;
            volumes.push(volume);
        }
        compare(rig, &volumes)
    });
    result.and(detach(Path::new("/run")))
}

pub fn beside_containers(rig: &Rig) -> Result<()> {
    println!("\nThe same, beside 500 overlays of 10 layers and 3,000 binds");
    rig.let_the_daemon_unmount()?;
    let volumes = (0..250).map(|_| rig.volume()).collect::<Result<Vec<Volume>>>()?;
    let directory = |name: String| {
        let path = rig.mounts.join("containers").join(name);
        fs::create_dir_all(&path).map(|()| path.display().to_string())
    };
    for number in 0..500 {
        let layers = (0..10).map(|layer| directory(format!("snapshots/{number}-{layer}/fs")));
        let options = format!("lowerdir={}", layers.collect::<Result<Vec<String>, _>>()?.join(":"));
        let root = directory(format!("{number}/rootfs"))?;
        attach_with("overlay", Path::new(&root), "overlay", Some(&options))?;
        for name in 0..6 {
            bind(rig.home.path(), Path::new(&directory(format!("{number}/bind-{name}"))?))?;
        }
    }
    compare(rig, &volumes)
}

pub fn half_held(rig: &Rig) -> Result<()> {
    println!("\nUntil 50 free volumes are proven");
    rig.let_the_daemon_unmount()?;
    let volumes = (0..100).map(|_| rig.volume()).collect::<Result<Vec<Volume>>>()?;
    for held in [0, 50] {
        let [wall] = medians(RUNS, || {
            let points = mount_all(rig, &volumes[..50 + held])?;
            let _daemon = fresh_daemon(rig)?;
            let holders = volumes[50..50 + held].iter().map(|(_, point)| sleeper(point));
            let _holders = holders.collect::<Result<Vec<Process>>>()?;
            points[100..].iter().try_for_each(|point| detach(point))?;
            let (log, word) = (rig.home.path().join("state/facts.log"), "\"verdict\":\"gone\"");
            let gone =
                || Ok::<usize, anyhow::Error>(fs::read_to_string(&log)?.matches(word).count());
            let earlier = gone()?;
            let wall = milliseconds(|| {
                output(&mut rig.verb("drain --detach"))?;
                until("the proofs", || Ok(gone()? >= earlier + 50))
            })?;
            ensure!(rig.count_gone()? <= 50, "a held volume is called gone");
            Ok([wall])
        })?;
        println!("  beside {held} that are lazily unmounted and held: {wall:.0} ms");
    }
    Ok(())
}

pub fn resume(rig: &Rig) -> Result<()> {
    println!("\nResume of one volume with many binds");
    rig.let_the_daemon_unmount()?;
    let (device, point) = rig.volume()?;
    for count in [150, 600] {
        let binds: Vec<PathBuf> = (0..count).map(|number| bind_point(rig, number)).collect();
        binds.iter().chain([&point]).try_for_each(fs::create_dir_all)?;
        let table = rig.mounts.join("fstab");
        let lines =
            binds.iter().map(|it| format!("{} {} none bind\n", point.display(), it.display()));
        fs::write(
            &table,
            format!("{device} {} ext4 defaults\n{}", point.display(), lines.collect::<String>()),
        )?;
        let [plain, wall] = medians(RUNS, || {
            let plain =
                milliseconds(|| run(Command::new("mount").args(["--all", "--fstab"]).arg(&table)))?;
            let _daemon = fresh_daemon(rig)?;
            output(&mut rig.verb("drain"))?;
            let wall = milliseconds(|| output(&mut rig.verb("resume")).map(drop))?;
            binds.iter().chain([&point]).try_for_each(|it| detach(it))?;
            Ok([plain, wall])
        })?;
        println!(
            "  {count}: {wall:.0} ms, {:.2} times the {plain:.0} ms of mount --all",
            wall / plain
        );
    }
    Ok(())
}
