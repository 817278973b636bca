//! Follows the node, its allocations and their volumes with blocking queries; in a drain, their
//! jobs too.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleet::node::Reporter;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use model::cluster::{ClusterEvent, ClusterWorkload, Data, View, WatchScope};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use crate::api::{Api, Route, optional};
use crate::identity::Identity;
use crate::node::Nomad;
use crate::records::{Allocation, Node, Volume};
use crate::succession::JobAllocations;
use crate::view::{Name, Records};
use crate::{access, disk_copy, surge};

/// An agent takes 100 connections from one address, and its other local clients need some.
const MOST_QUERIES: usize = 48;
/// The least time between two answers to one query.
const PACE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Query {
    Node,
    Allocations,
    JobAllocations(Name),
    Volume(Name),
}

enum Answer {
    Node(Node),
    Allocations(Vec<Allocation>),
    JobAllocations(Name, JobAllocations),
    Volume(Name, Option<Volume>),
}

impl Nomad {
    pub async fn watch(
        &self,
        watch_scope: &WatchScope,
        reporter: &mut Reporter,
    ) -> Result<Infallible> {
        let api = Api::open(&self.config).await?;
        let identity = self.identify(&api).await?;
        if let Some(root) = &identity.root {
            reporter.tell(ClusterEvent::Root(root.as_path().into())).await;
        }
        let access = access::check(&api).await.context("reading the token's policies")?;
        let mut warnings = access.lacks.clone();
        if identity.drains_on_shutdown {
            warnings.push(
                "Nomad's drain_on_shutdown is set, so a restart of the agent drains the node"
                    .into(),
            );
        }
        // A token that falls short is looked at again, in case it has been replaced.
        let recheck =
            Instant::now() + Duration::from_secs(if watch_scope.draining { 5 } else { 60 });
        let falls_short = access != access::Access::default();

        let places = Semaphore::new(MOST_QUERIES);
        let (mut records, mut indexes) = (Records::default(), BTreeMap::<Query, u64>::new());
        let (mut asked, mut answers) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            let mut wanted = vec![Query::Node, Query::Allocations];
            wanted.extend(records.claimable_volumes().into_iter().map(Query::Volume));
            if watch_scope.draining {
                wanted.extend(records.moving_jobs().into_iter().map(Query::JobAllocations));
            }
            // With more queries than places, they take turns.
            let wait =
                Duration::from_secs(match (watch_scope.draining, wanted.len() > MOST_QUERIES) {
                    (true, true) => 1,
                    (true, false) | (false, true) => 10,
                    (false, false) => 240,
                });
            indexes.retain(|query, _| wanted.contains(query));
            if wanted.iter().all(|query| indexes.contains_key(query)) {
                let Records { node, allocations, .. } = &records;
                let flaws = allocations
                    .iter()
                    .filter(|it| it.stays())
                    .flat_map(|it| it.exposure().1.into_iter().chain(surge::setting(it).err()));
                let mut workloads = records.workloads(&self.config);
                self.check_copies(&mut workloads, &records, &api, &identity).await;
                let view = View {
                    round: watch_scope.round,
                    schedulable: node.is_eligible(),
                    draining: node.drain_strategy.is_some() && !node.last_drain.is_ours(),
                    mark: self.marks.mark(node),
                    unready: self.marks.unready(node),
                    incomplete_list: access.incomplete_list.clone(),
                    agent_silent: false,
                    warnings: warnings
                        .iter()
                        .cloned()
                        .chain(self.marks.warning())
                        .chain(flaws)
                        .collect(),
                    excluded: None,
                    workloads,
                    attachments: records.attachments(),
                };
                reporter.tell(ClusterEvent::View(Box::new(view))).await;
            }
            for query in wanted.into_iter().filter(|query| asked.insert(query.clone())) {
                let index = indexes.get(&query).copied();
                answers.push(ask(&api, &places, &identity.node, query, index, wait));
            }
            let (query, answer) = tokio::select! {
                Some(answered) = answers.next() => answered,
                () = sleep_until(recheck), if falls_short => bail!(fleet::node::StartOver),
            };
            let (answer, index) = answer?;
            asked.remove(&query);
            indexes.insert(query, index.max(1));
            match answer {
                Answer::Node(node) => records.node = node,
                Answer::Allocations(allocations) => records.allocations = allocations,
                Answer::JobAllocations(name, job_allocations) => {
                    drop(records.allocations_by_job.insert(name, job_allocations))
                }
                Answer::Volume(name, volume) => drop(records.volumes.insert(name, volume)),
            }
            records.note_claimants();
        }
    }

    async fn check_copies(
        &self,
        workloads: &mut [ClusterWorkload],
        records: &Records,
        api: &Api,
        identity: &Identity,
    ) {
        let mut copies = self.copies.lock().await;
        copies.retain(|id, _| records.allocations.iter().any(|it| it.id == *id));
        let ended = || {
            workloads
                .iter()
                .zip(&records.allocations)
                .filter(|(it, _)| matches!(it.data, Data::Ended(_)))
        };
        let due =
            ended().filter(|(_, old)| !copies.contains_key(&old.id)).filter_map(|(_, old)| {
                let job_allocations = records.allocations_by_job.get(&old.job_name())?;
                Some((old, job_allocations.get(&job_allocations.get(&old.id)?.next_allocation)?))
            });
        let due: Vec<(&Allocation, &Allocation)> = due.collect();
        let checked = join_all(
            due.iter().map(|(old, new)| disk_copy::check(api, old, new, &identity.alloc_dir)),
        )
        .await;
        copies.extend(due.iter().map(|(old, _)| old.id.clone()).zip(checked));
        for workload in workloads.iter_mut().filter(|it| matches!(it.data, Data::Ended(_))) {
            if let Some(data) = copies.get(workload.id.as_str()) {
                workload.data = data.clone();
            }
        }
    }
}

