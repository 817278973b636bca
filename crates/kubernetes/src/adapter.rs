//! The daemon's requests, each passed to the file that has its logic.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use facts::Record;
use facts::text::Text;
use fleet::fence::messages::{Answer, Request};
use fleet::finding::Finding;
use fleet::node::{NodeAdapter, Reporter};
use fleet::surge::{Ending, Withdrawer};
use futures_util::future::BoxFuture;
use model::cluster::{Eviction, Forecast, NodeConditions, WatchScope};
use model::event::Event;
use model::roll::{Report, RollMessages};
use model::surge::Surge;
use model::traffic::{Target, Withdrawal, WithdrawalOptions};
use tokio::sync::broadcast::Receiver;

use crate::node::Kubernetes;

#[async_trait]
impl NodeAdapter for Kubernetes {
    async fn watch(&self, scope: &WatchScope, reporter: &mut Reporter) -> Result<Infallible> {
        self.watch(scope, reporter).await
    }

    async fn cordon(&self) -> Result<()> {
        self.cordon().await
    }

    async fn uncordon(&self, only_forget: bool) -> Result<()> {
        self.uncordon(only_forget).await
    }

    async fn surge(&self, id: &Text, name: &Text, time_left: Option<Duration>) -> Result<Surge> {
        self.surge(id.as_str(), name.as_str(), time_left).await
    }

    async fn end_surges(
        &self,
        is_kept: &(dyn for<'a> Fn(&'a Text) -> bool + Sync),
        _: &dyn Withdrawer,
    ) -> Result<Vec<Ending>> {
        self.withdraw_surge_requests(is_kept).await.map(|()| Vec::new())
    }

    async fn report_traffic(&self, target: &Target, has_left: bool) -> Result<()> {
        self.report_traffic(target.id.as_str(), target.name.as_str(), has_left).await
    }

    async fn forecast(&self) -> Result<Forecast> {
        self.forecast().await
    }

    async fn examine(&self) -> Vec<Finding> {
        self.examine().await
    }

    async fn leave(&self, stop_agent: BoxFuture<'_, Result<()>>) -> Result<()> {
        self.leave(stop_agent).await
    }

    async fn follow_roll_messages(
        &self,
        deliver: &(dyn Fn(RollMessages) + Sync),
    ) -> Result<Infallible> {
        self.follow_roll_messages(deliver).await
    }

    async fn next_fence_request(&self, answered: &str) -> Result<Request> {
        self.next_fence_request(answered).await
    }

    async fn answer_fence_request(&self, answer: &Answer) -> Result<()> {
        self.answer_fence_request(answer).await
    }

    async fn report(&self, report: &Report) -> Result<()> {
        self.report(report).await
    }

    async fn evict(&self, id: &Text, name: &Text, force: bool, _: bool) -> Result<Eviction> {
        self.evict(id.as_str(), name.as_str(), force).await
    }

    async fn objection(
        &self,
        target: &Target,
        options: WithdrawalOptions,
    ) -> Result<Option<Withdrawal>> {
        self.objection(target, options).await
    }

    async fn publish(&self, facts: &[Record], node_conditions: &NodeConditions) -> Result<()> {
        self.publish(facts, node_conditions).await
    }

    async fn relay(&self, events: Receiver<Arc<Event>>) {
        self.relay(events).await
    }

    async fn shut_readiness_gate(
        &self,
        target: &Target,
        options: WithdrawalOptions,
    ) -> Result<Withdrawal> {
        self.shut_gate(target, options).await
    }

    async fn open_readiness_gate(&self, id: &Text, name: &Text) -> Result<()> {
        self.open_gate(id.as_str(), name.as_str()).await
    }

    async fn exclude(&self, force: bool) -> Result<Eviction> {
        self.exclude(force).await
    }

    async fn include(&self) -> Result<()> {
        self.include().await
    }
}
