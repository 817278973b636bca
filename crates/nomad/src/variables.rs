//! The node's latest facts, as one Nomad Variable.
//!
//! It is written whole, so a reader never sees a fact without those that have followed it.

use std::io;

use anyhow::{Result, ensure};
use facts::{Record, rotations};
use serde_json::{Map, Value, json};

use crate::api::{Api, Route, optional};
use crate::identity::Identity;
use crate::node::Nomad;

/// Nomad allows 64 KiB of keys and values.
const ROOM: usize = 56 * 1024;

impl Nomad {
    /// `facts` ends with the newest.
    pub async fn publish(&self, facts: &[Record]) -> Result<()> {
        let (local, identity) = self.open().await?;
        let Err(error) = Self::write_facts(&local, &identity, facts).await else { return Ok(()) };
        // A final fact and its retraction matter most when the agent has been stopped.
        for endpoint in
            self.servers(&local.endpoint, &identity).into_iter().filter(|_| error.is::<io::Error>())
        {
            let api = tokio::task::spawn_blocking(|| Api::at(endpoint)).await??;
            if Self::write_facts(&api, &identity, facts).await.is_ok() {
                return Ok(());
            }
        }
        Err(error)
    }

    async fn write_facts(api: &Api, identity: &Identity, facts: &[Record]) -> Result<()> {
        let Some(newest) = facts.last() else { return Ok(()) };
        let route = |more: &[&str]| {
            let path = [&["var", "node-watcher", "facts", &identity.node], more].concat();
            Route::to(&path).within(&api.endpoint.namespace)
        };
        let before = optional(api.get::<Value>(route(&[])).await)?.unwrap_or_default();
        let seq = before["Items"]["seq"].as_str().and_then(|it| it.parse::<u64>().ok());
        if before["Items"]["key"] == newest.key.as_str() {
            ensure!(
                seq <= Some(newest.seq),
                "Nomad has later facts under this key than the log has"
            );
            if seq == Some(newest.seq) {
                return Ok(());
            }
        }
        let (mut items, rest) = window(facts);
        for (number, part) in rest.iter().enumerate() {
            let route = route(&[&(number + 1).to_string()]);
            let before = optional(api.get::<Value>(route.clone()).await)?.unwrap_or_default();
            let items = json!({ "seq": newest.seq.to_string(), "facts": part });
            replace(api, route, &before, items).await?;
        }
        items.insert("rotations".into(), rotations(facts).into());
        items.insert("seq".into(), newest.seq.to_string().into());
        items.insert("key".into(), newest.key.clone().into());
        replace(api, route(&[]), &before, items.into()).await
    }
}

async fn replace(api: &Api, route: Route, before: &Value, items: Value) -> Result<()> {
    let route = route.with("cas", before["ModifyIndex"].as_u64().unwrap_or(0));
    api.put::<Value>(route, json!({ "Items": items })).await.map(drop)
}

/// The latest facts that fit. If the newest alone does not, the rest of it comes in further parts.
pub(crate) fn window(facts: &[Record]) -> (Map<String, Value>, Vec<String>) {
    let mut text = String::new();
    for line in facts.iter().rev().map(Record::to_line) {
        if !text.is_empty() && text.len() + line.len() > ROOM {
            break;
        }
        text.insert_str(0, &line);
    }
    let (mut parts, mut rest) = (Vec::new(), text.as_str());
    while !rest.is_empty() {
        let (part, more) = rest.split_at(rest.floor_char_boundary(ROOM));
        parts.push(part.to_owned());
        rest = more;
    }
    let mut items = Map::new();
    if parts.len() > 1 {
        items.insert("more".into(), (parts.len() - 1).to_string().into());
    }
    items.insert("facts".into(), parts.drain(..parts.len().min(1)).collect::<String>().into());
    (items, parts)
}
