//! Answers the operator's questions and commands.

use facts::drain::{DrainMode, Trigger};
use facts::text::{Text, one_line};
use facts::volume::VolumeId;
use host::clock;
use host::mounts::Detail;
use host::worker::Job;
use model::Command;
use model::event::{Event, EventKind};
use model::settings::Mode;
use model::storage::mounts::Storage;
use model::storage::selection::selects;
use model::task::{Subject, Survey};
use model::time::seconds;
use tokio::sync::oneshot;

use super::protocol::{ProcessList, Question, Reply};
use super::waiters::{Awaited, FreshProof, VolumeRequest, Waiter};
use super::{Daemon, Input};
use crate::report::status::{DrainStatus, Hold, HoldState, Processes, Source, Status};

impl Daemon {
    pub(super) fn answer(&mut self, question: Question, answer: oneshot::Sender<Reply>) {
        self.model.world.now = clock::now();
        let mut wait =
            |volume: VolumeId, request: VolumeRequest, answer: oneshot::Sender<Reply>| {
                self.waiters.push(Waiter { request: Awaited::Volume(volume, request), answer })
            };
        let reply = match question {
            Question::Status => Reply::Status(Box::new(self.status())),
            Question::Processes => Reply::Processes(ProcessList {
                source: self.source(),
                processes: self.model.world.processes.iter().cloned().collect(),
            }),
            Question::Check { volume, fence } => {
                return wait(
                    volume,
                    VolumeRequest::Proof(FreshProof::new(self.model.world.now, fence)),
                    answer,
                );
            }
            Question::Unmount { volume, point } => {
                match self.model.unmount(&volume, point.as_ref()) {
                    Ok(()) => return wait(volume, VolumeRequest::Unmount, answer),
                    Err(refusal) => Reply::Refused(refusal.to_string()),
                }
            }
            Question::Unfence(volume) => {
                self.model.world.put_back(&volume);
                return wait(volume, VolumeRequest::Unfence, answer);
            }
            Question::ReleaseDisks(volume) => match self.model.begin_release(&volume) {
                Ok(()) => return wait(volume, VolumeRequest::Disks, answer),
                Err(refusal) => Reply::Refused(refusal.to_string()),
            },
            Question::Review(volumes) => {
                self.model.world.review(&volumes);
                return self.waiters.push(Waiter { request: Awaited::Review(volumes), answer });
            }
            Question::Adopt(storage) => {
                let (world, id) = (&mut self.model.world, storage.id.clone());
                world.volumes.adopt(*storage, &world.settings.selection);
                match world.volumes.get(&id) {
                    Some(volume) => Reply::Volume(Box::new(volume.report())),
                    None => Reply::Refused("the configuration leaves it out".to_owned()),
                }
            }
            Question::History { volume, device } => {
                let volumes = &self.model.world.volumes;
                let filesystem =
                    volume.and_then(|id| volumes.get(&id)?.storage.filesystem).or(device);
                Reply::History(
                    filesystem.and_then(|it| volumes.history.get(&it)).cloned().unwrap_or_default(),
                )
            }
            Question::Holders(volume) => {
                let (workers, subjects) =
                    (self.performer.workers.clone(), self.model.world.subjects());
                return later(answer, async move {
                    let mut survey: Survey =
                        workers.run(Job::Survey(subjects)).await.map_err(one_line)?;
                    Ok(Reply::Holders(survey.holders.remove(&volume).unwrap_or_default()))
                });
            }
            Question::RotateKey => {
                let recorder = self.performer.recorder.clone();
                return later(answer, async move {
                    recorder.rotate_key().await.map(|_| Reply::Done(String::new()))
                });
            }
            Question::Reload => self.reload().map_or_else(Reply::Refused, Reply::Done),
            Question::Examine => {
                let findings = self.examine();
                return later(answer, async move { Ok(Reply::Findings(findings.await)) });
            }
            Question::Plan(drain_mode) => {
                return self.dry_run(Trigger::Command, drain_mode, Some(answer));
            }
            Question::Command(command) => self.obey(command),
        };
        let _ = answer.send(reply);
    }

    fn obey(&mut self, command: Command) -> Reply {
        let resuming = matches!(command, Command::Resume);
        let message = match self.model.command(command, clock::now()) {
            Ok(message) => message,
            Err(refusal) => return Reply::Refused(refusal.to_string()),
        };
        match resuming.then(|| self.runtime.lift_bypass()) {
            Some(Err(error)) => Reply::Refused(format!("the bypass would return: {error}")),
            _ => Reply::Done(message),
        }
    }

