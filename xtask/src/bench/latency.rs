//! From the exit of a volume's last holder in a drain, to its fact on disk.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use lab::shell::{Process, output};

use super::measure::{milliseconds, percentile, until};
use super::rig::{Rig, attach, detach, sleeper};

const ROUNDS: u64 = 200;

pub fn run(rig: &Rig) -> Result<()> {
    let (device, point) = rig.volume()?;
    let _daemon = rig.daemon()?;
    let mut follower = Process(rig.verb("facts --follow").stdout(Stdio::piped()).spawn()?);
    let mut facts = BufReader::new(follower.0.stdout.take().context("no pipe")?).lines();
    let mut log = File::create(rig.home.path().join("sync"))?;
    for size in [1_000, 10_000] {
        rig.grow_table(size)?;
        let (mut waits, mut syncs) = (Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            attach(&device, &point, "ext4")?;
            let holder = sleeper(&point)?;
            output(&mut rig.verb("drain --detach"))?;
            detach(&point)?;
            output(&mut rig.verb("confirm"))?;
            until(
                "the holder's name",
                || Ok(output(&mut rig.verb("status"))?.contains("held by")),
            )?;
            // So that the exit meets the daemon's own retries at any phase.
            std::thread::sleep(Duration::from_millis(round * 37 % 200));
            // The kernel takes the filesystem down in that exit, which is counted too.
            waits.push(milliseconds(|| {
                drop(holder);
                facts
                    .by_ref()
                    .map_while(Result::ok)
                    .find(|it| it.contains("is gone"))
                    .map(drop)
                    .context("no fact")
            })?);
            output(&mut rig.verb("resume"))?;
            syncs.push(milliseconds(|| {
                Ok(log.write_all(&[0; 800]).and_then(|()| log.sync_data())?)
            })?);
        }
        println!(
            "\nFrom the last holder's SIGKILL to the fact, {ROUNDS} times among {size} mounts"
        );
        for rank in [50, 99] {
            let [wait, sync] = [&waits, &syncs].map(|it| percentile(it.clone(), rank));
            println!("  p{rank}: {wait:.1} ms; one sync takes {sync:.1} ms");
        }
    }
    Ok(())
}
