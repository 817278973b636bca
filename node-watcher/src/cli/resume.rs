//! `resume`

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::client::Client;
use super::output::Output;
use crate::daemon::protocol::Question;
use crate::model::Command;
use crate::model::drain::Phase;

/// systemd waits for ever on a unit without a start timeout.
const PATIENCE: Duration = Duration::from_secs(600);

pub fn run(client: &Client, out: Output) -> Result<()> {
    let before = client.status()?;
    let message = client.command(Command::Resume)?;
    for volume in before.volumes.into_iter().filter(|volume| volume.fenced) {
        client.volume(Question::Unfence(volume.id))?;
    }
    if before.drain.is_none() {
        return out.done(&message);
    }
    let give_up = Instant::now() + PATIENCE;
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
