//! Plain systemd: the daemon stops units and unmounts volumes itself, and puts both back.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use facts::text::{Text, listed, one_line};
use facts::volume::StorageKind;
use futures_util::future::join_all;
use model::storage::inspection::Subject;
use model::storage::unmount_order::UnmountStep;
use model::survey::{Survey, Unit};
use model::system_units::is_essential;
use model::undo::Undo;
use nix::sys::signal::Signal;

use crate::systemd::{Systemd, mount_unit};
use crate::worker::{Job, Workers};

pub struct Standalone {
    pub systemd: Option<Systemd>,
    pub workers: Workers,
    /// systemd is taking the machine down, so none of its jobs may be waited for.
    pub stop_phase: bool,
}

impl Standalone {
    pub async fn survey(&self, subjects: Vec<Subject>) -> Result<Survey> {
        let mut survey: Survey = self.workers.run(Job::Survey(subjects.clone())).await?;
        let Some(systemd) = &self.systemd else { return Ok(survey) };
        // A service that opens its files only now and then is invisible to a scan.
        for subject in subjects.iter().filter(|subject| subject.managed) {
            let dependents = survey.dependents.entry(subject.storage.id.clone()).or_default();
            // systemd has no unit for a path whose name would be longer than this.
            for unit in subject.points.iter().map(mount_unit).filter(|it| it.as_bytes().len() < 256)
            {
                let units = systemd.dependents(&unit).await?.into_iter();
                dependents.extend(units.filter(|unit| unit.as_str().ends_with(".service")));
            }
        }
        Ok(survey)
    }

    pub async fn inspect(&self, unit: &Text) -> Result<Unit> {
        if self.stop_phase && self.systemd.is_none() {
            return Ok(Unit::default());
        }
        self.systemd()?.inspect(unit).await
    }

    pub async fn stop(&self, unit: &Text, triggers: &[Text]) -> Result<()> {
        if self.stop_phase {
            // Without D-Bus, its processes are signalled as leftovers.
            let Some(systemd) = &self.systemd else { return Ok(()) };
            let dependents = systemd.inspect(unit).await?.dependents;
            let dependents = dependents
                .iter()
                .rev()
                .filter(|it| it.as_str().ends_with(".service") && !is_essential(it));
            for unit in triggers.iter().chain(dependents).chain([unit]) {
                systemd.stop_out_of_turn(unit).await?;
            }
            return Ok(());
        }
        for unit in triggers.iter().chain([unit]) {
            self.systemd()?.stop(unit).await?;
        }
        Ok(())
    }

    pub async fn kill(&self, unit: &Text) -> Result<()> {
        self.systemd()?.signal(unit, "all", Signal::SIGKILL).await
    }

    /// An agent may try to drain as it stops, or wait for servers that are gone.
    pub async fn stop_agent(&self, unit: &Text, timeout: Duration) -> Result<()> {
        let systemd = self.systemd()?;
        let mut stopped = std::pin::pin!(async {
            if self.stop_phase {
                systemd.stop_out_of_turn(unit).await
            } else {
                systemd.stop(unit).await
            }
        });
        if let Ok(result) = tokio::time::timeout(timeout, &mut stopped).await {
            return result;
        }
        // It may have just gone.
        let (result, _) = tokio::join!(stopped, systemd.signal(unit, "main", Signal::SIGKILL));
        result
    }

    pub async fn restore(&self, undo: &Undo) -> Result<()> {
        // Every mount first: a workload started without its volume would write to the bare
        // directory underneath.
        let mut waiting: Vec<&UnmountStep> = undo.mounts.iter().rev().collect();
        while !waiting.is_empty() {
            waiting = self.remount_round(&waiting).await?;
        }
        let mut starts: Vec<&Text> = undo.agent.iter().collect();
        for (name, unit) in &undo.units {
            starts.extend(&unit.triggers);
            for dependent in &unit.dependents {
                // A transient one has ceased to exist.
                if self.systemd()?.is_defined(dependent).await? {
                    starts.push(dependent);
                }
            }
            if unit.active && unit.restartable {
                starts.push(name);
            } else if unit.active {
                tracing::warn!("{name} was transient, so only its owner can start it again");
            }
        }
        // All at once, so that systemd orders them.
        let results =
            join_all(starts.iter().map(|unit| async { self.systemd()?.start(unit).await }));
        let errors: Vec<String> =
            results.await.into_iter().filter_map(Result::err).map(one_line).collect();
        if !errors.is_empty() {
            bail!("{}", listed(errors));
        }
        Ok(())
    }

    /// A bind needs its origin, which may come later in the list. Returns what is left to do,
    /// or an error if a whole round has got nowhere.
    async fn remount_round<'a>(&self, steps: &[&'a UnmountStep]) -> Result<Vec<&'a UnmountStep>> {
        let (mut left, mut failure): (Vec<&UnmountStep>, Result<()>) = (Vec::new(), Ok(()));
        for step in steps {
            let point = &step.mount.point;
            if left.iter().any(|outer| point.as_path().starts_with(outer.mount.point.as_path())) {
                left.push(step);
            } else if let Err(error) = self.remount(step).await {
                failure = failure.and(Err(error.context(format!("mounting {point}"))));
                left.push(step);
            }
        }
        if left.len() == steps.len() { failure.map(|()| left) } else { Ok(left) }
    }

    async fn remount(&self, step: &UnmountStep) -> Result<()> {
        // The mount table shows neither a network mount's credentials nor a FUSE server's command.
        let remote = step.storage.as_ref().is_some_and(|it| it.kind != StorageKind::Block);
        let unit = mount_unit(&step.mount.point);
        match &self.systemd {
            Some(systemd) if remote && systemd.is_defined(&unit).await? => {
                systemd.start(&unit).await
            }
            _ => self.workers.run(Job::Remount(Box::new(step.clone()))).await,
        }
    }

    fn systemd(&self) -> Result<&Systemd> {
        self.systemd.as_ref().context("systemd cannot be reached over D-Bus")
    }
}
