//! The controller on Nomad: it detaches the CSI claims of nodes that are down.

mod fence;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::claim::Claim;
use facts::{Record, last_word};
use fleet::member::{LeftoverAttachments, Level, Member, Servers};
use fleet::node_record::NodeRecord;
use fleet::platform::Platform;
use fleet::surge::Ending;
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::api::{Api, Route, has_status, optional};
use crate::config::NomadConfig;
use crate::records::Allocation;
use crate::view::Records;
use crate::{fence_messages, rpc, surge};

/// The nodes' own policy can write nothing below it.
const OWN: &str = "node-watcher-controller";
const INSTANCE: [&str; 4] = [
    "/Meta/instance_id",
    "/Attributes/unique.platform.aws.instance-id",
    "/Attributes/unique.platform.gce.id",
    "/Attributes/unique.platform.azure.id",
];

pub struct NomadController {
    config: NomadConfig,
    is_fencing: bool,
    lock: Mutex<Option<Value>>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// What the list of nodes is blocked on.
    index: u64,
    /// Each node, with the indexes of itself and of its Variable when they were read.
    members: BTreeMap<String, ((Value, Value), Member)>,
}

impl NomadController {
    pub fn new(config: &NomadConfig, is_fencing: bool) -> Self {
        Self { config: config.clone(), is_fencing, lock: Mutex::default(), seen: Mutex::default() }
    }

    async fn member(&self, api: &Api, id: &str) -> Result<Option<Member>> {
        let Some(node) = optional(api.get::<Value>(Route::to(&["node", id])).await)? else {
            return Ok(None);
        };
        let instance = INSTANCE.iter().find_map(|at| node.pointer(at)?.as_str());
        let heartbeat = fence_messages::heartbeat(&node);
        Ok(Some(Member {
            id: id.to_owned(),
            name: text(&node["Name"]).to_owned(),
            instance: instance.unwrap_or(id).to_owned(),
            machine: text(&node["Meta"]["system_uuid"]).trim().to_owned(),
            up: heartbeat.is_none(),
            facts: facts(api, id).await?,
            version: node["ModifyIndex"].to_string(),
            heartbeat,
            zone: text(&node["Datacenter"]).to_owned(),
            is_excluded_from_fencing: !node["Meta"]["node_watcher_no_fence"].is_null(),
            ..Member::default()
        }))
    }

    /// Whether each server is alive, by its host name. Each calls itself NAME.REGION.
    async fn servers(api: &Api) -> Result<BTreeMap<String, bool>> {
        let gossip: Value = api.get(Route::to(&["agent", "members"])).await?;
        let suffix = format!(".{}", text(&gossip["ServerRegion"]));
        let listed = gossip["Members"].as_array().into_iter().flatten();
        let staying = listed.filter(|it| it["Status"] != "left");
        let name = |it: &Value| text(&it["Name"]).strip_suffix(&suffix).map(str::to_owned);
        Ok(staying.filter_map(|it| Some((name(it)?, it["Status"] == "alive"))).collect())
    }

    /// The node's allocations, and the volumes that they use.
    async fn records(api: &Api, node: &str) -> Result<Records> {
        let allocations: Option<Vec<Allocation>> =
            api.get(Route::to(&["node", node, "allocations"])).await?;
        let mut records =
            Records { allocations: allocations.unwrap_or_default(), ..Records::default() };
        records.note_claimants();
        for name @ (namespace, id) in &records.claimable_volumes() {
            let volume =
                optional(api.get(Route::to(&["volume", "csi", id]).within(namespace)).await)?;
            records.volumes.insert(name.clone(), volume);
        }
        Ok(records)
    }
}

