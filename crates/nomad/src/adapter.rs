//! The daemon's requests, each passed to the file that has its logic.

use std::convert::Infallible;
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
use model::roll::{Report, RollMessages};
use model::surge::Surge;
use model::traffic::{Target, Withdrawal, WithdrawalOptions};

use crate::node::Nomad;

#[async_trait]
impl NodeAdapter for Nomad {
    async fn watch(&self, scope: &WatchScope, reporter: &mut Reporter) -> Result<Infallible> {
        let Err(error) = self.watch(scope, reporter).await;
        self.watch_has_failed.send_replace(true);
        Err(error)
    }

    async fn cordon(&self) -> Result<()> {
        self.cordon().await
    }

    async fn uncordon(&self, only_forget: bool) -> Result<()> {
        self.uncordon(only_forget).await
    }

    async fn surge(&self, id: &Text, _: &Text, time_left: Option<Duration>) -> Result<Surge> {
        self.surge(id.as_str(), time_left).await
    }

    async fn end_surges(
        &self,
        is_kept: &(dyn for<'a> Fn(&'a Text) -> bool + Sync),
        withdrawer: &dyn Withdrawer,
    ) -> Result<Vec<Ending>> {
        self.end_surges(is_kept, withdrawer).await
    }

    async fn report_traffic(&self, target: &Target, has_left: bool) -> Result<()> {
        if has_left { self.skip_delay(target.id.as_str()).await } else { Ok(()) }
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

    async fn evict(&self, id: &Text, _: &Text, force: bool, needs_room: bool) -> Result<Eviction> {
        self.evict(id.as_str(), force, needs_room).await
    }

    async fn objection(
        &self,
        target: &Target,
        options: WithdrawalOptions,
    ) -> Result<Option<Withdrawal>> {
        self.objection(target.id.as_str(), options).await
    }

    async fn publish(&self, facts: &[Record], _: &NodeConditions) -> Result<()> {
        self.publish(facts).await
    }

    async fn renew_group_lock(&self, id: &Text) {
        self.renew_group_lock(id.as_str()).await
    }

    async fn skip_delay(&self, id: &Text) -> Result<()> {
        self.skip_delay(id.as_str()).await
    }

    fn needs_agent(&self) -> bool {
        true
    }
}
