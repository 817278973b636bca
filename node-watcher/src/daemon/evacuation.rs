//! Answers the controller when it finds this node silent, and evacuates the node if it asks for that.

use std::time::Duration;

use anyhow::{Result, bail};
use facts::drain::{DrainMode, Trigger};
use facts::text::one_line;
use fleet::fence::messages::{Answer, DaemonState};
use fleet::node::Cluster;
use model::drain::Phase;
use model::settings::Mode;
use model::{Command, Request};

use super::handle::Handle;
use super::protocol::{Question, Reply};
use super::state::Daemon;
use crate::report::status::DrainStatus;

/// The pause after a failure, at first and at most. The cluster's watch reports what is wrong.
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(8));

impl Daemon {
    pub(super) fn answer_fence_requests(&self) {
        let cluster = self.performer.cluster.clone();
        let Some(cluster) = cluster.filter(|_| self.config.shutdown.mode == Mode::Enforce) else {
            return;
        };
        let daemon = self.handle.clone();
        tokio::spawn(async move {
            let (mut answered, mut pause) = (String::new(), PAUSE.0);
            loop {
                match answer(&cluster, &daemon, &answered).await {
                    Ok(id) => (answered, pause) = (id, PAUSE.0),
                    Err(error) => {
                        tracing::debug!("The controller is not answered: {}", one_line(error));
                        tokio::time::sleep(pause).await;
                        pause = PAUSE.1.min(2 * pause);
                    }
                }
            }
        });
    }
}

/// Waits for the next request, and returns its id.
async fn answer(cluster: &Cluster, daemon: &Handle, answered: &str) -> Result<String> {
    let request = cluster.next_fence_request(answered).await?;
    let mut state = state_of(daemon.status().await?.drain);
    if state == DaemonState::Ready && request.evacuate_within.is_some() {
        let drain = Request {
            deadline: request.evacuate_within,
            drain_mode: Some(DrainMode::InPlace),
            evacuate: true,
            ..Request::default()
        };
        if let Reply::Refused(reason) = daemon.ask(Question::Command(Command::Drain(drain))).await?
        {
            bail!(reason);
        }
        state = DaemonState::Evacuating;
    }
    cluster.answer_fence_request(&Answer { id: request.id.clone(), state }).await?;
    Ok(request.id)
}

fn state_of(drain: Option<DrainStatus>) -> DaemonState {
    let is_undone =
        |it: &DrainStatus| matches!(it.phase, Phase::Resuming | Phase::ResumeFailed { .. });
    match drain.filter(|it| !is_undone(it)) {
        Some(it) if it.trigger != Trigger::Command => DaemonState::ShuttingDown,
        Some(it) if it.evacuation => DaemonState::Evacuating,
        Some(it) if it.drain_mode == Some(DrainMode::InPlace) => DaemonState::DrainedInPlace,
        Some(it) if it.drain_mode.is_some() && it.is_under_way() => DaemonState::ShuttingDown,
        _ => DaemonState::Ready,
    }
}
