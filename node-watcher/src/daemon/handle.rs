//! How the control socket, HTTP and the daemon's own tasks reach the event loop.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use facts::detach::{self, Decision, NodeState};
use facts::log::FactCache;
use model::event::Event;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::input::Input;
use super::protocol::{Question, Reply};
use crate::report::status::Status;

/// An HTTP connection has 10 s in all.
const REVIEW_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(8);

/// What the control socket and HTTP reach the daemon by.
#[derive(Clone)]
pub struct Handle {
    pub(super) inputs: mpsc::Sender<Input>,
    pub(super) events: broadcast::Sender<Arc<Event>>,
    /// The same with every mount change, which is worked out only while somebody listens.
    pub(super) all_events: broadcast::Sender<Arc<Event>>,
    pub facts: watch::Receiver<FactCache>,
}

impl Handle {
    pub(super) async fn ask(&self, question: Question) -> Result<Reply> {
        let (answer, answered) = oneshot::channel();
        let _ = self.inputs.send(Input::Question(question, answer)).await;
        answered.await.context("the daemon is stopping")
    }

    pub async fn status(&self) -> Result<Status> {
        match self.ask(Question::Status).await? {
            Reply::Status(status) => Ok(*status),
            other => bail!("an unexpected answer: {other:?}"),
        }
    }

    /// The detach rule over this node's log. Before a yes, its volumes are proven once more.
    pub async fn may_detach(&self, subject: &detach::Subject) -> Decision {
        let decide = || {
            let cache = self.facts.borrow();
            match cache.damage.as_ref().or(cache.failure.as_ref()) {
                Some(trouble) => Decision::unknown(trouble),
                None => detach::decide(&cache.facts, subject, NodeState::MayBeRunning),
            }
        };
        let first = decide();
        if !first.may_detach {
            return first;
        }
        let review =
            tokio::time::timeout(REVIEW_TIMEOUT, self.ask(Question::Review(first.volumes)));
        match (review.await, decide()) {
            (Ok(Ok(Reply::Done(_))), second) => second,
            (_, second) if !second.may_detach => second,
            (Ok(Ok(Reply::Refused(reason))), _) => Decision::unknown(reason),
            _ => Decision::unknown("its facts could not be checked against the machine in time"),
        }
    }
}
