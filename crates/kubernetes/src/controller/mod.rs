//! The controller on Kubernetes: taints on nodes, and a ConfigMap on each.

mod fence;
mod lease;
mod stand_in;
mod taints;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::claim::Claim;
use facts::text::one_line;
use fleet::member::{LeftoverAttachments, Level, Member};
use fleet::node_record::NodeRecord;
use fleet::platform::Platform;
use fleet::surge::Ending;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::runtime::watcher::Event;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::attachments::{attachment_name, claim_of};
use crate::client::{MANAGER, ask, connect, pods_on};
use crate::config::KubernetesConfig;
use crate::cordon;
use crate::events::{Reason, post};
use crate::fence_messages::node_leases;
use crate::pods::{belongs_to_node, is_finished};
use crate::publish::{FACT, ROTATIONS, SHUTTING_DOWN};
use crate::surge::{self, controller::NodeRequests};
use crate::watch::{Mirror, follow};

pub(crate) use taints::has_ours as has_our_taints;

const NODE_RECORD: &str = "node-watcher/dossier";
const CONTROL_PLANE: [&str; 3] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "node-role.kubernetes.io/etcd",
];
/// Changes gather for this long.
const PASS: Duration = Duration::from_secs(1);
/// How often pods are listed while no node asks for a surge.
const LOOK_FOR_SURGES: Duration = Duration::from_secs(300);

pub struct KubernetesController {
    client: Client,
    namespace: String,
    /// Only then are the nodes' Leases watched.
    is_fencing: bool,
    election: Mutex<lease::Election>,
    watches: Mutex<Watches>,
    no_surge_since: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Watches {
    changes: Option<LocalBoxStream<'static, Result<Change>>>,
    nodes: Mirror<Node>,
    attachments: Mirror<VolumeAttachment>,
    leases: Mirror<Lease>,
}

enum Change {
    Node(Box<Event<Node>>),
    Attachment(Box<Event<VolumeAttachment>>),
    Lease(Box<Event<Lease>>),
}

impl KubernetesController {
    pub async fn open(
        config: &KubernetesConfig,
        namespace: Option<&str>,
        is_fencing: bool,
    ) -> Result<Self> {
        let client = connect(config.kubeconfig.clone()).await?;
        let namespace = namespace.unwrap_or(client.default_namespace()).to_owned();
        Ok(Self::new(client, &namespace, is_fencing))
    }

    pub(crate) fn new(client: Client, namespace: &str, is_fencing: bool) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            is_fencing,
            election: Mutex::default(),
            watches: Mutex::default(),
            no_surge_since: Mutex::default(),
        }
    }

    fn maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    async fn attachments_of(&self, node: &str) -> Vec<VolumeAttachment> {
        let watches = self.watches.lock().await;
        let all = watches.attachments.objects.iter().flat_map(BTreeMap::values);
        all.filter(|it| it.spec.node_name == node).cloned().collect()
    }
}

fn member(node: &Node, deleted: bool) -> Member {
    let status = node.status.clone().unwrap_or_default();
    let info = status.node_info.unwrap_or_default();
    let provider = node.spec.as_ref().and_then(|spec| spec.provider_id.clone());
    let published = |name: &str| node.annotations().get(name).map_or("", String::as_str);
    // A volume that is no CSI volume matches nothing in a fact, and so counts as not proven gone.
    let claim = |name: &String| claim_of(name).unwrap_or_default();
    Member {
        id: node.uid().unwrap_or_default(),
        name: node.name_any(),
        instance: provider.unwrap_or(info.system_uuid.clone()),
        machine: info.system_uuid,
        up: !deleted && cordon::is_ready(node),
        boot: Some(info.boot_id.replace('-', "")),
        facts: match published(FACT) {
            "" => String::new(),
            fact => format!("{}{fact}", published(ROTATIONS)),
        },
        in_use: status.volumes_in_use.iter().flatten().map(claim).collect(),
        level: taints::level(node),
        has_our_mark: taints::has_ours(node),
        deleted,
        version: node.resource_version().unwrap_or_default(),
        heartbeat: None,
        zone: node.labels().get("topology.kubernetes.io/zone").cloned().unwrap_or_default(),
        is_control_plane: CONTROL_PLANE.iter().any(|it| node.labels().contains_key(*it)),
        other_servers: Default::default(),
        is_excluded_from_fencing: node.labels().contains_key("node-watcher/no-fence"),
        is_shutting_down: (status.conditions.iter().flatten())
            .any(|it| it.type_ == SHUTTING_DOWN && it.status == "True"),
    }
}

