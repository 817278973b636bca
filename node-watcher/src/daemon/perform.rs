//! Carries out the model's tasks, each beside the event loop.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::drain::Outcome;
use facts::log::Recorder;
use facts::statement::Statement;
use facts::text::{Text, one_line};
use fleet::node::Cluster;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use host::ebpf::KernelReader;
use host::proofs::Proofs;
use host::signals;
use host::standalone::Standalone;
use host::systemd::Systemd;
use host::worker::{Job, Workers};
use model::task::{Done, PostDrainAction, Task, TerminationStep, Ticket};
use model::traffic::{Sample, WithdrawalOptions};
use model::unit::{Container, Owner, Unit};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::boot_starts::BootStarts;
use super::input::Input;
use crate::config::HooksConfig;
use crate::orchestrator::{External, hooks};
use crate::outbox::Outbox;
use crate::traffic::Balancers;

/// How long a shutdown waits for its receivers to take a final fact: one that authorises a detach
/// or ends a clean drain, and any other.
const DELIVERY: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(1));
/// How long one attempt to drop a fence waits for the receivers to hear of it first.
const WARNING: Duration = Duration::from_secs(10);

pub struct Performer {
    pub inputs: mpsc::Sender<Input>,
    pub workers: Workers,
    pub proofs: Proofs,
    pub systemd: Option<Systemd>,
    pub external: Arc<External>,
    pub cluster: Option<Cluster>,
    pub balancers: Arc<Balancers>,
    pub agent_stopped: bool,
    pub stop_phase: bool,
    pub configured_units: Vec<Text>,
    pub boot_starts: Arc<BootStarts>,
    pub hooks: HooksConfig,
    pub recorder: Recorder,
    pub outbox: Outbox,
    pub reader: Option<KernelReader>,
    pub running: BTreeMap<Ticket, AbortHandle>,
}

impl Performer {
    pub fn start(&mut self, ticket: Ticket, task: Task) {
        let work = self.work(task);
        let handle =
            self.spawn(async move { Input::Finished(ticket, work.await.map_err(one_line)) });
        self.running.insert(ticket, handle);
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        if let Some(task) = self.running.remove(&ticket) {
            task.abort();
        }
    }

    /// Runs `work`, and brings its result back to the event loop.
    pub fn spawn(&self, work: impl Future<Output = Input> + Send + 'static) -> AbortHandle {
        let inputs = self.inputs.clone();
        tokio::spawn(async move { drop(inputs.send(work.await).await) }).abort_handle()
    }

    pub fn standalone(&self) -> Standalone {
        Standalone {
            systemd: self.systemd.clone(),
            workers: self.workers.clone(),
            reader: self.reader,
            stop_phase: self.stop_phase,
            configured: self.configured_units.clone(),
        }
    }

