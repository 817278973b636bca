//! Watches this node and its pods. What kubelet's credential cannot watch is asked for in a drain.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fmt::Debug;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use facts::claim::Claim;
use facts::text::Text;
use fleet::node::{Reporter, StartOver};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use model::cluster::{
    Attachment, ClusterEvent, ClusterWorkload, Life, Lineage, Replacement, View, WatchScope,
};
use serde::de::DeserializeOwned;
use tokio::time::MissedTickBehavior;

use crate::client::{Session, plain};
use crate::node::Kubernetes;
use crate::replacements::{OwnedPods, owned_pods};
use crate::{attachments, cordon, fence_messages, placement, pods, surge, traffic};

/// The objects of a watch, by uid. They are None until the first listing is whole.
pub struct Mirror<K> {
    pub objects: Option<BTreeMap<String, K>>,
    listing: BTreeMap<String, K>,
}

/// What was last asked for.
#[derive(Default)]
struct Polled {
    pods_by_owner: BTreeMap<Lineage, Option<OwnedPods>>,
    /// Claims that have left the node's status, and whether their attachment still exists.
    detaching: BTreeMap<Claim, bool>,
}

impl<K> Default for Mirror<K> {
    fn default() -> Self {
        Self { objects: None, listing: BTreeMap::new() }
    }
}

impl<K: Resource> Mirror<K> {
    /// Returns the last state of an object that was seen to be deleted.
    pub fn take(&mut self, event: Event<K>) -> Option<K> {
        let uid = |object: &K| object.uid().unwrap_or_default();
        match (event, &mut self.objects) {
            (Event::Init, _) => *self = Self::default(),
            (Event::InitApply(object), _) => drop(self.listing.insert(uid(&object), object)),
            (Event::InitDone, _) => self.objects = Some(std::mem::take(&mut self.listing)),
            (Event::Apply(object), Some(objects)) => drop(objects.insert(uid(&object), object)),
            (Event::Delete(object), Some(objects)) => {
                return objects.remove(&uid(&object)).and(Some(object));
            }
            (Event::Apply(_) | Event::Delete(_), None) => {}
        }
        None
    }
}

/// A watch that has been silent for a little over `seconds` is made anew.
pub fn follow<K>(
    api: Api<K>,
    fields: &str,
    seconds: u32,
) -> impl Stream<Item = Result<Event<K>>> + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let config = watcher::Config::default().fields(fields).timeout(seconds);
    watcher::watcher(api, config).filter_map(async |event| match event {
        Ok(event) => Some(Ok(event)),
        // Its history is gone, and a new listing follows.
        Err(watcher::Error::WatchError(status)) if status.code == 410 => None,
        Err(
            watcher::Error::InitialListFailed(error)
            | watcher::Error::WatchStartFailed(error)
            | watcher::Error::WatchFailed(error),
        ) => Some(Err(plain(error))),
        Err(error) => Some(Err(error.into())),
    })
}

impl Kubernetes {
    pub async fn watch(
        &self,
        watch_scope: &WatchScope,
        reporter: &mut Reporter,
    ) -> Result<Infallible> {
        let root = self.root().await;
        reporter.tell(ClusterEvent::Root(root.as_path().into())).await;
        let Err(error) = self.follow(watch_scope, &root, reporter).await;
        self.end_session().await;
        Err(error)
    }

