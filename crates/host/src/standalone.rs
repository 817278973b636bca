//! The daemon stops workloads itself, each through its owner.

use std::time::Duration;

use anyhow::{Context, Result};
use facts::text::Text;
use model::system_units::is_essential;
use model::task::Done;
use model::unit::{Owner, Unit};
use nix::sys::signal::Signal;

use crate::ebpf::KernelReader;
use crate::systemd::Systemd;
use crate::units::graph::Graph;
use crate::units::manager::Managers;
use crate::worker::{Job, Workers};
use crate::{containers, signals};

pub struct Standalone {
    pub systemd: Option<Systemd>,
    pub workers: Workers,
    pub reader: Option<KernelReader>,
    /// systemd is taking the machine down, so none of its jobs may be waited for.
    pub stop_phase: bool,
    /// Those of `standalone.units`.
    pub configured: Vec<Text>,
}

impl Standalone {
    /// Of one that a survey has found, only whether it runs is read again.
    pub async fn inspect(&self, name: &Text, known: Option<Unit>) -> Result<Unit> {
        match known {
            Some(unit @ Unit { owner: Owner::Runtime(_) | Owner::NfsExports(_), .. }) => Ok(unit),
            _ if self.stop_phase && self.systemd.is_none() => Ok(known.unwrap_or_default()),
            Some(unit) if unit.active => {
                Ok(Unit { active: self.managers()?.is_active(name).await?, ..unit })
            }
            known => {
                let owner = known.map(|it| it.owner).unwrap_or_default();
                Ok(Unit { owner, ..Graph::new(self.managers()?).unit(name).await? })
            }
        }
    }

    pub async fn stop(&self, name: &Text, owner: &Owner, sockets: &[Text]) -> Result<Done> {
        let was_killed = match owner {
            Owner::Runtime(container) => containers::stop(container).await?,
            Owner::NfsExports(exports) => {
                self.workers.run(Job::WithdrawExports(exports.clone())).await.map(|()| false)?
            }
            // Without D-Bus, its processes are signalled as leftovers.
            _ if self.stop_phase && self.systemd.is_none() => false,
            Owner::Systemd | Owner::Swap(_) | Owner::NfsServer(_) => {
                self.stop_unit(name, sockets).await?
            }
        };
        Ok(if was_killed { Done::Killed } else { Done::Finished })
    }

    /// Returns whether systemd has killed it.
    async fn stop_unit(&self, name: &Text, sockets: &[Text]) -> Result<bool> {
        let managers = self.managers()?;
        let is_running_service =
            name.as_str().ends_with(".service") && managers.is_active(name).await?;
        let mut dependents = Vec::new();
        if self.stop_phase {
            dependents = Graph::new(managers).dependents(name).await?;
            dependents.retain(|it| it.as_str().ends_with(".service") && !is_essential(it));
        }
        for unit in sockets.iter().chain(dependents.iter().rev()).chain([name]) {
            managers.stop(unit, self.stop_phase).await?;
        }
        Ok(is_running_service && managers.service(name).await.is_ok_and(|it| it.has_timed_out))
    }

    pub async fn kill(&self, name: &Text, owner: &Owner) -> Result<()> {
        match owner {
            // The kernel ends the others along with their init.
            Owner::Runtime(container) => Ok(signals::send(container.init, true)?),
            _ => self.managers()?.kill(name).await,
        }
    }

    /// An agent may try to drain as it stops, or wait for servers that are gone.
    pub async fn keep_agent_stopped(&self, unit: &Text) -> Result<()> {
        crate::agent_hold::keep_stopped(self.systemd()?, unit).await
    }

    pub async fn stop_agent(&self, unit: &Text, timeout: Duration) -> Result<Done> {
        let systemd = self.systemd()?;
        let mut stopped = std::pin::pin!(async {
            if self.stop_phase {
                systemd.stop_out_of_turn(unit).await
            } else {
                systemd.stop(unit).await
            }
        });
        if let Ok(result) = tokio::time::timeout(timeout, &mut stopped).await {
            return result.map(|()| Done::Finished);
        }
        // It may have just gone.
        let (result, _) = tokio::join!(stopped, systemd.signal(unit, "main", Signal::SIGKILL));
        result.map(|()| Done::Killed)
    }

    pub(crate) fn managers(&self) -> Result<Managers<'_>> {
        self.systemd().map(Managers)
    }

    pub(crate) fn systemd(&self) -> Result<&Systemd> {
        self.systemd.as_ref().context("systemd cannot be reached over D-Bus")
    }
}
