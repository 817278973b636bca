//! Answers the operator's questions and commands.

use facts::drain::DrainMode;
use facts::text::one_line;
use host::clock;
use host::inspect::Findings;
use host::mounts::Detail;
use host::worker::Job;
use model::Command;
use model::drain::DryRunRequest;
use model::event::{Event, EventKind};
use model::settings::Mode;
use model::storage::inspection::Subject;
use model::storage::mounts::Storage;
use model::survey::Survey;
use model::time::seconds;
use tokio::sync::oneshot;

use super::input::Input;
use super::protocol::{ProcessList, Question, Reply};
use super::state::Daemon;
use crate::report::status::{DrainStatus, Hold, HoldState, Processes, Source, Status};

impl Daemon {
    pub(super) fn answer(&mut self, question: Question, answer: oneshot::Sender<Reply>) {
        let now = clock::now();
        let reply = match question {
            Question::Status => Reply::Status(Box::new(self.status())),
            Question::Processes => Reply::Processes(ProcessList {
                source: self.source(),
                processes: self.model.processes().iter().cloned().collect(),
            }),
            Question::Check { volume, fence } => {
                let request = self.model.check(volume, fence, now);
                return self.await_answer(Ok(request), answer);
            }
            Question::Unmount { volume, point } => {
                let request = self.model.unmount(volume, point.as_ref(), now);
                return self.await_answer(request, answer);
            }
            Question::Unfence(volume) => {
                let request = self.model.unfence(volume, now);
                return self.await_answer(Ok(request), answer);
            }
            Question::ReleaseDisks(volume) => {
                let request = self.model.release_disks(volume, now);
                return self.await_answer(request, answer);
            }
            Question::Review(volumes) => {
                let request = self.model.review(volumes, now);
                return self.await_answer(Ok(request), answer);
            }
            Question::Adopt(storage) => match self.model.adopt(*storage, now) {
                Some(volume) => Reply::Volume(Box::new(volume)),
                None => Reply::Refused("the configuration leaves it out".to_owned()),
            },
            Question::History { volume, device } => {
                Reply::History(self.model.history(volume.as_ref(), device))
            }
            Question::Holders(volume) => {
                let (workers, subjects) = (self.performer.workers.clone(), self.model.subjects());
                let reader = self.performer.reader;
                return later(answer, async move {
                    let Findings { mut survey, .. } =
                        workers.run(Job::Survey(subjects, reader)).await.map_err(one_line)?;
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
            Question::Plan(request) => return self.dry_run(request, Some(answer)),
            Question::Restoration(target) => {
                Reply::Restoration(self.model.restoration(target.as_ref()))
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
        request: DryRunRequest,
        answer: Option<oneshot::Sender<Reply>>,
    ) {
        self.observe_mounts(Detail::Everything);
        let (host, subjects) = (self.performer.standalone(), self.model.subjects());
        let cluster = self.performer.cluster.clone().filter(|_| {
            request.options.drain_mode != Some(DrainMode::InPlace) && request.only.is_none()
        });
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
            anyhow::Ok(Box::new(survey))
        };
        self.performer.spawn(async move {
            Input::DryRunSurveyed(request, survey.await.map_err(one_line), answer)
        });
    }

    pub(super) fn dry_run_surveyed(
        &mut self,
        request: DryRunRequest,
        survey: Result<Box<Survey>, String>,
        answer: Option<oneshot::Sender<Reply>>,
    ) {
        let trigger = request.trigger;
        let plan = survey.map(|survey| self.model.dry_run(request, *survey));
        if self.model.settings().mode == Mode::Observe {
            let message = match &plan {
                Ok(plan) => format!("Only observing. For this {trigger} the daemon would {plan}"),
                Err(error) => {
                    format!("Only observing, and cannot tell what a drain would do: {error}")
                }
            };
            self.report(Event::new(EventKind::WouldDrain, message));
        }
        if let Some(answer) = answer {
            let _ = answer.send(plan.map_or_else(Reply::Refused, |it| Reply::Plan(Box::new(it))));
        }
    }

    pub(super) fn hold_state(&self) -> HoldState {
        let shutdown = self.model.drain().is_some_and(|drain| drain.is_shutdown());
        let by_stop_unit = shutdown && self.model.has_stop_unit() && self.model.wants_lock();
        match (self.hold.is_locked() || by_stop_unit, shutdown) {
            (true, true) => HoldState::Holding,
            _ if self.model.settings().mode == Mode::Observe => HoldState::Observing,
            _ if self.model.bypass().is_some() => HoldState::Bypassed,
            (true, false) => HoldState::Armed,
            (false, true) => HoldState::Released,
            (false, false) => HoldState::Unarmed,
        }
    }

    fn source(&self) -> Source {
        if self.processes.is_live() { Source::Ebpf } else { Source::Proc }
    }

    fn status(&self) -> Status {
        let model = &self.model;
        let probes = &self.processes.probes;
        let probes = [
            ("process", probes.processes.is_ok()),
            ("superblock", probes.superblocks.is_ok()),
            ("mounts", probes.mounts.is_ok()),
            ("openers", probes.openers.is_ok()),
        ];
        let idle = model
            .unused_includes()
            .map(|entry| format!("volumes.include has {entry}, where no volume is mounted"));
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: self.node.clone(),
            boot_id: self.runtime.boot_id.clone(),
            mode: model.settings().mode,
            orchestrator: model.settings().orchestrator,
            listen: self.listen,
            hold: Hold {
                state: self.hold_state(),
                deadline_seconds: seconds(self.fitted_deadline()),
                logind_limit_seconds: self.hold.limit.map(seconds),
                bypass_reason: model.bypass().map(str::to_owned),
                stop_unit: self.model.has_stop_unit(),
            },
            drain: model.drain().map(|drain| DrainStatus::of(drain, clock::now())),
            volume_drains: model
                .volume_drains()
                .iter()
                .map(|it| DrainStatus::of(it, clock::now()))
                .collect(),
            volumes: model.volumes(),
            processes: Processes {
                source: self.source(),
                count: model.processes().iter().len(),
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