    pub(super) fn dry_run(
        &mut self,
        trigger: Trigger,
        drain_mode: Option<DrainMode>,
        answer: Option<oneshot::Sender<Reply>>,
    ) {
        self.observe_mounts(Detail::Everything);
        let (host, subjects) = (self.performer.standalone(), self.model.world.subjects());
        let cluster =
            self.performer.cluster.clone().filter(|_| drain_mode != Some(DrainMode::InPlace));
        let survey = async move {
            let is_layered =
                |it: &&Subject| it.managed && !it.points.is_empty() && it.storage.is_layered();
            let layered: Vec<Storage> =
                subjects.iter().filter(is_layered).map(|it| it.storage.clone()).collect();
            let mut survey = host.survey(subjects).await?;
            if !layered.is_empty() {
                survey.stacks = host.workers.run(Job::Stacks(layered)).await?;
            }
            if let Some(cluster) = cluster {
                survey.forecast = cluster.forecast().await?;
            }
            anyhow::Ok(survey)
        };
        self.performer.spawn(async move {
            Input::DryRunSurveyed(trigger, drain_mode, survey.await.map_err(one_line), answer)
        });
    }

    pub(super) fn dry_run_surveyed(
        &mut self,
        trigger: Trigger,
        drain_mode: Option<DrainMode>,
        survey: Result<Survey, String>,
        answer: Option<oneshot::Sender<Reply>>,
    ) {
        let plan = survey.map(|survey| self.model.plan(trigger, drain_mode, survey));
        if self.model.world.settings.mode == Mode::Observe {
            let message = match &plan {
                Ok(plan) => format!("Only observing. For this {trigger} the daemon would {plan}"),
                Err(error) => {
                    format!("Only observing, and cannot tell what a drain would do: {error}")
                }
            };
            self.report(Event::new(EventKind::WouldDrain, message));
        }
        if let Some(answer) = answer {
            let _ = answer.send(plan.map_or_else(Reply::Refused, Reply::Plan));
        }
    }

    pub(super) fn hold_state(&self) -> HoldState {
        let shutdown = self.model.drain.as_ref().is_some_and(|drain| drain.is_shutdown());
        let by_stop_unit = shutdown && self.model.has_stop_unit && self.model.wants_lock();
        match (self.hold.is_locked() || by_stop_unit, shutdown) {
            (true, true) => HoldState::Holding,
            _ if self.model.world.settings.mode == Mode::Observe => HoldState::Observing,
            _ if self.model.bypass.is_some() => HoldState::Bypassed,
            (true, false) => HoldState::Armed,
            (false, true) => HoldState::Released,
            (false, false) => HoldState::Unarmed,
        }
    }

    fn source(&self) -> Source {
        if self.processes.is_live() { Source::Ebpf } else { Source::Proc }
    }

    fn status(&self) -> Status {
        let (world, drain) = (&self.model.world, self.model.drain.as_ref());
        let probes = &self.processes.probes;
        let probes = [
            ("process", probes.processes.is_ok()),
            ("superblock", probes.superblocks.is_ok()),
            ("mounts", probes.mounts.is_ok()),
            ("openers", probes.openers.is_ok()),
        ];
        let idle =
            |entry: &&Text| !world.volumes.iter().any(|it| selects(entry, &it.storage, &it.points));
        let idle = world.settings.selection.include.iter().filter(idle);
        let idle =
            idle.map(|entry| format!("volumes.include has {entry}, where no volume is mounted"));
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: self.node.clone(),
            boot_id: self.runtime.boot_id.clone(),
            mode: world.settings.mode,
            orchestrator: world.settings.orchestrator,
            listen: self.listen,
            hold: Hold {
                state: self.hold_state(),
                deadline_seconds: seconds(self.fitted_deadline()),
                logind_limit_seconds: self.hold.limit.map(seconds),
                bypass_reason: self.model.bypass.clone(),
                stop_unit: self.model.has_stop_unit,
            },
            drain: drain.map(|drain| DrainStatus::of(drain, clock::now())),
            volumes: world
                .volumes
                .iter()
                .map(|it| drain.map_or_else(|| it.report(), |drain| drain.report(it)))
                .collect(),
            processes: Processes {
                source: self.source(),
                count: world.processes.iter().len(),
                counts: self.processes.counts,
            },
            probes: probes.into_iter().map(|(name, up)| (name.to_owned(), up)).collect(),
            problems: self.problems.values().cloned().chain(idle).collect(),
            last_fact: self.handle.facts.borrow().last_seq(),
            last_delivered: self.performer.outbox.progress().map(|it| it.delivered),
            previous_shutdown: self.previous_shutdown.clone(),
            events: self.event_counts.clone(),
        }
    }
}

/// Answers beside the event loop.
fn later(
    answer: oneshot::Sender<Reply>,
    work: impl Future<Output = Result<Reply, String>> + Send + 'static,
) {
    tokio::spawn(async move { drop(answer.send(work.await.unwrap_or_else(Reply::Refused))) });
}
