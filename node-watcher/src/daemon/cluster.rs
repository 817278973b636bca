//! Starts what runs beside the event loop for a cluster and for an autoscaler.

use tokio::sync::mpsc;

use super::problems::Topic;
use super::protocol::Question;
use super::{Daemon, Input};
use crate::model::Command;
use crate::model::settings::Mode;
use crate::orchestrator::hooks;
use crate::text::one_line;

impl Daemon {
    pub(super) fn join_cluster(&mut self) {
        let Some(cluster) = self.performer.cluster.clone() else { return };
        self.focus.send_replace(self.model.focus());
        let (news, mut heard) = mpsc::channel(1);
        tokio::spawn(cluster.clone().follow(self.focus.subscribe(), news));
        let inputs = self.performer.inputs.clone();
        tokio::spawn(async move {
            while let Some(news) = heard.recv().await {
                let _ = inputs.send(Input::Cluster(news)).await;
            }
        });
        if self.config.mode == Mode::Enforce {
            self.performer.outbox.add_cluster(self.handle.facts.clone(), move |facts| {
                let cluster = cluster.clone();
                async move { cluster.publish(&facts).await }
            });
        }
    }

    pub(super) fn await_notice(&self) {
        let (hooks, daemon) = (self.config.hooks.clone(), self.handle.clone());
        if hooks.notice.is_empty() || self.config.mode == Mode::Observe {
            return;
        }
        tokio::spawn(async move {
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
    }
}
