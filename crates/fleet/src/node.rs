//! What the daemon asks of Nomad or Kubernetes about its own node.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use facts::Record;
use facts::text::{Text, one_line};
use futures_util::future::BoxFuture;
use model::cluster::{ClusterEvent, Eviction, Forecast, NodeConditions, View, WatchScope};
use model::event::Event;
use model::roll::{Report, RollMessages};
use model::surge::Surge;
use model::traffic::{Target, Withdrawal, WithdrawalOptions};
use tokio::sync::{broadcast, mpsc, watch};

use crate::fence::messages::{Answer, Request};
use crate::finding::Finding;
use crate::surge::{Ending, Withdrawer};

pub type Cluster = Arc<dyn NodeAdapter>;

/// A method with a body is for a feature that not every orchestrator has. The model asks for one
/// only if the view has shown that feature.
#[async_trait]
pub trait NodeAdapter: Send + Sync {
    /// Reports the node's view whenever it changes, until something fails.
    async fn watch(&self, scope: &WatchScope, reporter: &mut Reporter) -> Result<Infallible>;

    async fn cordon(&self) -> Result<()>;

    /// With `only_forget`, drops our record of the cordon and leaves the node as it is.
    async fn uncordon(&self, only_forget: bool) -> Result<()>;

    async fn evict(
        &self,
        id: &Text,
        name: &Text,
        force: bool,
        needs_room: bool,
    ) -> Result<Eviction>;

    /// Why a workload's traffic may not be withdrawn now.
    async fn objection(
        &self,
        target: &Target,
        options: WithdrawalOptions,
    ) -> Result<Option<Withdrawal>>;

    /// Looks at a workload's surge. With `time_left`, begins one that lasts no longer, if there is none.
    async fn surge(&self, id: &Text, name: &Text, time_left: Option<Duration>) -> Result<Surge>;

    /// Takes each of this node's surges as far towards its end as it can go now, unless its
    /// workload `is_kept`.
    async fn end_surges(
        &self,
        is_kept: &(dyn for<'a> Fn(&'a Text) -> bool + Sync),
        withdrawer: &dyn Withdrawer,
    ) -> Result<Vec<Ending>>;

    /// Tells whoever is stopping a workload that its traffic has left, or is still being watched.
    async fn report_traffic(&self, target: &Target, has_left: bool) -> Result<()>;

    /// The orchestrator's part of a dry run.
    async fn forecast(&self) -> Result<Forecast>;

    /// Tries the credentials for `doctor`, in ways that change nothing.
    async fn examine(&self) -> Vec<Finding>;

    /// `facts` are the latest ones, the newest last.
    async fn publish(&self, facts: &[Record], node_conditions: &NodeConditions) -> Result<()>;

    /// Removes the node from the cluster. `stop_agent` is awaited once that is known to be allowed.
    async fn leave(&self, stop_agent: BoxFuture<'_, Result<()>>) -> Result<()>;

    /// Passes on a roll's order and this node's report, whenever either may have changed.
    async fn follow_roll_messages(
        &self,
        deliver: &(dyn Fn(RollMessages) + Sync),
    ) -> Result<Infallible>;

    async fn report(&self, report: &Report) -> Result<()>;

    /// Waits for a request of the controller's that is about this boot, has no answer yet, and is
    /// not void. `answered` is the id of the last one.
    async fn next_fence_request(&self, answered: &str) -> Result<Request>;

    async fn answer_fence_request(&self, answer: &Answer) -> Result<()>;

    /// Whether facts get to the cluster only through the agent on this node.
    fn needs_agent(&self) -> bool {
        false
    }

    /// Passes the daemon's events on, if the cluster has a place for them.
    async fn relay(&self, _events: broadcast::Receiver<Arc<Event>>) {}

    /// Keeps other nodes from counting on a workload whose traffic is leaving.
    async fn renew_group_lock(&self, _id: &Text) {}

    /// Ends a workload's `shutdown_delay`.
    async fn skip_delay(&self, _id: &Text) -> Result<()> {
        bail!("this orchestrator has no shutdown delay")
    }

    async fn shut_readiness_gate(
        &self,
        _target: &Target,
        _options: WithdrawalOptions,
    ) -> Result<Withdrawal> {
        bail!("this orchestrator has no readiness gates")
    }

    async fn open_readiness_gate(&self, _id: &Text, _name: &Text) -> Result<()> {
        bail!("this orchestrator has no readiness gates")
    }

    /// Labels the node as excluded from load balancers.
    async fn exclude(&self, _force: bool) -> Result<Eviction> {
        bail!("this orchestrator has no label for load balancers")
    }

    async fn include(&self) -> Result<()> {
        bail!("this orchestrator has no label for load balancers")
    }
}

/// Passes on what a watch has found, unless it is nothing new.
pub struct Reporter {
    cluster_event: mpsc::Sender<ClusterEvent>,
    last: Option<View>,
}

/// Ends a watch that has not failed.
#[derive(Debug, thiserror::Error)]
#[error("the watch begins again")]
pub struct StartOver;

impl Reporter {
    pub async fn tell(&mut self, cluster_event: ClusterEvent) {
        match &cluster_event {
            ClusterEvent::View(view) if self.last.as_ref() == Some(view) => return,
            ClusterEvent::View(view) => self.last = Some(View::clone(view)),
            ClusterEvent::Silent(_) => self.last = None,
            ClusterEvent::Root(_) => {}
        }
        let _ = self.cluster_event.send(cluster_event).await;
    }
}

/// Keeps the model informed. The watch begins again after each failure and each change of scope.
pub async fn follow(
    cluster: Cluster,
    mut scope: watch::Receiver<WatchScope>,
    cluster_event: mpsc::Sender<ClusterEvent>,
) {
    let mut reporter = Reporter { cluster_event, last: None };
    let mut failures = 0;
    loop {
        let now = scope.borrow_and_update().clone();
        let session = async {
            let Err(error) = cluster.watch(&now, &mut reporter).await;
            if !error.is::<StartOver>() {
                failures = if reporter.last.is_some() { 0 } else { failures + 1 };
                reporter.tell(ClusterEvent::Silent(one_line(error))).await;
                let longest = if now.draining { 2 } else { 6 };
                tokio::time::sleep(Duration::from_millis(250 << failures.min(longest))).await;
            }
        };
        tokio::select! {
            () = session => {}
            changed = scope.changed() => if changed.is_err() { return },
        }
    }
}
