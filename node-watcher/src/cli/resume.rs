//! `resume`

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use facts::text::{Text, listed};
use facts::volume::VolumeReport;
use model::Command;
use model::drain::Phase;

use super::client::{Client, ClientError, pause};
use super::output::Output;
use crate::daemon::protocol::{Question, Reply};
use crate::report::status::{DrainStatus, Status};

/// systemd waits for ever on a unit without a start timeout.
const TIMEOUT: Duration = Duration::from_secs(600);

pub fn run(client: &Client, out: Output) -> Result<()> {
    let before = client.status()?;
    let message = client.command(Command::Resume)?;
    // A drain opens what it has closed itself, and its phase tells how that has gone.
    let is_awaited = |it: &VolumeReport| {
        !before.volume_drains.iter().any(|drain| drain.volumes.contains(&it.id))
            && (it.fenced || before.drain.is_none() && !it.closed.is_empty())
    };
    for volume in before.volumes.iter().filter(|it| is_awaited(it)) {
        super::unfence::put_back(client, volume.id.clone())?;
    }
    if before.drain.is_none() && before.volume_drains.is_empty() {
        return out.done(&message);
    }
    let is_undone =
        |it: &DrainStatus| matches!(it.phase, Phase::Resuming | Phase::ResumeFailed { .. });
    // Volumes are put back after the node, the last one first.
    await_undone(client, |status| {
        status.drain.or(status.volume_drains.into_iter().rfind(is_undone))
    })?;
    let out_for_good: Vec<Text> =
        client.status()?.volume_drains.into_iter().filter_map(|it| it.target).collect();
    let undone = before
        .drain
        .iter()
        .chain(&before.volume_drains)
        .filter(|it| it.target.as_ref().is_none_or(|name| !out_for_good.contains(name)));
    let lost: Vec<Text> = undone.flat_map(|it| it.not_restartable.clone()).collect();
    let mut message = model::drain::undone("This node", &lost);
    if !out_for_good.is_empty() {
        message +=
            &format!(", but {} stays out, since its disk has been detached", listed(out_for_good));
    }
    out.done(&message)
}

/// `target` is that of a drain of single volumes.
pub fn dry_run(client: &Client, target: Option<Text>, strict: bool, out: Output) -> Result<()> {
    let Reply::Restoration(plan) = client.ask(Question::Restoration(target))? else {
        bail!(ClientError::Garbled)
    };
    let mut shown = serde_json::to_value(&plan)?;
    shown["would_finish"] = plan.not_restartable.is_empty().into();
    out.show(&shown, || {
        let parts = [
            ("open", &plan.open),
            ("mount", &plan.mount),
            ("start", &plan.start),
            ("not be able to start", &plan.not_restartable),
        ];
        let lines: Vec<String> = parts
            .iter()
            .flat_map(|(verb, names)| names.iter().map(move |it| format!("Would {verb} {it}")))
            .collect();
        if lines.is_empty() {
            "Would have nothing to mount or start".to_owned()
        } else {
            lines.join("\n")
        }
    })?;
    ensure!(!strict || plan.not_restartable.is_empty(), "not everything would be put back");
    Ok(())
}

/// Returns once `pick` finds no drain any more.
pub fn await_undone(client: &Client, pick: impl Fn(Status) -> Option<DrainStatus>) -> Result<()> {
    let began = Instant::now();
    while began.elapsed() < TIMEOUT {
        match pick(client.status_across_restarts()?).map(|drain| drain.phase) {
            None => return Ok(()),
            Some(Phase::Resuming) => pause(began),
            Some(Phase::ResumeFailed { reason }) => bail!("{reason}. Mend that, and resume again"),
            Some(_) => bail!("a new drain has begun"),
        }
    }
    bail!("the daemon is still resuming; see `node-watcher status` and `systemctl list-jobs`")
}
