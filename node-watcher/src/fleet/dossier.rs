//! What the controller keeps on a node, where the node cannot write.

use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::platform::Member;
use crate::config::ControllerConfig;
use crate::facts::Record;
use crate::facts::verify::{self, Enrolled};
use crate::model::claim::Claim;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dossier {
    pub version: u32,
    pub name: String,
    pub instance: String,
    pub boot: Option<String>,
    /// The key that has to sign its next fact.
    pub key: Option<String>,
    pub former_keys: Vec<String>,
    /// The highest number that has been seen under its keys.
    pub seq: u64,
    /// Its newest fact, if that verifies.
    pub fact: Option<Record>,
    /// Why what it has published is not believed.
    pub distrust: Option<String>,
    /// A checksum of what that was.
    pub digest: String,
    pub deleted: Option<Deletion>,
    pub order: Option<Order>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deletion {
    pub at: SystemTime,
    pub in_use: Vec<Claim>,
    /// Nothing of it is left to free.
    pub settled: bool,
}

/// What was true when the node was marked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub boot: Option<String>,
    /// The final fact that it rests on. None means that it rests on the power command.
    pub seq: Option<u64>,
    pub attachments: Vec<String>,
}

pub fn enrolled(config: &ControllerConfig) -> Result<Enrolled> {
    let Some(file) = &config.keys_file else { return Ok(Vec::new()) };
    let text =
        std::fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
    verify::enrolled(&text).map_err(|error| anyhow!("{}: {error}", file.display()))
}

impl Dossier {
    pub fn new() -> Self {
        let (name, instance, digest, former_keys) = Default::default();
        let (boot, key, fact, distrust, deleted, order) = Default::default();
        Self {
            version: 1,
            name,
            instance,
            boot,
            key,
            former_keys,
            seq: 0,
            fact,
            distrust,
            digest,
            deleted,
            order,
        }
    }

    /// One that cannot be read stops the controller: without it, any key would be a first one.
    pub fn parse(text: &str) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_str(text)?;
        anyhow::ensure!(value["version"] == 1, "its format is newer than this program");
        Ok(serde_json::from_value(value)?)
    }

    pub fn take(&mut self, member: &Member, enrolled: &Enrolled, first_use: bool) {
        self.name.clone_from(&member.name);
        self.instance.clone_from(&member.instance);
        self.boot.clone_from(&member.boot);
        let listed = enrolled.iter().filter(|(node, _)| node.as_str() == member.name);
        let listed: Vec<&str> = listed.map(|(_, key)| key.as_str()).collect();
        let looked_at = format!("{first_use} {listed:?} {}", member.facts);
        let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, looked_at.as_bytes()));
        if std::mem::replace(&mut self.digest, digest) == self.digest {
            return;
        }
        match self.verify(&member.facts, &listed, first_use) {
            Ok(fact) => (self.fact, self.distrust) = (fact, None),
            Err(reason) => (self.fact, self.distrust) = (None, Some(reason.to_owned())),
        }
    }

    fn verify(
        &mut self,
        text: &str,
        listed: &[&str],
        first_use: bool,
    ) -> Result<Option<Record>, &'static str> {
        let facts: Result<Vec<Record>, _> = text.lines().map(serde_json::from_str).collect();
        let facts = facts.map_err(|_| "its fact cannot be read")?;
        let Some(newest) = facts.last() else { return Ok(None) };
        if !facts.iter().all(Record::is_signed) {
            return Err("its fact has a bad signature");
        }
        // A key that has been replaced signs nothing after the fact that replaces it.
        let leads_to_newest = |start: &str| {
            let earlier = facts.iter().filter(|fact| fact.seq < newest.seq);
            let key = earlier
                .fold(start, |key, fact| if fact.key == key { fact.next_key() } else { key });
            key == newest.key || self.fact.as_ref() == Some(newest) && start == newest.next_key()
        };
        let continues = self.key.as_deref().is_some_and(leads_to_newest);
        // The operator's list is the last word on the nodes that it names.
        let is_trusted = match listed {
            [] => first_use && (continues || self.key.is_none()),
            keys => keys.iter().any(|key| leads_to_newest(key)),
        };
        if !is_trusted {
            return Err("its fact is signed by a key that is not enrolled");
        }
        if newest.seq < self.seq && (continues || self.former_keys.contains(&newest.key)) {
            return Err("its fact is older than one that it has published before");
        }
        let key = newest.next_key().to_owned();
        self.former_keys.extend(self.key.replace(key.clone()).filter(|former| *former != key));
        self.seq = newest.seq;
        Ok(Some(newest.clone()))
    }

    /// The node as it was last known.
    pub fn member(&self, id: &str) -> Member {
        Member {
            id: id.to_owned(),
            name: self.name.clone(),
            instance: self.instance.clone(),
            boot: self.boot.clone(),
            in_use: self.deleted.iter().flat_map(|it| it.in_use.clone()).collect(),
            deleted: true,
            ..Member::default()
        }
    }
}
