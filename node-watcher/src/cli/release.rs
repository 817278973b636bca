//! `release`: unmount, close the stack, prove, fence and publish.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use facts::device::BlockDevice;
use facts::process::ProcessId;
use facts::text::{Text, listed};
use facts::verdict::{Holder, Verdict};
use facts::volume::{Role, StorageKind, VolumeId, VolumeReport};
use host::disks::identity::is_present;
use host::disks::layers;
use host::signals;
use model::settings::{Mode, protects};

use super::check::PAUSE;
use super::client::{Client, ClientError};
use super::finding::Finding;
use super::output::Output;
use super::target::Target;
use crate::config::Config;
use crate::daemon::protocol::{Question, Reply};

#[derive(Args)]
pub struct ReleaseOptions {
    /// As for `check`
    #[arg(value_parser = super::target::parser())]
    pub target: Text,
    /// Do not fence the volume. It can then be mounted again, so it is not safe to detach
    #[arg(long)]
    pub no_fence: bool,
    /// Send SIGTERM, and then SIGKILL, to the processes that hold it
    #[arg(long)]
    pub kill_holders: bool,
}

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
    let release = Release::plan(client, name, &target).with_context(|| name.to_string())?;
    let mut evictor = Evictor { config, warned: Vec::new() };
    let give_up = Instant::now() + config.shutdown.leftover_grace + AFTER_KILL;
    let mut second_chances = 0..10;
    let finding = loop {
        let finding = release.attempt(!options.no_fence)?;
        let evicting = match &finding.verdict {
            Verdict::Held { holders } if options.kill_holders => evictor.evict(holders)?,
            _ => false,
        };
        let fleeting = finding.verdict.is_fleeting() && second_chances.next().is_some();
        if !(fleeting || evicting && Instant::now() < give_up) {
            break finding;
        }
        std::thread::sleep(PAUSE);
    };
    out.show(&finding, || finding.describe())?;
    Ok(finding.exit_code())
}

