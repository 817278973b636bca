//! Answers the operator's questions and commands.

use tokio::sync::oneshot;

use super::protocol::{ProcessList, Question, Reply};
use super::waiters::{Awaited, FreshProof, Waiter, Wish};
use super::{Daemon, Input};
use crate::host::clock;
use crate::host::mounts::Detail;
use crate::host::worker::Job;
use crate::model::Command;
use crate::model::drain::{Manner, Trigger};
use crate::model::event::{Event, EventKind};
use crate::model::role::selects;
use crate::model::settings::Mode;
use crate::model::storage::{Storage, VolumeId};
use crate::model::task::{Subject, Survey};
use crate::model::time::seconds;
use crate::report::status::{DrainStatus, Hold, HoldState, Processes, Source, Status};
use crate::text::{Text, one_line};

impl Daemon {
    pub(super) fn answer(&mut self, question: Question, answer: oneshot::Sender<Reply>) {
        self.model.world.now = clock::now();
        let mut wait = |volume: VolumeId, wish: Wish, answer: oneshot::Sender<Reply>| {
            self.waiters.push(Waiter { request: Awaited::Volume(volume, wish), answer })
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
                    Wish::Proof(FreshProof::new(self.model.world.now, fence)),
                    answer,
                );
            }
            Question::Unmount { volume, point } => {
                match self.model.unmount(&volume, point.as_ref()) {
                    Ok(()) => return wait(volume, Wish::Unmount, answer),
                    Err(refusal) => Reply::Refused(refusal.to_string()),
                }
            }
            Question::Unfence(volume) => {
                self.model.world.put_back(&volume);
                return wait(volume, Wish::Unfence, answer);
            }
            Question::ReleaseDisks(volume) => match self.model.begin_release(&volume) {
                Ok(()) => return wait(volume, Wish::Disks, answer),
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
            Question::Plan(manner) => return self.rehearse(Trigger::Command, manner, Some(answer)),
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

    pub(super) fn rehearse(
        &mut self,
        trigger: Trigger,
        manner: Option<Manner>,
        answer: Option<oneshot::Sender<Reply>>,
    ) {
        self.sense_mounts(Detail::Everything);
        let (host, subjects) = (self.performer.standalone(), self.model.world.subjects());
        let cluster = self.performer.cluster.clone().filter(|_| manner != Some(Manner::InPlace));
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
            Input::Rehearsed(trigger, manner, survey.await.map_err(one_line), answer)
        });
    }

    pub(super) fn rehearsed(
        &mut self,
        trigger: Trigger,
        manner: Option<Manner>,
        survey: Result<Survey, String>,
        answer: Option<oneshot::Sender<Reply>>,
    ) {
        let plan = survey.map(|survey| self.model.plan(trigger, manner, survey));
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
