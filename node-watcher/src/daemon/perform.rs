//! Carries out the model's tasks, each beside the event loop.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::Input;
use crate::facts::Recorder;
use crate::host::ebpf::OpenerCounter;
use crate::host::systemd::Systemd;
use crate::host::worker::{Job, Workers};
use crate::model::task::{Done, Task, Ticket};
use crate::orchestrator::{External, Standalone};
use crate::text::one_line;

pub struct Performer {
    pub inputs: mpsc::Sender<Input>,
    pub workers: Workers,
    pub systemd: Option<Systemd>,
    pub external: Arc<External>,
    pub recorder: Recorder,
    pub counter: Option<OpenerCounter>,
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
        Standalone { systemd: self.systemd.clone(), workers: self.workers.clone() }
    }

    fn work(&self, task: Task) -> BoxFuture<'static, Result<Done>> {
        let (host, external, counter) = (self.standalone(), self.external.clone(), self.counter);
        let finished = |()| Done::Finished;
        match task {
            Task::Record { statement, .. } => {
                let recorded = self.recorder.record(statement);
                async { recorded.await.map(Done::Recorded).map_err(anyhow::Error::msg) }.boxed()
            }
            Task::Survey(subjects) => {
                async move { host.survey(subjects).await.map(Done::Surveyed) }.boxed()
            }
            Task::Announce { trigger, left, volumes } => {
                async move { external.drain(trigger, left, volumes).await.map(finished) }.boxed()
            }
            Task::InspectUnit(unit) => {
                async move { host.inspect(&unit).await.map(Done::Inspected) }.boxed()
            }
            Task::StopUnit { unit, triggers } => {
                async move { host.stop(&unit, &triggers).await.map(finished) }.boxed()
            }
            Task::SignalUnit { unit, kill } => {
                async move { host.signal(&unit, kill).await.map(finished) }.boxed()
            }
            Task::Unmount { steps, .. } => {
                async move { host.workers.run(Job::Unmount(steps)).await.map(finished) }.boxed()
            }
            Task::Prove { subject, .. } => {
                let job = Job::Prove(Box::new(subject), counter);
                async move { host.workers.run(job).await.map(Done::Judged) }.boxed()
            }
            Task::Restore(undo) => async move {
                host.restore(&undo).await?;
                if undo.announced {
                    external.resume().await?;
                }
                Ok(Done::Finished)
            }
            .boxed(),
        }
    }
}