/// Whether Nomad waits for a silent node's allocation that has a CSI volume.
fn is_awaited(allocation: &Allocation) -> bool {
    allocation.desired_status == "run"
        && allocation.client_status == "unknown"
        && allocation.csi_volumes().next().is_some()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

async fn facts(api: &Api, node: &str) -> Result<String> {
    let read = async |more: &str| {
        anyhow::Ok(api.read(&format!("node-watcher/facts/{node}{more}")).await?["Items"].take())
    };
    let items = read("").await?;
    let mut facts = text(&items["facts"]).to_owned();
    for part in 1..=text(&items["more"]).parse::<u8>().unwrap_or(0) {
        facts += text(&read(&format!("/{part}")).await?["facts"]);
    }
    // What cannot be read is passed on as it is, to be reported.
    let Ok(records) = facts.lines().map(serde_json::from_str).collect::<Result<Vec<Record>, _>>()
    else {
        return Ok(facts);
    };
    Ok(last_word(&records)
        .map(|it| text(&items["rotations"]).to_owned() + &it.to_line())
        .unwrap_or_default())
}

impl Platform for NomadController {
    async fn lead(&self, _: &str) -> Result<bool> {
        let (api, mut lock) = (Api::open(&self.config).await?, self.lock.lock().await);
        let (verb, terms) = match lock.take() {
            Some(held) => ("lock-renew", held),
            None => ("lock-acquire", json!({ "TTL": "15s", "LockDelay": "1s" })),
        };
        match api
            .put::<Value>(
                api.variable(&format!("{OWN}/leader")).with(verb, ""),
                json!({ "Lock": terms }),
            )
            .await
        {
            Err(error) if has_status(&error, StatusCode::CONFLICT) => return Ok(false),
            answer => *lock = Some(answer?["Lock"].take()),
        }
        Ok(true)
    }

    async fn node_records(&self) -> Result<BTreeMap<String, Result<NodeRecord>>> {
        let (api, mut node_records) = (Api::open(&self.config).await?, BTreeMap::new());
        for id in api.variables(&format!("{OWN}/nodes/")).await?.into_keys() {
            let stored: Value = api.get(api.variable(&format!("{OWN}/nodes/{id}"))).await?;
            let node_record = NodeRecord::parse(text(&stored["Items"]["dossier"]))
                .with_context(|| format!("the record of {id}"));
            let node_record = node_record.map(|it| NodeRecord { digest: String::new(), ..it });
            node_records.insert(id, node_record);
        }
        Ok(node_records)
    }

    async fn store(&self, id: &str, node_record: Option<&NodeRecord>) -> Result<()> {
        let api = Api::open(&self.config).await?;
        let route = api.variable(&format!("{OWN}/nodes/{id}"));
        let Some(node_record) = node_record else { return api.delete(route).await };
        // A node's own Variable outlasts the node, and a fact may be too large to be here too.
        let node_record = serde_json::to_string(&NodeRecord { fact: None, ..node_record.clone() })?;
        api.put::<Value>(route, json!({ "Items": { "dossier": node_record } })).await.map(drop)
    }

    async fn members(&self) -> Result<Vec<Member>> {
        let (api, mut seen) = (Api::open(&self.config).await?, self.seen.lock().await);
        tokio::time::sleep(Duration::from_secs(1)).await;
        // A fence takes one step in each pass.
        let has_silent = self.is_fencing && seen.members.values().any(|(_, it)| !it.up);
        let wait = Duration::from_millis(if has_silent {
            1
        } else if self.is_fencing {
            1500
        } else {
            4000
        });
        let route = Route::to(&["nodes"]).after(seen.index, wait);
        let (nodes, index): (Option<Vec<Value>>, u64) = api.watch(route).await?;
        let published = api.variables("node-watcher/facts/").await?;
        let mut members = BTreeMap::new();
        for stub in nodes.into_iter().flatten() {
            let id = text(&stub["ID"]).to_owned();
            let indexes =
                (stub["ModifyIndex"].clone(), published.get(&id).cloned().unwrap_or_default());
            if let Some(known) = seen.members.get(&id).filter(|(before, _)| *before == indexes) {
                members.insert(id, known.clone());
                continue;
            }
            if let Some(member) = self.member(&api, &id).await? {
                members.insert(id, (indexes, member));
            }
        }
        *seen = Seen { index, members };
        let mut members: Vec<Member> = seen.members.values().map(|(_, it)| it.clone()).collect();
        if self.is_fencing && members.iter().any(|it| !it.up) {
            let servers = Self::servers(&api).await?;
            let others =
                servers.iter().filter(|(name, _)| members.iter().all(|it| it.name != **name));
            let running = others.clone().filter(|(_, is_alive)| **is_alive).count();
            let other_servers = Servers { running, all: others.count() };
            for member in &mut members {
                (member.is_control_plane, member.other_servers) =
                    (servers.contains_key(&member.name), other_servers);
            }
        }
        Ok(members)
    }

    async fn leftovers(&self, member: &Member) -> Result<LeftoverAttachments> {
        let api = Api::open(&self.config).await?;
        let records = Self::records(&api, &member.id).await?;
        let attachments = records.attachments();
        let in_use: Vec<_> =
            attachments.into_iter().filter(|it| it.attached).map(|it| it.claim).collect();
        // Nomad knows nothing of boots, but each start of the agent dates its drivers anew.
        let node =
            optional(api.get::<Value>(Route::to(&["node", &member.id])).await)?.unwrap_or_default();
        let drivers = node["Drivers"].as_object().into_iter().flat_map(|it| it.values());
        let started =
            drivers.filter_map(|it| text(&it["UpdateTime"]).parse::<jiff::Timestamp>().ok()).max();
        Ok(LeftoverAttachments {
            has_work: !in_use.is_empty() || records.allocations.iter().any(is_awaited),
            in_use,
            started_at: started.map(Into::into),
            ..LeftoverAttachments::default()
        })
    }

    async fn set_level(&self, member: &Member, level: Level, _: &str) -> Result<()> {
        if level != Level::Freed {
            return Ok(());
        }
        let api = Api::open(&self.config).await?;
        let records = Self::records(&api, &member.id).await?;
        // A detach takes long, and the node may come back meanwhile.
        let ensure_unchanged = async || {
            let node = optional(api.get::<Value>(Route::to(&["node", &member.id])).await)?;
            let is_same =
                node.is_none_or(|it| it["ModifyIndex"].as_u64() == member.version.parse().ok());
            anyhow::ensure!(is_same, "it has changed since it was looked at");
            Ok(())
        };
        // Nomad keeps the claim of an allocation that it still hopes to hear from. A purge would free
        // it with the disk still attached, so the detach comes first.
        let unheard = || {
            records
                .allocations
                .iter()
                .filter(|it| !it.has_ended() && it.csi_volumes().next().is_some())
        };
        for allocation in unheard() {
            for volume in
                allocation.csi_volumes().filter(|it| records.needs_detach(it, &allocation.id))
            {
                ensure_unchanged().await?;
                let advice = "the volume is still attached; if this lasts, detach it at its provider and purge the node";
                rpc::unpublish(&api, &volume, allocation).await.context(advice)?;
            }
        }
        if unheard().next().is_some() {
            // The purge would also cut short the detaches that Nomad makes by itself.
            let left = Self::records(&api, &member.id).await?;
            let is_detaching =
                left.claimants.iter().any(|(volume, id)| left.needs_detach(volume, id));
            anyhow::ensure!(!is_detaching, "it is purged once its volumes are detached");
            ensure_unchanged().await?;
            return api
                .put::<Value>(Route::to(&["node", &member.id, "purge"]), json!({}))
                .await
                .map(drop);
        }
        ensure_unchanged().await?;
        let claimed = records.attachments().into_iter().filter(|it| it.attached);
        for Claim { volume, namespace, .. } in claimed.map(|it| it.claim) {
            let route =
                Route::to(&["volume", "csi", volume.unwrap_or_default().as_str(), "detach"]);
            let route =
                route.within(namespace.unwrap_or_default().as_str()).with("node", &member.id);
            let slow = "the volume is left to the servers' csi_volume_claim_gc_interval";
            api.delete(route).await.context(slow)?;
        }
        Ok(())
    }

    async fn is_cleared(&self, _: &Member, _: &[String]) -> Result<bool> {
        Ok(true)
    }

    async fn tend_surges(&self) -> Result<Vec<Ending>> {
        tokio::time::sleep(Duration::from_secs(3)).await;
        surge::end_abandoned(&Api::open(&self.config).await?).await
    }

    async fn warn(&self, _: &Member, _: &'static str, _: &str) {}
}
