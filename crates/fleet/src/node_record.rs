//! What the controller keeps on a node, where the node cannot write.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use facts::Record;
use facts::claim::Claim;
use facts::drain::Trigger;
use facts::statement::{Statement, Summary};
use facts::verify::{self, Enrolled};
use serde::{Deserialize, Serialize};

use crate::config::ControllerConfig;
use crate::member::{Level, Member};

const FORMAT: u32 = 1;
const MOST_FORMER_KEYS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub version: u32,
    pub name: String,
    pub instance: String,
    /// The machine that was first seen as `instance`.
    pub machine: String,
    /// Another machine is this node now, so the instance's power says nothing of it.
    pub replaced: bool,
    pub boot: Option<String>,
    /// The key that was enrolled, and the one that it has led to.
    pub keys: Option<(String, String)>,
    pub former_keys: Vec<String>,
    /// The highest number that has been seen under its keys.
    pub seq: u64,
    /// Its last word, if that verifies.
    pub fact: Option<Record>,
    /// When that was first seen.
    pub heard: Option<SystemTime>,
    /// The number of a final fact after which the node went on running.
    pub outlived: Option<u64>,
    /// It has said so, verifiably or not, and has not woken or booted since.
    pub suspended: bool,
    /// Why what it has published is not believed.
    pub distrust: Option<String>,
    /// A checksum of what that was.
    pub digest: String,
    pub down_since: Option<SystemTime>,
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
    pub level: Level,
    pub boot: Option<String>,
    /// The final fact that it rests on. None means that it rests on the power command.
    pub seq: Option<u64>,
    pub attachments: Vec<String>,
}

/// An agent that was alive this long after a final fact has outlived that shutdown.
pub const STALE: Duration = Duration::from_secs(300);

/// The summary, if the fact ends a real shutdown.
pub fn shutdown_in(fact: &Record) -> Option<&Summary> {
    match &fact.statement {
        Statement::Final(summary) if summary.trigger != Trigger::Command => Some(summary),
        _ => None,
    }
}

pub fn enrolled(config: &ControllerConfig) -> Result<Enrolled> {
    let Some(file) = &config.keys_file else { return Ok(Vec::new()) };
    let text =
        std::fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
    verify::enrolled(&text).map_err(|error| anyhow!("{}: {error}", file.display()))
}

impl NodeRecord {
    pub fn new() -> Self {
        Self { version: FORMAT, ..Self::default() }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_str(text)?;
        ensure!(value["version"] == FORMAT, "its format is newer than this program");
        Ok(serde_json::from_value(value)?)
    }

    pub fn take(&mut self, member: &Member, enrolled: &Enrolled, first_use: bool, now: SystemTime) {
        if self.instance != member.instance || self.machine.is_empty() {
            self.machine.clone_from(&member.machine);
        }
        self.replaced = self.machine != member.machine;
        self.suspended &= self.boot == member.boot;
        (self.name, self.instance, self.boot) =
            (member.name.clone(), member.instance.clone(), member.boot.clone());
        self.down_since = self.down_since.or(Some(now)).filter(|_| !member.up);
        self.deleted = member.deleted.then(|| Deletion {
            at: now,
            in_use: member.in_use.clone(),
            settled: false,
        });
        self.take_facts(member, enrolled, first_use, now);
        if member.up && self.heard.is_some_and(|heard| heard + STALE < now) {
            self.outlived = self
                .fact
                .as_ref()
                .filter(|it| shutdown_in(it).is_some())
                .map(|it| it.seq)
                .or(self.outlived);
        }
    }

    fn take_facts(
        &mut self,
        member: &Member,
        enrolled: &Enrolled,
        first_use: bool,
        now: SystemTime,
    ) {
        let listed = enrolled.iter().filter(|(node, _)| node.as_str() == member.name);
        let listed: Vec<&str> = listed.map(|(_, key)| key.as_str()).collect();
        let looked_at = format!("{first_use} {listed:?} {}", member.facts);
        let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, looked_at.as_bytes()));
        if std::mem::replace(&mut self.digest, digest) == self.digest {
            return;
        }
        let facts: Result<Vec<Record>, _> =
            member.facts.lines().map(serde_json::from_str).collect();
        let facts = facts.map_err(|_| "its fact cannot be read");
        // It only forbids, so it needs no signature.
        if let Some(newest) = facts.iter().flatten().last() {
            let this_boot = member.boot.as_ref().is_none_or(|boot| *boot == newest.boot_id);
            self.suspended = this_boot && matches!(newest.statement, Statement::Suspended { .. });
        }
        let seq = self.seq;
        (self.fact, self.distrust) =
            match facts.and_then(|facts| self.verify(&facts, &listed, first_use)) {
                Ok(fact) => (fact, None),
                Err(reason) => (None, Some(reason.to_owned())),
            };
        if self.seq != seq {
            self.heard = Some(now);
        }
    }

    fn verify(
        &mut self,
        facts: &[Record],
        listed: &[&str],
        first_use: bool,
    ) -> Result<Option<Record>, &'static str> {
        let Some(newest) = facts.last() else { return Ok(None) };
        if !facts.iter().all(Record::is_signed) {
            return Err("its fact has a bad signature");
        }
        let leads_to_newest = |start: &str| {
            let earlier = facts.iter().filter(|fact| fact.seq < newest.seq);
            earlier.fold(start, |key, fact| if fact.key == key { fact.next_key() } else { key })
                == newest.key
        };
        // The operator's list is the last word on the nodes that it names.
        let is_enrolled =
            |key: &str| if listed.is_empty() { first_use } else { listed.contains(&key) };
        let is_known_rotation = |key: &str| {
            newest.seq == self.seq
                && newest.next_key() == key
                && self.former_keys.contains(&newest.key)
        };
        let chain =
            self.keys.as_ref().filter(|(_, key)| leads_to_newest(key) || is_known_rotation(key));
        if chain.is_some() && newest.seq < self.seq {
            return Err("its fact is older than one that it has published before");
        }
        let first = match chain {
            Some((first, _)) if is_enrolled(first) => Some(first.as_str()),
            None if self.former_keys.contains(&newest.key) => {
                return Err("its fact is signed by a key that has been replaced");
            }
            None if listed.is_empty() && self.keys.is_none() => {
                Some(newest.key.as_str()).filter(|_| first_use)
            }
            _ => listed.iter().copied().find(|key| leads_to_newest(key)),
        };
        let keys = (
            first.ok_or("its fact is signed by a key that is not enrolled")?.to_owned(),
            newest.next_key().to_owned(),
        );
        if chain.is_some() || keys.1 != newest.key {
            let passed = self
                .keys
                .iter()
                .filter(|_| chain.is_some())
                .map(|(_, key)| key)
                .chain([&newest.key]);
            let replaced: Vec<String> = passed
                .filter(|it| **it != keys.1 && !self.former_keys.contains(it))
                .cloned()
                .collect();
            self.former_keys.extend(replaced);
            self.former_keys.drain(..self.former_keys.len().saturating_sub(MOST_FORMER_KEYS));
        }
        (self.keys, self.seq) = (Some(keys), newest.seq);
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

    /// Whether it counts against the cap.
    pub fn is_freed_by_power(&self) -> bool {
        self.order.as_ref().is_some_and(|it| it.level == Level::Freed && it.seq.is_none())
            && !self.deleted.as_ref().is_some_and(|it| it.settled)
    }
}
