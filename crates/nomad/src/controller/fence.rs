//! Fencing on Nomad. A node is silent from when the servers call it down or disconnected.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use fleet::fence::messages::{Answer, Request};
use fleet::fence::platform::FencePlatform;
use fleet::fence::record::{Fence, Fences, Step, Volume};
use fleet::member::Member;
use serde_json::{Value, json};

use super::{NomadController, OWN, text};
use crate::api::{Api, Route, optional};
use crate::fence_messages::{self, ANSWERS, REQUESTS};
use crate::records::Allocation;

/// Whether it could run on another node, and is the only writer of a CSI volume.
fn is_single_writer(allocation: &Allocation) -> bool {
    let mut requests = allocation.group().into_iter().flat_map(|group| group.volumes.values());
    !matches!(allocation.job.kind.as_str(), "system" | "sysbatch")
        && requests.any(|it| {
            it.kind == "csi" && !it.read_only && it.access_mode != "multi-node-multi-writer"
        })
}

impl NomadController {
    /// The allocations that have a claim to write each of the fence's volumes.
    async fn writers(&self, fence: &Fence) -> Result<Vec<Vec<Value>>> {
        let (api, mut writers) = (Api::open(&self.config).await?, Vec::new());
        for Volume { namespace, name, .. } in &fence.volumes {
            let route = Route::to(&["volume", "csi", name]).within(namespace);
            let volume = optional(api.get::<Value>(route).await)?.unwrap_or_default();
            let has_claim = |it: &&Value| volume["WriteAllocs"].get(text(&it["ID"])).is_some();
            let listed = volume["Allocations"].as_array().into_iter().flatten();
            writers.push(listed.filter(has_claim).cloned().collect());
        }
        Ok(writers)
    }
}

impl FencePlatform for NomadController {
    async fn fences(&self) -> Result<(Fences, String)> {
        let stored = Api::open(&self.config).await?.read(&format!("{OWN}/fences")).await?;
        let version = stored["ModifyIndex"].as_u64().unwrap_or(0);
        Ok((Fences::parse(stored["Items"]["fences"].as_str())?, version.to_string()))
    }

    async fn store_fences(&self, fences: &Fences, version: &str) -> Result<String> {
        let api = Api::open(&self.config).await?;
        let route = api.variable(&format!("{OWN}/fences")).with("cas", version);
        let items = json!({ "Items": { "fences": serde_json::to_string(fences)? } });
        Ok(api.put::<Value>(route, items).await?["ModifyIndex"].to_string())
    }

    async fn read_again(&self, member: &Member) -> Result<Member> {
        let api = Api::open(&self.config).await?;
        self.member(&api, &member.id).await?.context("it has been purged")
    }

    async fn movable_volumes(&self, member: &Member) -> Result<Vec<Volume>> {
        let records = Self::records(&Api::open(&self.config).await?, &member.id).await?;
        let writers: Vec<&Allocation> =
            records.allocations.iter().filter(|it| is_single_writer(it)).collect();
        let is_written = |id: &str| writers.iter().any(|it| it.id == id);
        let attachments = records.attachments().into_iter();
        let written =
            attachments.filter(|it| it.workloads.iter().any(|id| is_written(id.as_str())));
        let volume = |claim: facts::claim::Claim| {
            let (namespace, name) = (claim.namespace.as_ref()?, claim.volume.as_ref()?);
            Some(Volume { namespace: namespace.as_str().into(), name: name.as_str().into(), claim })
        };
        Ok(written.filter_map(|it| volume(it.claim)).collect())
    }

    async fn ask_daemon(&self, member: &Member, request: Option<&Request>) -> Result<()> {
        let api = Api::open(&self.config).await?;
        match request {
            Some(request) => fence_messages::write(&api, REQUESTS, &member.id, request).await,
            None => {
                api.delete(api.variable(&format!("{REQUESTS}{}", member.id))).await?;
                api.delete(api.variable(&format!("{ANSWERS}{}", member.id))).await
            }
        }
    }

    async fn daemons_answer(&self, member: &Member) -> Result<Option<Answer>> {
        fence_messages::read(&Api::open(&self.config).await?, ANSWERS, &member.id).await
    }

    /// The purge that frees a node has ended its allocations too.
    async fn remove_workloads(&self, _: &Fence) -> Result<()> {
        Ok(())
    }

    async fn is_detached(&self, fence: &Fence) -> Result<bool> {
        let writers = self.writers(fence).await?;
        Ok(writers.iter().flatten().all(|it| it["NodeID"] != fence.machine.id.as_str()))
    }

    async fn running_elsewhere(&self, fence: &Fence) -> Result<Option<Vec<String>>> {
        let is_it = |it: &&Value| {
            it["ClientStatus"] == "running" && it["NodeID"] != fence.machine.id.as_str()
        };
        let node =
            |writers: &Vec<Value>| Some(text(&writers.iter().find(is_it)?["NodeName"]).to_owned());
        let nodes: Option<BTreeSet<String>> = self.writers(fence).await?.iter().map(node).collect();
        Ok(nodes.map(Vec::from_iter))
    }

    /// Nomad takes no events from outside.
    async fn announce(&self, _: &str, _: Step, _: &str) {}
}