/// The one volume whose fact answers for the target.
fn subject(target: &Target, client: &Client) -> Result<VolumeReport> {
    match (target.covering_volumes().as_slice(), &target.storage) {
        ([volume], _) => Ok((*volume).clone()),
        ([], Some(storage)) if storage.kind == StorageKind::Raw && storage.devices.len() == 1 => {
            Ok(client.volume(Question::Adopt(Box::new(storage.clone())))?)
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

struct Release<'a> {
    client: &'a Client,
    name: &'a Text,
    point: Option<&'a Text>,
    subject: VolumeReport,
    /// The volumes that the target is or carries, the innermost mount first.
    volumes: Vec<VolumeReport>,
    /// Whether partitions or mappings lie on it.
    is_base: bool,
    /// The other volumes on its disks that have fences.
    fenced_neighbours: Vec<VolumeId>,
}

impl<'a> Release<'a> {
    fn plan(client: &'a Client, name: &'a Text, target: &'a Target) -> Result<Self> {
        let (known, subject) = (client.status()?.volumes, subject(target, client)?);
        let own: Vec<BlockDevice> =
            subject.devices.iter().filter(|it| is_present(it)).cloned().collect();
        let above = layers::upwards(&own);
        let is_part = |it: &VolumeReport| {
            target.volumes.iter().any(|part| part.id == it.id)
                || it.devices.iter().any(|on| above.contains(on))
        };
        let (mut volumes, others): (Vec<VolumeReport>, Vec<VolumeReport>) =
            known.into_iter().partition(is_part);
        if let Some(stays) =
            volumes.iter().find(|it| it.verdict == Verdict::Mounted && it.role != Role::Managed)
        {
            bail!("{stays} is {}, and so not one that the daemon manages", stays.role);
        }
        volumes.sort_by(|one, other| other.name().cmp(one.name()));
        let is_neighbour = |it: &VolumeReport| {
            it.fenced
                && it.disks.iter().any(|disk| subject.disks.iter().any(|own| own.shares_path(disk)))
        };
        let fenced_neighbours = others.into_iter().filter(is_neighbour).map(|it| it.id).collect();
        let (point, is_base) = (target.point.as_ref(), above.len() > own.len());
        Ok(Self { client, name, point, subject, volumes, is_base, fenced_neighbours })
    }

    fn attempt(&self, fence: bool) -> Result<Finding> {
        for volume in self.volumes.iter().filter(|volume| volume.verdict == Verdict::Mounted) {
            if let Some(busy) = self.unmount(volume)? {
                return Ok(busy);
            }
        }
        match fence && self.has_layers() {
            true => self.with_disks(),
            false => Ok(self.finding(self.check(&self.subject.id, fence)?)),
        }
    }

    /// Whether a fence on the subject alone would not be one on its disks.
    fn has_layers(&self) -> bool {
        let VolumeReport { devices, disks, .. } = &self.subject;
        let is_whole = |device: &BlockDevice| match is_present(device) {
            true => layers::is_plain_disk(device),
            false => disks.is_empty() || disks.iter().any(|disk| disk.paths.contains(device)),
        };
        self.is_base || !devices.iter().all(is_whole)
    }

    /// Proves the volumes, and then their disks. If those stay in use, the subject is fenced alone.
    fn with_disks(&self) -> Result<Finding> {
        let is_subject = |it: &&VolumeReport| it.id == self.subject.id;
        let upper: Vec<&VolumeReport> = self.volumes.iter().filter(|it| !is_subject(it)).collect();
        let was_mounted = upper.iter().copied().filter(|it| it.verdict == Verdict::Mounted);
        for volume in was_mounted.chain(Some(&self.subject).filter(|_| !self.is_base)) {
            let now = self.check(&volume.id, false)?;
            if !now.verdict.is_gone() {
                return Ok(self.finding(now));
            }
        }
        let (disks, in_use) = self.release_disks()?;
        // Those that had fences have lost them to make way. A daemon may have forgotten some since.
        let parts = upper.iter().filter(|it| it.fenced || in_use.is_none()).map(|it| &it.id);
        for id in parts.chain(&self.fenced_neighbours) {
            let _ = self.check(id, true);
        }
        let mut finding = self.finding(self.check(&self.subject.id, true)?);
        if let Some(disks) = disks {
            if !finding.fenced && !disks.verdict.is_gone() {
                finding.verdict = disks.verdict;
            }
            (finding.disks, finding.closed) = (disks.disks, disks.closed);
        }
        Ok(Finding { disks_in_use: in_use, ..finding })
    }

    /// The volume that stands for the disks, if it has come to a proof; and why they are not free.
    fn release_disks(&self) -> Result<(Option<VolumeReport>, Option<String>)> {
        let mut second_chances = 0..10;
        loop {
            let (disks, error) =
                match self.client.ask(Question::ReleaseDisks(self.subject.id.clone())) {
                    Ok(Reply::Disks(disks, error)) => (*disks, error),
                    Err(ClientError::Refused(reason)) => return Ok((None, Some(reason))),
                    other => return other.and(Err(ClientError::Garbled)).map_err(Into::into),
                };
            if !disks.verdict.is_fleeting() || second_chances.next().is_none() {
                let error = error.map(|it| format!("{it}; ")).unwrap_or_default();
                let in_use =
                    (!disks.verdict.is_gone()).then(|| format!("{error}it is {}", disks.verdict));
                return Ok((Some(disks), in_use));
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// Returns a finding if the volume is busy.
    fn unmount(&self, volume: &VolumeReport) -> Result<Option<Finding>> {
        // Other mounts of a network filesystem may be other people's volumes.
        let point = self.point.cloned().filter(|_| volume.kind == StorageKind::Network);
        match self.client.ask(Question::Unmount { volume: volume.id.clone(), point: point.clone() })
        {
            Err(ClientError::Refused(error)) if !error.contains("resource busy") => {
                let lost = volume.path_lost.as_ref().map(|it| format!("; storage path lost: {it}"));
                bail!("cannot unmount {}: {error}{}", volume.name(), lost.unwrap_or_default());
            }
            Err(ClientError::Refused(_)) => {
                let Reply::Holders(mut holders) =
                    self.client.ask(Question::Holders(volume.id.clone()))?
                else {
                    bail!(ClientError::Garbled);
                };
                holders.retain(|it| {
                    point.as_ref().is_none_or(|at| it.what.as_path().starts_with(at.as_path()))
                });
                let verdict = Verdict::Held { holders };
                Ok(Some(Finding { verdict, ..Finding::of_volume(self.name, volume.clone(), None) }))
            }
            result => Ok(result.map(|_| None)?),
        }
    }

    fn check(&self, volume: &VolumeId, fence: bool) -> Result<VolumeReport> {
        Ok(self.client.volume(Question::Check { volume: volume.clone(), fence })?)
    }

    fn finding(&self, volume: VolumeReport) -> Finding {
        Finding::of_volume(self.name, volume, self.point)
    }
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
            let protected: Vec<Text> = self.config.shutdown.protect.iter().map(Text::new).collect();
            if protects(&protected, process.pid, name, holder.workload.as_ref()) {
                continue;
            }
            any = true;
            match self.warned.iter().find(|(warned, _)| *warned == process) {
                None => {
                    eprintln!("Sending SIGTERM to {holder}");
                    signals::send(process, false)?;
                    self.warned.push((process, Instant::now()));
                }
                Some((_, since)) if since.elapsed() >= self.config.shutdown.leftover_grace => {
                    eprintln!("Sending SIGKILL to {holder}");
                    signals::send(process, true)?;
                }
                Some(_) => {}
            }
        }
        Ok(any)
    }
}