async fn ask(
    api: &Api,
    places: &Semaphore,
    node: &str,
    query: Query,
    index: Option<u64>,
    wait: Duration,
) -> (Query, Result<(Answer, u64)>) {
    let blocking =
        |route: Route| index.iter().fold(route, |route, index| route.after(*index, wait));
    let answer = async {
        if index.is_some() {
            tokio::time::sleep(PACE).await;
        }
        let _place = places.acquire().await?;
        Ok(match &query {
            Query::Node => {
                let (node, index) = api.watch(blocking(Route::to(&["node", node]))).await?;
                (Answer::Node(node), index)
            }
            Query::Allocations => {
                let (list, index) =
                    api.watch(blocking(Route::to(&["node", node, "allocations"]))).await?;
                (Answer::Allocations(Option::unwrap_or_default(list)), index)
            }
            Query::JobAllocations(name) => {
                let (job_allocations, index) = job_allocations(api, name, blocking).await?;
                (Answer::JobAllocations(name.clone(), job_allocations), index)
            }
            Query::Volume(name @ (namespace, id)) => {
                let route = blocking(Route::to(&["volume", "csi", id]).within(namespace));
                let found = optional(api.watch(route).await)?;
                if found.is_none() && index.is_some() {
                    // "Not found" has no index to block on.
                    tokio::time::sleep(wait.min(Duration::from_secs(10))).await;
                }
                let (volume, index) = found.unzip();
                (Answer::Volume(name.clone(), volume), index.unwrap_or(0))
            }
        })
    };
    let answer = answer.await;
    (query, answer)
}

/// A change to a job that matters here changes its allocations too, so only those are blocked on.
pub async fn job_allocations(
    api: &Api,
    (namespace, id): &Name,
    blocking: impl Fn(Route) -> Route,
) -> Result<(JobAllocations, u64)> {
    let route = Route::to(&["job", id, "allocations"]).within(namespace);
    let (allocations, index) = api.watch(blocking(route)).await?;
    let job = optional(api.get(Route::to(&["job", id]).within(namespace)).await)?;
    Ok((JobAllocations { job, allocations: Option::unwrap_or_default(allocations) }, index))
}
