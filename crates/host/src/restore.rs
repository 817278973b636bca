//! Puts back what a drain has taken away: mounts, with what serves them, and then the workloads.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use facts::text::{Text, listed, one_line};
use facts::volume::StorageKind;
use futures_util::future::join_all;
use model::provider::{Provider, ProviderKind};
use model::storage::unmount_order::UnmountStep;
use model::undo::Undo;
use model::unit::{Owner, Unit};
use tokio::time::Instant;

use crate::standalone::Standalone;
use crate::systemd::mount_unit;
use crate::units::manager::UserManager;
use crate::worker::Job;
use crate::{agent_hold, containers, tool};

/// How long a provider that has been started gets to mount its volume, or to connect its device.
const PROVIDER_TIMEOUT: Duration = Duration::from_secs(30);

impl Standalone {
    pub async fn restore(&self, undo: &Undo) -> Result<()> {
        // Every mount first: a workload started without its volume would write to the bare
        // directory underneath.
        let mut waiting: Vec<&UnmountStep> = undo.mounts.iter().rev().collect();
        while !waiting.is_empty() {
            waiting = self.remount_round(&waiting, undo).await?;
        }
        let mut errors: Vec<String> = Vec::new();
        for copy in undo.copies.iter().rev() {
            let restored = self.workers.run::<()>(Job::RestoreCopy(Box::new(copy.clone()))).await;
            let place = || format!("mounting {} in {}", copy.mount.point, copy.file);
            errors.extend(restored.with_context(place).err().map(one_line));
        }
        undo.agent.iter().try_for_each(agent_hold::allow)?;
        for wave in start_order(undo) {
            let starts: Vec<_> = wave.into_iter().map(|name| self.start(name, undo)).collect();
            errors.extend(join_all(starts).await.into_iter().filter_map(Result::err).map(one_line));
        }
        if !errors.is_empty() {
            bail!("{}", listed(errors));
        }
        Ok(())
    }

    /// Starts a unit as it was before the drain.
    async fn start(&self, name: &Text, undo: &Undo) -> Result<()> {
        let Some(unit) = undo.units.get(name) else { return self.start_if_defined(name).await };
        // systemd refuses a socket whose service is running.
        for socket in &unit.sockets {
            self.start_if_defined(socket).await?;
        }
        match &unit.owner {
            _ if !unit.active || !unit.restartable => Ok(()),
            Owner::Systemd => self.managers()?.start(name).await,
            Owner::Runtime(container) => containers::start(container)
                .await
                .with_context(|| format!("starting the {container}")),
            Owner::Swap(_) if self.managers()?.is_active(name).await? => Ok(()),
            Owner::Swap(file) => {
                tool::output(tool::outside_our_unit(0).arg("swapon").arg(file.as_path()))
                    .await
                    .map(drop)
            }
            Owner::NfsServer(exports) => {
                self.managers()?.start(name).await?;
                self.workers.run(Job::RestoreExports(exports.clone())).await
            }
            Owner::NfsExports(exports) => {
                self.workers.run(Job::RestoreExports(exports.clone())).await
            }
        }
    }

    /// A transient unit has ceased to exist.
    async fn start_if_defined(&self, name: &Text) -> Result<()> {
        let managers = self.managers()?;
        let is_defined = match UserManager::of(name) {
            Some(_) => {
                managers.describe(std::slice::from_ref(name)).await?.iter().any(|it| it.is_defined)
            }
            None => managers.0.is_defined(name).await?,
        };
        if is_defined { managers.start(name).await } else { Ok(()) }
    }

