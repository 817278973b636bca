//! The event loop's side of a cluster's watch and of an autoscaler's notice.

use tokio::sync::{mpsc, watch};

use super::problems::Topic;
use super::protocol::Question;
use super::{Daemon, Input};
use crate::host::clock;
use crate::host::mounts::Detail;
use crate::model::cluster::News;
use crate::model::settings::Mode;
use crate::model::{Command, Observation};
use crate::orchestrator::hooks;
use crate::text::one_line;

/// Wakes the receivers only for something new.
pub(super) fn update<T: PartialEq>(sender: &watch::Sender<T>, now: T) {
    if *sender.borrow() != now {
        sender.send_replace(now);
    }
}

impl Daemon {
    pub(super) fn join_cluster(&mut self) {
        let Some(cluster) = self.performer.cluster.clone() else { return };
        self.tell_cluster();
        let (news, mut heard) = mpsc::channel(1);
        tokio::spawn(cluster.clone().follow(self.focus.subscribe(), news));
        let inputs = self.performer.inputs.clone();
        tokio::spawn(async move {
            while let Some(news) = heard.recv().await {
                let _ = inputs.send(Input::Cluster(news)).await;
            }
        });
        if self.config.mode == Mode::Enforce {
            tokio::spawn(cluster.clone().relay(self.handle.events.subscribe()));
            let (facts, standing) = (self.handle.facts.clone(), self.standing.subscribe());
            self.performer.outbox.add_cluster(facts, standing, move |facts, standing| {
                let cluster = cluster.clone();
                async move { cluster.publish(&facts, &standing).await }
            });
        }
    }

    pub(super) fn hear_cluster(&mut self, news: News) {
        let known = &self.model.world.cluster;
        match &news {
            News::Root(root) if Some(root) != known.root.as_ref() => self.mounts.forget(),
            // kubelet takes its lock as it starts, and logind tells nobody.
            News::View(view) if view.unready != known.view.unready => self.prompt_bus.notify_one(),
            _ => {}
        }
        self.model.observe(Observation::Cluster(news), clock::now());
        self.sense_mounts(Detail::Verdicts);
    }

    pub(super) fn tell_cluster(&mut self) {
        if self.performer.cluster.is_some() {
            update(&self.focus, self.model.focus());
            update(&self.standing, self.model.standing());
            self.note(Topic::Cluster, self.model.world.cluster_problem());
        }
    }

    pub(super) fn await_notice(&mut self) {
        let (hooks, daemon) = (self.config.hooks.clone(), self.handle.clone());
        if hooks.notice.is_empty() || self.config.mode == Mode::Observe {
            return;
        }
        let task = tokio::spawn(async move {
            loop {
                let notice = hooks::notice(&hooks).await;
                let problem =
                    notice.as_ref().err().map(|it| format!("hooks.notice: {}", one_line(it)));
                let _ = daemon.inputs.send(Input::Problem(Topic::Notice, problem)).await;
                if let Ok(Some(left)) = notice {
                    let _ = daemon.ask(Question::Command(Command::Notice(left))).await;
                }
                tokio::time::sleep(hooks.notice_interval).await;
            }
        });
        self.notice = Some(task.abort_handle());
    }

    /// A command that outlived the daemon could take a notice which nobody then hears.
    pub(super) async fn end_notice(&mut self) {
        let Some(task) = self.notice.take() else { return };
        task.abort();
        while !task.is_finished() {
            tokio::task::yield_now().await;
        }
    }
}
