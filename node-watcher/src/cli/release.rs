//! `release`: unmount, prove, fence and publish.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::ReleaseOptions;
use super::check::PAUSE;
use super::client::{Client, ClientError};
use super::finding::Finding;
use super::output::Output;
use super::target::Target;
use crate::config::Config;
use crate::daemon::protocol::{Question, Reply};
use crate::host::signals;
use crate::model::process::ProcessId;
use crate::model::settings::{Mode, protects};
use crate::model::storage::{StorageKind, VolumeId};
use crate::model::verdict::{Holder, Verdict};
use crate::text::{Text, listed};

/// How long after SIGKILL the holders get to disappear.
const AFTER_KILL: Duration = Duration::from_secs(10);

pub fn run(
    client: &Client,
    config: &Config,
    options: &ReleaseOptions,
    out: Output,
) -> Result<ExitCode> {
    // Only the daemon can record the fact.
    ensure!(
        client.status()?.mode == Mode::Enforce,
        "the daemon only observes, so it changes nothing"
    );
    let name = &options.target;
    let target = Target::resolve(name, client, None).with_context(|| name.to_string())?;
    let subject = subject(&target, client).with_context(|| name.to_string())?;
    let mut evictor = Evictor { config, warned: Vec::new() };
    let give_up = Instant::now() + config.leftover_grace + AFTER_KILL;
    let mut second_chances = 0..10;
    let finding = loop {
        let finding = attempt(client, name, &target, &subject, !options.no_fence)?;
        let evicting = match &finding.verdict {
            Verdict::Held { holders } if options.kill_holders => evictor.evict(holders)?,
            _ => false,
        };
        let fleeting = finding.is_fleeting() && second_chances.next().is_some();
        if !(fleeting || evicting && Instant::now() < give_up) {
            break finding;
        }
        std::thread::sleep(PAUSE);
    };
    out.show(&finding, || finding.describe())?;
    Ok(finding.exit_code())
}

/// The one volume whose fact answers for the target.
fn subject(target: &Target, client: &Client) -> Result<VolumeId> {
    match (target.covering_volumes().as_slice(), &target.storage) {
        ([volume], _) => Ok(volume.id.clone()),
        ([], Some(storage)) if storage.kind == StorageKind::Raw && storage.devices.len() == 1 => {
            Ok(client.volume(Question::Adopt(Box::new(storage.clone())))?.id)
        }
        ([], Some(storage)) if storage.devices.len() > 1 => {
            bail!(
                "it could mean any of {}; name one",
                listed(storage.devices.iter().map(|it| &it.path))
            )
        }
        ([], _) => bail!("it is no volume in the daemon's mount table"),
        (several, _) => {
            bail!("it could mean any of {}; name one", listed(several.iter().map(|it| &it.id)))
        }
    }
}

fn attempt(
    client: &Client,
    name: &Text,
    target: &Target,
    subject: &VolumeId,
    fence: bool,
) -> Result<Finding> {
    for volume in target.volumes.iter().filter(|volume| volume.verdict == Verdict::Mounted) {
        // Other mounts of a network filesystem may be other people's volumes.
        let point = target.point.clone().filter(|_| volume.kind == StorageKind::Network);
        match client.ask(Question::Unmount { volume: volume.id.clone(), point: point.clone() }) {
            Err(ClientError::Refused(error)) if !error.contains("resource busy") => {
                let lost = volume.path_lost.as_ref().map(|it| format!("; storage path lost: {it}"));
                bail!("cannot unmount {}: {error}{}", volume.name(), lost.unwrap_or_default());
            }
            Err(ClientError::Refused(_)) => {
                let Reply::Holders(mut holders) =
                    client.ask(Question::Holders(volume.id.clone()))?
                else {
                    bail!(ClientError::Garbled);
                };
                holders.retain(|it| {
                    point.as_ref().is_none_or(|at| it.what.as_path().starts_with(at.as_path()))
                });
                let verdict = Verdict::Held { holders };
                return Ok(Finding { verdict, ..Finding::of_volume(name, volume.clone(), None) });
            }
            result => drop(result?),
        }
    }
    let now = client.volume(Question::Check { volume: subject.clone(), fence })?;
    Ok(Finding::of_volume(name, now, target.point.as_ref()))
}

struct Evictor<'a> {
    config: &'a Config,
    warned: Vec<(ProcessId, Instant)>,
}

impl Evictor<'_> {
    /// Returns whether there is anything to wait for.
    fn evict(&mut self, holders: &[Holder]) -> Result<bool> {
        let mut any = holders.is_empty();
        for holder in holders {
            let (Some(process), Some(name)) = (holder.evictable(), &holder.name) else { continue };
            if protects(&self.config.protect, process.pid, name, holder.workload.as_ref()) {
                continue;
            }
            any = true;
            match self.warned.iter().find(|(warned, _)| *warned == process) {
                None => {
                    eprintln!("Sending SIGTERM to {holder}");
                    signals::send(process, false)?;
                    self.warned.push((process, Instant::now()));
                }
                Some((_, since)) if since.elapsed() >= self.config.leftover_grace => {
                    eprintln!("Sending SIGKILL to {holder}");
                    signals::send(process, true)?;
                }
                Some(_) => {}
            }
        }
        Ok(any)
    }
}