    /// A bind needs its origin, which may come later in the list. Returns what is left to do,
    /// or an error if a whole round has got nowhere.
    async fn remount_round<'a>(
        &self,
        steps: &[&'a UnmountStep],
        undo: &Undo,
    ) -> Result<Vec<&'a UnmountStep>> {
        let (mut left, mut failure): (Vec<&UnmountStep>, Result<()>) = (Vec::new(), Ok(()));
        let volume = |it: &UnmountStep| it.storage.as_ref().map(|storage| storage.id.clone());
        let mut rest = steps;
        while let Some((step, after)) = rest.split_first() {
            let point = &step.mount.point;
            let own = volume(step);
            let providers: Vec<&Provider> =
                undo.providers.iter().filter(|it| Some(&it.serves) == own.as_ref()).collect();
            // A provider may need any volume that was unmounted after its own.
            let comes_first = |other: &&UnmountStep| {
                point.as_path().starts_with(other.mount.point.as_path())
                    || !providers.is_empty() && other.storage.is_some() && volume(other) != own
            };
            let is_plain = |it: &&&UnmountStep| {
                volume(it) == own
                    && it.storage.as_ref().is_some_and(|it| it.kind == StorageKind::Block)
                    && it.mount.fstype.as_str() != "fuseblk"
            };
            let needs_no_start =
                |it: &&Provider| matches!(it.kind, ProviderKind::Image { .. }) && it.unit.is_none();
            let kinds: Vec<ProviderKind> = providers.iter().map(|it| it.kind.clone()).collect();
            // One worker does a volume's binds together. Whichever fails is tried again alone.
            let run: Vec<UnmountStep> =
                match left.is_empty() && providers.iter().all(needs_no_start) {
                    true => rest.iter().take_while(is_plain).map(|it| (*it).clone()).collect(),
                    false => Vec::new(),
                };
            if run.len() > 1
                && let Ok(done @ 1..) = self.workers.run::<usize>(Job::RemountRun(run, kinds)).await
            {
                rest = &rest[done..];
                continue;
            }
            rest = after;
            if left.iter().any(comes_first) {
                left.push(step);
            } else if let Err(error) = self.remount(step, &providers, undo).await {
                failure = failure.and(Err(error.context(format!("mounting {point}"))));
                left.push(step);
            }
        }
        if left.len() == steps.len() { failure.map(|()| left) } else { Ok(left) }
    }

    async fn remount(
        &self,
        step: &UnmountStep,
        providers: &[&Provider],
        undo: &Undo,
    ) -> Result<()> {
        let was_running =
            |name: &&Text| undo.units.get(name).is_some_and(|it| it.active && it.restartable);
        let stopped: BTreeSet<&Text> =
            providers.iter().filter_map(|it| it.unit.as_ref()).filter(was_running).collect();
        // A client connects as it starts, so its server comes first.
        for unit in stopped
            .iter()
            .filter(|it| {
                providers
                    .iter()
                    .any(|own| own.unit.as_ref() == Some(it) && own.kind == ProviderKind::Server)
            })
            .chain(&stopped)
            .copied()
            .collect::<Vec<&Text>>()
        {
            self.start(unit, undo).await?;
        }
        // The mount table shows neither a network mount's credentials nor a FUSE server's command.
        let needs_unit = step.storage.as_ref().is_some_and(|it| it.kind != StorageKind::Block)
            || step.mount.fstype.as_str() == "fuseblk";
        let unit = mount_unit(&step.mount.point);
        if let Some(systemd) = self.systemd.as_ref().filter(|_| needs_unit)
            && systemd.is_defined(&unit).await?
        {
            return systemd.start(&unit).await;
        }
        let kinds: Vec<ProviderKind> = providers.iter().map(|it| it.kind.clone()).collect();
        let give_up =
            Instant::now() + if stopped.is_empty() { Duration::ZERO } else { PROVIDER_TIMEOUT };
        loop {
            match self.workers.run(Job::Remount(Box::new(step.clone()), kinds.clone())).await {
                Err(_) if Instant::now() < give_up => {
                    tokio::time::sleep(Duration::from_millis(500)).await
                }
                result => return result,
            }
        }
    }
}

/// Waves of units that can start together: each after those that it stopped before. systemd
/// would order only jobs that are queued at the same moment.
fn start_order(undo: &Undo) -> Vec<Vec<&Text>> {
    let dependents = undo.units.values().flat_map(|it| &it.dependents);
    let mut left: BTreeSet<&Text> =
        undo.units.keys().chain(dependents).chain(&undo.agent).collect();
    let has_runner = |it: &Unit| it.container().is_some_and(|it| it.run_by.is_some());
    let precedes = |unit: &Unit, other: &Text| {
        // Nothing says which services need a container, so containers come first.
        let is_container = |it: &Unit| it.container().is_some();
        if has_runner(unit) {
            return false;
        }
        unit.before.contains(other)
            || unit.triggers.contains(other)
            || unit.dependents.contains(other) && !undo.units.contains_key(other)
            || is_container(unit) && !undo.units.get(other).is_some_and(is_container)
    };
    let mut waves = Vec::new();
    while !left.is_empty() {
        let waits = |name: &&Text| {
            // The service that stops a container may yet start it, too.
            let container = undo.units.get(name).and_then(Unit::container);
            container.and_then(|it| it.run_by.as_ref()).is_some_and(|it| left.contains(it))
                || left
                    .iter()
                    .filter(|it| *it != name)
                    .filter_map(|it| undo.units.get(it))
                    .any(|it| precedes(it, name))
        };
        let mut wave: Vec<&Text> = left.iter().copied().filter(|it| !waits(it)).collect();
        if wave.is_empty() {
            wave = left.iter().copied().collect();
        }
        left.retain(|it| !wave.contains(it));
        waves.push(wave);
    }
    waves
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_starts_before_its_client_and_a_timer_after_its_service() {
        let unit = |before: &[&str], triggers: &[&str]| Unit {
            before: before.iter().copied().map(Text::from).collect(),
            triggers: triggers.iter().copied().map(Text::from).collect(),
            ..Unit::default()
        };
        let units = [
            ("a.timer", unit(&[], &[])),
            ("client.service", unit(&[], &["a.timer"])),
            ("db.service", unit(&["client.service"], &[])),
        ];
        let undo =
            Undo { units: units.map(|(name, it)| (name.into(), it)).into(), ..Undo::default() };
        let waves: Vec<String> = start_order(&undo).iter().map(listed).collect();
        assert_eq!(waves, ["db.service", "client.service", "a.timer"]);
    }
}
