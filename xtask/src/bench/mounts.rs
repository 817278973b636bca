//! Mount changes in a large table.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use lab::shell::Process;
use nix::mount::umount;

use super::measure::{RUNS, cpu, medians, milliseconds, until};
use super::rig::{Rig, attach};

const CHANGES: usize = 100;
const PAUSE: Duration = Duration::from_millis(50);

/// What is mounted and unmounted, and how its changes show in `events --all --json`.
struct Churn<'a> {
    name: &'static str,
    source: &'a str,
    fstype: &'static str,
    point: &'a Path,
    event: &'static str,
}

pub fn run(rig: &Rig) -> Result<()> {
    let ((device, volume), scratch) = (rig.volume()?, rig.mounts.join("scratch"));
    let tmpfs =
        Churn { name: "a tmpfs", source: "t", fstype: "tmpfs", point: &scratch, event: "\"mount-" };
    let disk = Churn {
        name: "a volume",
        source: &device,
        fstype: "ext4",
        point: &volume,
        event: "\"volume-",
    };
    // The kernel allows a namespace 100,000.
    for size in [1_000, 10_000, 99_990] {
        rig.grow_table(size)?;
        let [read] = medians(21, || {
            Ok([milliseconds(|| Ok(fs::read("/proc/self/mountinfo").map(drop)?))?])
        })?;
        println!(
            "\n{CHANGES} changes among {size} mounts, where one read of the table takes {read:.1} ms"
        );
        let mut findmnt = Command::new("findmnt");
        let (peer, file) = rig.record(findmnt.args(["--poll", "--raw", "-o", "ACTION,TARGET"]))?;
        sleep(Duration::from_secs(1));
        let [seen, theirs] =
            medians(RUNS, || tmpfs.watch(&peer, &file, "scratch", CHANGES, PAUSE))?;
        println!("  findmnt --poll: {seen} seen, {theirs:.0} ms of CPU");
        drop(peer);

        let daemon = rig.daemon()?;
        for churn in [&tmpfs, &disk] {
            let [seen, ours] = churn.follow(rig, &daemon, CHANGES, PAUSE)?;
            println!(
                "  node-watcher, {}: {seen} seen, {ours:.0} ms of CPU, {:.3} of findmnt's",
                churn.name,
                ours / theirs
            );
        }
        drop(daemon);

        let daemon = rig.daemon_without_mount_events()?;
        // Far enough apart that each is a wake-up of its own.
        let pause = PAUSE.max(Duration::from_secs_f64(3.0 * read / 1e3));
        let changes = if pause > PAUSE { CHANGES / 5 } else { CHANGES };
        for churn in [&tmpfs, &disk] {
            let [seen, ours] = churn.follow(rig, &daemon, changes, pause)?;
            let each = ours / changes as f64;
            println!(
                "  without mount events, {}: {seen} of {changes} seen, {each:.1} ms each, {:.2} reads",
                churn.name,
                each / read
            );
        }
    }
    Ok(())
}

impl Churn<'_> {
    fn follow(
        &self,
        rig: &Rig,
        daemon: &Process,
        changes: usize,
        pause: Duration,
    ) -> Result<[f64; 2]> {
        let (_stream, file) = rig.record(&mut rig.verb("events --all --json"))?;
        until("the stream", || Ok(fs::metadata(&file)?.len() > 0))?;
        medians(RUNS, || self.watch(daemon, &file, self.event, changes, pause))
    }

    /// How many changes the watcher has printed, and its milliseconds of CPU.
    fn watch(
        &self,
        watcher: &Process,
        file: &Path,
        sign: &str,
        changes: usize,
        pause: Duration,
    ) -> Result<[f64; 2]> {
        let seen = || anyhow::Ok(fs::read_to_string(file)?.matches(sign).count() as f64);
        let before = (seen()?, cpu(watcher)?);
        for _ in 0..changes / 2 {
            attach(self.source, self.point, self.fstype)?;
            sleep(pause);
            umount(self.point)?;
            sleep(pause);
        }
        Ok([seen()? - before.0, 1e3 * (cpu(watcher)? - before.1)])
    }
}
