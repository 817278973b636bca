//! `resume`

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use facts::volume::VolumeReport;
use model::Command;
use model::drain::Phase;

use super::client::Client;
use super::output::Output;

/// systemd waits for ever on a unit without a start timeout.
const TIMEOUT: Duration = Duration::from_secs(600);

pub fn run(client: &Client, out: Output) -> Result<()> {
    let before = client.status()?;
    let message = client.command(Command::Resume)?;
    // A drain opens what it has closed itself, and its phase tells how that has gone.
    let is_awaited =
        |it: &VolumeReport| it.fenced || before.drain.is_none() && !it.closed.is_empty();
    for volume in before.volumes.iter().filter(|it| is_awaited(it)) {
        super::unfence::put_back(client, volume.id.clone())?;
    }
    if before.drain.is_none() {
        return out.done(&message);
    }
    let give_up = Instant::now() + TIMEOUT;
    while Instant::now() < give_up {
        match client.status_across_restarts()?.drain.map(|drain| drain.phase) {
            None => return out.done("This node is back in service"),
            Some(Phase::Resuming) => std::thread::sleep(Duration::from_millis(100)),
            Some(Phase::ResumeFailed { reason }) => bail!("{reason}. Mend that, and resume again"),
            Some(_) => bail!("a new drain has begun"),
        }
    }
    bail!("the daemon is still resuming; see `node-watcher status` and `systemctl list-jobs`")
}
