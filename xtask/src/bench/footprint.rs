//! What the daemon costs while nothing happens.

use std::time::Duration;

use anyhow::Result;

use super::measure::{
    RUNS, anonymous_megabytes, cpu, medians, of_bpf, resident_megabytes, wakeups,
};
use super::rig::{Crowd, Rig, attach, detach};

const IDLE: Duration = Duration::from_secs(30);

pub fn memory(rig: &Rig) -> Result<()> {
    println!("\nResident memory");
    let (device, point) = rig.volume()?;
    let mut crowd = Crowd::default();
    // Many kernels allow only 32,768 pids.
    for (mounts, processes) in [(0, 0), (10_000, 10_000), (99_990, 20_000)] {
        rig.grow_table(mounts)?;
        rig.grow_crowd(&mut crowd, processes, 3)?;
        let [resident, anonymous, maps] = medians(RUNS, || {
            let daemon = rig.daemon()?;
            // So that the code of its everyday work is resident.
            attach(&device, &point, "ext4")?;
            rig.ask("status")?;
            detach(&point)?;
            rig.ask(&format!("check {device}"))?;
            let maps = of_bpf(&daemon, "map_id:", "memlock:")? / 1e6;
            Ok([resident_megabytes(&daemon)?, anonymous_megabytes(&daemon)?, maps])
        })?;
        println!(
            "  {mounts} mounts and {processes} processes: {resident:.1} MB, {anonymous:.1} of them anonymous; {maps:.1} MB of maps"
        );
    }
    Ok(())
}

pub fn idle(rig: &Rig) -> Result<()> {
    let (daemon, (device, point)) = (rig.daemon()?, rig.volume()?);
    attach(&device, &point, "ext4")?;
    rig.ask("status")?;
    detach(&point)?;
    rig.ask(&format!("check {device}"))?;
    // Its attempts to reach D-Bus take this long to slow down to one in ten seconds.
    std::thread::sleep(Duration::from_secs(16));
    let before = (wakeups(&daemon)?, cpu(&daemon)?);
    std::thread::sleep(IDLE);
    let (woken, used) = (wakeups(&daemon)? - before.0, 1e3 * (cpu(&daemon)? - before.1));
    println!(
        "\nIdle for {} s, with no D-Bus: {woken} wake-ups, {used:.1} ms of CPU, {:.1} MB resident",
        IDLE.as_secs(),
        resident_megabytes(&daemon)?
    );
    Ok(())
}