impl Platform for KubernetesController {
    async fn lead(&self, candidate: &str) -> Result<bool> {
        self.election
            .lock()
            .await
            .run(&Api::namespaced(self.client.clone(), &self.namespace), candidate)
            .await
    }

    async fn node_records(&self) -> Result<BTreeMap<String, Result<NodeRecord>>> {
        let read = |map: ConfigMap| {
            let text =
                map.data.as_ref().and_then(|it| it.get("dossier")).map_or("", String::as_str);
            let node_record =
                NodeRecord::parse(text).with_context(|| format!("ConfigMap {}", map.name_any()));
            (map.labels().get(NODE_RECORD).cloned().unwrap_or_default(), node_record)
        };
        Ok(ask(self.maps().list(&ListParams::default().labels(NODE_RECORD)))
            .await?
            .into_iter()
            .map(read)
            .collect())
    }

    async fn store(&self, id: &str, node_record: Option<&NodeRecord>) -> Result<()> {
        let name = format!("node-{id}");
        let Some(node_record) = node_record else {
            return ask(self.maps().delete_opt(&name, &DeleteParams::default())).await.map(drop);
        };
        let map = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name, "labels": { NODE_RECORD: id } },
            "data": { "node": node_record.name, "dossier": serde_json::to_string(node_record)? },
        });
        ask(self.maps().patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(map)))
            .await
            .map(drop)
    }

    async fn members(&self) -> Result<Vec<Member>> {
        let (members, stand_ins) = {
            let Watches { changes, nodes, attachments, leases } = &mut *self.watches.lock().await;
            let changes = changes.get_or_insert_with(|| {
                let nodes =
                    follow(self.nodes(), "", 30).map(|it| it.map(|it| Change::Node(it.into())));
                let attachments = follow(Api::all(self.client.clone()), "", 30);
                let attachments = attachments.map(|it| it.map(|it| Change::Attachment(it.into())));
                let leases = self.is_fencing.then(|| follow(node_leases(&self.client), "", 30));
                let leases =
                    stream::iter(leases).flatten().map(|it| it.map(|it| Change::Lease(it.into())));
                stream::select(stream::select(nodes, attachments), leases).boxed_local()
            });
            let mut deleted = Vec::new();
            let end = Instant::now() + PASS;
            loop {
                let is_whole = nodes.objects.is_some()
                    && attachments.objects.is_some()
                    && (leases.objects.is_some() || !self.is_fencing);
                tokio::select! {
                    biased;
                    change = changes.next() => match change.context("the watch has ended")?? {
                        Change::Node(event) => deleted.extend(nodes.take(*event)),
                        Change::Attachment(event) => drop(attachments.take(*event)),
                        Change::Lease(event) => drop(leases.take(*event)),
                    },
                    () = tokio::time::sleep_until(end), if is_whole => break,
                }
            }
            let listed = nodes.objects.iter().flat_map(BTreeMap::values);
            let (stand_ins, real): (Vec<&Node>, Vec<&Node>) =
                listed.partition(|it| taints::is_stand_in(it));
            let deleted =
                deleted.iter().filter(|it| !taints::is_stand_in(it)).map(|it| member(it, true));
            let leases = leases.objects.iter().flat_map(BTreeMap::values);
            let leases: BTreeMap<&Option<String>, &Lease> =
                leases.map(|it| (&it.metadata.name, it)).collect();
            let listed = |node: &Node| {
                let heartbeat = fence::heartbeat(node, leases.get(&node.metadata.name).copied());
                Member { heartbeat: heartbeat.filter(|_| self.is_fencing), ..member(node, false) }
            };
            let members: Vec<Member> = real.into_iter().map(listed).chain(deleted).collect();
            (members, stand_ins.into_iter().cloned().collect::<Vec<Node>>())
        };
        if self.election.lock().await.is_won() {
            for node in stand_ins {
                if let Err(error) = self.dismiss_if_done(&node).await {
                    tracing::warn!(
                        "The stand-in {} cannot be deleted: {}",
                        node.name_any(),
                        one_line(error)
                    );
                }
            }
        }
        Ok(members)
    }

    async fn leftovers(&self, member: &Member) -> Result<LeftoverAttachments> {
        let attachments = self.attachments_of(&member.name).await;
        let moves = |pod: &Pod| !belongs_to_node(pod) && !is_finished(pod);
        let pods = pods_on(&self.client, &member.name).await?;
        let has_work = !attachments.is_empty() || !member.deleted && pods.iter().any(moves);
        let leases = node_leases(&self.client);
        let renewed = ask(leases.get_opt(&member.name)).await?.and_then(|it| it.spec?.renew_time);
        Ok(LeftoverAttachments {
            has_work,
            // A deleted node's pods are collected only while it has no stand-in.
            too_soon: member.deleted && !pods.is_empty(),
            attachments: attachments.iter().filter_map(ResourceExt::uid).collect(),
            in_use: Vec::new(),
            started_at: None,
            alive_at: renewed.map(|it| it.0.into()),
        })
    }

    async fn set_level(&self, member: &Member, level: Level, why: &str) -> Result<()> {
        let reason = match (level, member.deleted) {
            (Level::Freed, true) => return self.stand_in_for(member).await,
            (_, true) => return Ok(()),
            (Level::None, _) => Reason::Normal("TaintsRemoved"),
            (Level::ShutDown, _) => Reason::Normal("TaintedShutdown"),
            (Level::Freed, _) => Reason::Warning("TaintedOutOfService"),
        };
        taints::set(&self.nodes(), member, level).await?;
        post(&self.client, &member.name, reason, why).await;
        Ok(())
    }

    async fn is_cleared(&self, member: &Member, old: &[String]) -> Result<bool> {
        // A pod that tolerates the taint keeps its attachment, which would otherwise keep the taint for ever.
        let is_wanted = |attachment: &VolumeAttachment| {
            let is_it =
                |claim: &Claim| attachment_name(claim, &member.name) == attachment.metadata.name;
            member.up
                && attachment.metadata.deletion_timestamp.is_none()
                && member.in_use.iter().any(is_it)
        };
        let is_old = |it: &VolumeAttachment| it.uid().is_some_and(|uid| old.contains(&uid));
        let left: Vec<VolumeAttachment> =
            self.attachments_of(&member.name).await.into_iter().filter(is_old).collect();
        if left.is_empty() || !left.iter().all(is_wanted) {
            return Ok(left.is_empty());
        }
        Ok(pods_on(&self.client, &member.name)
            .await?
            .iter()
            .all(|pod| pod.metadata.deletion_timestamp.is_none()))
    }

    async fn tend_surges(&self) -> Result<Vec<Ending>> {
        tokio::time::sleep(PASS / 4).await;
        let requests = match &self.watches.lock().await.nodes.objects {
            Some(nodes) => NodeRequests::of(nodes.values()),
            None => return Ok(Vec::new()),
        };
        let mut idle_since = self.no_surge_since.lock().await;
        if requests.is_empty() && idle_since.is_some_and(|it| it.elapsed() < LOOK_FOR_SURGES) {
            return Ok(Vec::new());
        }
        *idle_since = None;
        let (endings, is_any_surging) = surge::controller::pass(&self.client, &requests).await?;
        *idle_since = (!is_any_surging).then(Instant::now);
        Ok(endings)
    }

    async fn warn(&self, member: &Member, reason: &'static str, message: &str) {
        post(&self.client, &member.name, Reason::Warning(reason), message).await;
    }
}