    async fn follow(
        &self,
        watch_scope: &WatchScope,
        root: &Path,
        reporter: &mut Reporter,
    ) -> Result<Infallible> {
        let session = self.session().await?;
        let (name, seconds) = (&session.node, if watch_scope.draining { 5 } else { 60 });
        let mut node_events =
            pin!(follow(session.nodes(), &format!("metadata.name={name}"), seconds));
        let mut pod_events = pin!(follow(
            Api::<Pod>::all(session.client.clone()),
            &format!("spec.nodeName={name}"),
            seconds
        ));
        let (mut nodes, mut pods) = (Mirror::<Node>::default(), Mirror::<Pod>::default());
        // A watch that is cut off hangs without an error, so a request has to show that it is.
        let mut poll =
            tokio::time::interval(Duration::from_secs(if watch_scope.draining { 1 } else { 300 }));
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut polled, mut was_unready) = (Polled::default(), false);
        loop {
            let mut is_due = false;
            tokio::select! {
                biased;
                Some(event) = node_events.next() => drop(nodes.take(event?)),
                Some(event) = pod_events.next() => drop(pods.take(event?)),
                _ = poll.tick() => {
                    crate::client::ask(session.nodes().get_metadata(name)).await?;
                    is_due = true;
                }
            }
            let (Some(nodes), Some(pods)) = (&nodes.objects, &pods.objects) else { continue };
            let node = nodes
                .values()
                .next()
                .with_context(|| format!("there is no node {}", Text::new(name)))?;
            let request = fence_messages::unanswered(node);
            if *self.fence_request.borrow() != request {
                self.fence_request.send_replace(request);
            }
            let mut view = View {
                round: watch_scope.round,
                schedulable: cordon::is_schedulable(node),
                mark: cordon::mark(node, &self.boot_id),
                excluded: traffic::excluded(node),
                warnings: pods
                    .values()
                    .flat_map(|pod| {
                        pods::exposure(pod).1.into_iter().chain(surge::setting(pod).err())
                    })
                    .collect(),
                agent_silent: cordon::is_silent(node),
                unready: cordon::unready(node, &self.boot_id),
                workloads: pods.values().map(|pod| pods::workload(pod, &self.config)).collect(),
                attachments: attachments::of_node(node, self.config.wait_for_detach),
                ..View::default()
            };
            // kubelet may have been started since, or started again with another root.
            let has_started = std::mem::replace(&mut was_unready, view.unready.is_some())
                && view.unready.is_none();
            if (has_started || is_due && !watch_scope.draining) && self.root().await != root {
                bail!(StartOver);
            }
            if is_due {
                polled.pods_by_owner.retain(|_, owned_pods| owned_pods.is_none());
                polled.detaching.retain(|_, exists| !*exists);
            }
            if watch_scope.draining {
                self.add_volumes(&mut view, node, pods, &session).await;
            }
            polled.add_replacements(&mut view.workloads, watch_scope, &session).await?;
            add_finalizers(&mut view.workloads, pods);
            if self.config.wait_for_detach {
                polled.add_detaching(&mut view.attachments, watch_scope, &session).await?;
            }
            // However long that took, the watches get their turn before the next time.
            if is_due {
                poll.reset();
            }
            reporter.tell(ClusterEvent::View(Box::new(view))).await;
        }
    }

    /// Adds what the pods' volumes tell: which pods cannot move, and which late ones use an attachment.
    async fn add_volumes(
        &self,
        view: &mut View,
        node: &Node,
        pods: &BTreeMap<String, Pod>,
        session: &Session,
    ) {
        let mut known = self.volumes.lock().await;
        known.retain(|uid, _| pods.contains_key(uid));
        let unknown: Vec<(&String, &Pod)> =
            pods.iter().filter(|(uid, _)| !known.contains_key(*uid)).collect();
        let read =
            join_all(unknown.iter().map(|(_, pod)| placement::volumes(&session.client, pod))).await;
        // One that could not be read is read again for the next view.
        known.extend(
            unknown
                .into_iter()
                .zip(read)
                .filter_map(|((uid, _), it)| Some((uid.clone(), it.ok()?))),
        );
        for ((uid, pod), workload) in pods.iter().zip(&mut view.workloads) {
            let Some(volumes) = known.get(uid) else { continue };
            let is_replaced = pods::controller(pod).is_some() && !workload.stays;
            workload.pinned = placement::pinned(pod, volumes, node).filter(|_| is_replaced);
            for claim in attachments::claims(volumes).filter(|_| workload.stage.is_late()) {
                let own = view.attachments.iter_mut().filter(|it| it.claim.is(&claim));
                own.for_each(|it| it.workloads.push(workload.id.clone()));
            }
        }
    }
}

fn add_finalizers(workloads: &mut [ClusterWorkload], pods: &BTreeMap<String, Pod>) {
    for workload in workloads.iter_mut().filter(|it| it.life == Life::Ended && it.lineage.is_some())
    {
        if let Some(problem) = pods.get(workload.id.as_str()).and_then(pods::finalizer_problem) {
            workload.replacement = Replacement::Unplaceable(problem);
        }
    }
}

impl Polled {
    async fn add_replacements(
        &mut self,
        workloads: &mut Vec<ClusterWorkload>,
        watch_scope: &WatchScope,
        session: &Session,
    ) -> Result<()> {
        let listed: BTreeSet<Text> = workloads.iter().map(|it| it.id.clone()).collect();
        workloads
            .extend(watch_scope.workloads.iter().filter(|it| !listed.contains(&it.id)).cloned());
        let mut left: BTreeMap<Lineage, usize> = BTreeMap::new();
        for workload in
            workloads.iter_mut().filter(|it| it.life != Life::Running && watch_scope.draining)
        {
            let Some(lineage) = &workload.lineage else { continue };
            if !self.pods_by_owner.contains_key(lineage) {
                self.pods_by_owner.insert(lineage.clone(), owned_pods(session, lineage).await?);
            }
            let Some(Some(owned_pods)) = self.pods_by_owner.get(lineage) else { continue };
            let nth = left.entry(lineage.clone()).and_modify(|it| *it += 1).or_default();
            let name = workload.name.as_str().rsplit('/').next().unwrap_or_default();
            // What was read a moment ago may be from before this pod's eviction.
            let is_behind = owned_pods.pods.iter().any(|pod| {
                pod.uid().as_deref() == Some(workload.id.as_str())
                    && pod.metadata.deletion_timestamp.is_none()
            });
            workload.replacement = match is_behind {
                true => Replacement::Awaited("has yet to be made".to_owned()),
                false => owned_pods.replacement(lineage, name, *nth, &session.node),
            };
        }
        Ok(())
    }

    async fn add_detaching(
        &mut self,
        attachments: &mut Vec<Attachment>,
        watch_scope: &WatchScope,
        session: &Session,
    ) -> Result<()> {
        for claim in &watch_scope.claims {
            if attachments.iter().any(|it| it.claim.is(claim)) {
                self.detaching.remove(claim);
                continue;
            }
            if !self.detaching.contains_key(claim) {
                self.detaching.insert(claim.clone(), attachments::exists(session, claim).await?);
            }
            let attached = self.detaching.get(claim) == Some(&true);
            attachments.push(Attachment {
                claim: claim.clone(),
                in_use: false,
                attached,
                workloads: Vec::new(),
            });
        }
        Ok(())
    }
}