    fn work(&self, task: Task) -> BoxFuture<'static, Result<Done>> {
        let (host, external, reader) = (self.standalone(), self.external.clone(), self.reader);
        let mut outbox = self.outbox.clone();
        // Only the end of a resume starts the agent, so waiting for it could be for ever.
        if self.agent_stopped && self.cluster.as_ref().is_some_and(|it| it.needs_agent()) {
            outbox.cluster_timeout = Some(WARNING / 2);
        }
        let finished = |()| Done::Finished;
        let cluster = self.cluster.clone().context("this node is in no cluster");
        let (balancers, boot_starts) = (self.balancers.clone(), self.boot_starts.clone());
        match task {
            Task::Record { statement, .. } => {
                let budget = match &statement {
                    Statement::Final(summary) if summary.outcome == Outcome::Drained => DELIVERY.0,
                    Statement::Final(_) => DELIVERY.1,
                    _ => Duration::ZERO,
                };
                let recorded = self.recorder.record(statement);
                async move {
                    let seq = recorded.await.map_err(anyhow::Error::msg)?;
                    let _ = timeout(budget, outbox.acknowledged(seq)).await;
                    Ok(Done::Recorded(seq))
                }
                .boxed()
            }
            Task::Survey(subjects) => {
                async move { host.survey(subjects).await.map(|it| Done::Surveyed(Box::new(it))) }
                    .boxed()
            }
            Task::Announce { trigger, drain_mode, left, volumes } => async move {
                external.drain(trigger, drain_mode, left, volumes).await.map(finished)
            }
            .boxed(),
            Task::Cordon => async move { cluster?.cordon().await.map(finished) }.boxed(),
            Task::Uncordon { only_forget } => {
                async move { cluster?.uncordon(only_forget).await.map(finished) }.boxed()
            }
            Task::Evict { workload, name, force, needs_room } => async move {
                cluster?.evict(&workload, &name, force, needs_room).await.map(Done::Evicted)
            }
            .boxed(),
            Task::Surge { workload, name, time_left } => {
                async move { cluster?.surge(&workload, &name, time_left).await.map(Done::Surged) }
                    .boxed()
            }
            Task::Termination { target, step } => match step {
                TerminationStep::FindContainers => self.job(Job::TaskContainers, Done::Containers),
                TerminationStep::Withdraw { spare_last } => {
                    let options =
                        WithdrawalOptions { last: spare_last, ..WithdrawalOptions::default() };
                    self.work(Task::Withdraw { target, options })
                }
                TerminationStep::Sample => self.work(Task::Sample(target)),
                TerminationStep::Report { is_done } => {
                    async move { cluster?.report_traffic(&target, is_done).await.map(finished) }
                        .boxed()
                }
                TerminationStep::HandBack => self.work(Task::HandBack(target.id)),
            },
            Task::Withdraw { target, options } => async move {
                let endpoints = host.workers.run(Job::Endpoints(target.processes.clone())).await?;
                let cluster = cluster.as_ref().ok();
                balancers.withdraw(&target, endpoints, options, cluster).await.map(Done::Withdrawn)
            }
            .boxed(),
            Task::Sample(target) => async move {
                let job = Job::Connections(target.processes, target.exposure.policy.done);
                let mut sample: Sample = host.workers.run(job).await?;
                if let Ok(cluster) = cluster {
                    cluster.renew_group_lock(&target.id).await;
                }
                sample.busy = sample.busy.max(balancers.keep_out(&target.id).await);
                sample.open = sample.open.max(sample.busy);
                Ok(Done::Sampled(sample))
            }
            .boxed(),
            Task::HandBack(id) => {
                async move { balancers.hand_back(&id).await.map(finished) }.boxed()
            }
            Task::SkipDelay { workload, .. } => {
                async move { cluster?.skip_delay(&workload).await.map(finished) }.boxed()
            }
            Task::Serve { workload, name } => {
                async move { cluster?.open_readiness_gate(&workload, &name).await.map(finished) }
                    .boxed()
            }
            Task::Exclude { force } => {
                async move { cluster?.exclude(force).await.map(Done::Evicted) }.boxed()
            }
            Task::Include => async move { cluster?.include().await.map(finished) }.boxed(),
            Task::SignalWorkload { processes, kill, .. } => {
                let sent: Vec<_> =
                    processes.into_iter().map(|it| signals::send(it, kill)).collect();
                async move { Ok(sent.into_iter().collect::<Result<(), _>>().map(finished)?) }
                    .boxed()
            }
            Task::StopAgent { unit, timeout, keep_stopped } => async move {
                if keep_stopped {
                    host.keep_agent_stopped(&unit).await?;
                }
                host.stop_agent(&unit, timeout).await
            }
            .boxed(),
            Task::ReadClaims { csi_metadata, .. } => {
                self.job(Job::Claims(csi_metadata), Done::Claims)
            }
            Task::DetachLoop { device, on } => {
                self.job(Job::DetachLoop(device, Box::new(on)), finished)
            }
            Task::Audit { subject, .. } => self.job(Job::Audit(Box::new(subject)), Done::Audited),
            Task::PostDrainAction { action: PostDrainAction::Leave, agent } => {
                let told = outbox.acknowledged(self.recorder.cache.borrow().last_seq());
                async move {
                    let _ = timeout(WARNING, told).await;
                    cluster?
                        .leave(
                            host.stop_agent(&agent, Duration::from_secs(5))
                                .map(|it| it.map(drop))
                                .boxed(),
                        )
                        .await
                        .map(finished)
                }
                .boxed()
            }
            Task::PostDrainAction { action: PostDrainAction::OnDrained, .. } => {
                let (hooks, facts) = (self.hooks.clone(), &self.recorder.cache.borrow().facts);
                let fact =
                    facts.iter().rfind(|it| matches!(it.statement, Statement::Final(_))).cloned();
                let fact = fact.context("there is no final fact");
                async move { hooks::on_drained(&hooks, &fact?).await.map(finished) }.boxed()
            }
            Task::InspectUnit(unit, known) => async move {
                host.inspect(&unit, known.map(|it| *it))
                    .await
                    .map(|it| Done::Inspected(Box::new(it)))
            }
            .boxed(),
            Task::StopUnit { unit, owner, sockets } => async move {
                if let Owner::Runtime(container) = &owner {
                    boot_starts.add(container).await;
                }
                host.stop(&unit, &owner, &sockets).await
            }
            .boxed(),
            Task::KillUnit(unit, owner) => {
                async move { host.kill(&unit, &owner).await.map(finished) }.boxed()
            }
            Task::FindCopies(subject) => self.job(Job::FindCopies(Box::new(subject)), Done::Copies),
            Task::UnmountCopies(_, copies) => {
                self.job(Job::UnmountCopies(copies), Done::CopiesLeft)
            }
            Task::Diagnose { subjects, unmounted } => {
                self.job(Job::Diagnose(subjects, unmounted, reader), Done::Diagnosed)
            }
            Task::SignalProcess { process, kill, .. } => {
                async move { Ok(signals::send(process, kill).map(finished)?) }.boxed()
            }
            Task::Unmount { steps, .. } => self.job(Job::Unmount(steps, reader), Done::Unmounted),
            Task::FindRemoved(volumes) => self.job(Job::FindRemoved(volumes), Done::Removed),
            Task::ListDisks => self.job(Job::ListDisks, Done::Disks),
            Task::InspectStack(storage) => self.job(Job::Stacks(vec![storage]), Done::Stacks),
            Task::CloseMappings { stack, .. } => {
                let stop_phase = self.stop_phase;
                self.job(Job::CloseMappings { stack, reader, stop_phase }, Done::Closed)
            }
            Task::OpenMappings { mappings, disks, .. } => {
                self.job(Job::OpenMappings(mappings, disks), finished)
            }
            Task::Identify { subject, .. } => {
                self.job(Job::Identify(Box::new(subject)), Done::Identified)
            }
            Task::Reach(peers) => self.job(Job::Reach(peers), Done::Reached),
            Task::Prove { subject, fence, .. } => {
                let proofs = self.proofs.clone();
                async move {
                    let judgement = proofs.prove(&host.workers, subject, reader, fence).await?;
                    Ok(Done::Judged(Box::new(judgement)))
                }
                .boxed()
            }
            Task::Unfence { fence, .. } => {
                let told = outbox.acknowledged(self.recorder.cache.borrow().last_seq());
                let lowered = self.job(Job::Unfence(fence), finished);
                async {
                    timeout(WARNING, told)
                        .await
                        .ok()
                        .context("its end has not been acknowledged by all who get facts")?;
                    lowered.await
                }
                .boxed()
            }
            Task::Restore(undo) => {
                let retraction = {
                    let facts = &self.recorder.cache.borrow().facts;
                    facts
                        .iter()
                        .rfind(|it| matches!(it.statement, Statement::Retraction { .. }))
                        .filter(|_| undo.retracted || self.cluster.is_none())
                        .map_or(0, |it| it.seq)
                };
                async move {
                    // Whoever has had the final fact must know that it is void before anything is mounted.
                    outbox.acknowledged(retraction).await;
                    host.restore(&undo).await?;
                    for container in
                        undo.units.values().filter_map(Unit::container).collect::<Vec<&Container>>()
                    {
                        boot_starts.remove(container).await;
                    }
                    if undo.announced {
                        external.resume().await?;
                    }
                    Ok(Done::Finished)
                }
                .boxed()
            }
        }
    }

    fn job<T: serde::de::DeserializeOwned + 'static>(
        &self,
        job: Job,
        done: fn(T) -> Done,
    ) -> BoxFuture<'static, Result<Done>> {
        let workers = self.workers.clone();
        async move { workers.run(job).await.map(done) }.boxed()
    }
}
