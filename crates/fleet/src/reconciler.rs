//! The leader's work. Each pass brings the node records up to date and looks at every node.
//! One node's trouble keeps no other waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use facts::text::{Text, one_line};
use facts::verify::Enrolled;
use futures_util::StreamExt;
use tokio::time::Instant;

use crate::controller::Controller;
use crate::member::{Level, Member};
use crate::node_record::{self, Deletion, NodeRecord};
use crate::platform::Platform;

/// The time between two looks at a node that is down.
const AGAIN: Duration = Duration::from_secs(5);
const KEEP_DELETED: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Reconciler<'a, P> {
    pub controller: &'a Controller,
    pub platform: &'a P,
    pub node_records: BTreeMap<String, NodeRecord>,
    pub held_back: BTreeSet<String>,
    /// Nodes whose node records cannot be read. Without one, any key would pass for the first.
    unreadable: BTreeSet<String>,
    enrolled: Enrolled,
    looked: BTreeMap<String, Instant>,
    /// The last thing that was said of each node.
    said: BTreeMap<String, String>,
}

impl<'a, P: Platform> Reconciler<'a, P> {
    pub async fn begin(controller: &'a Controller, platform: &'a P) -> Result<Self> {
        let (node_records, held_back, unreadable, looked, said) = Default::default();
        let enrolled = node_record::enrolled(&controller.config)?;
        let mut reconciler = Self {
            controller,
            platform,
            node_records,
            held_back,
            unreadable,
            enrolled,
            looked,
            said,
        };
        for (id, node_record) in platform.node_records().await? {
            match node_record {
                Ok(node_record) => drop(reconciler.node_records.insert(id, node_record)),
                Err(error) => {
                    reconciler.note(&id, "A node is left alone", Err(error));
                    reconciler.unreadable.insert(id);
                }
            }
        }
        Ok(reconciler)
    }

    pub async fn pass(&mut self) -> Result<()> {
        let listed = self.platform.members().await?;
        let members = self.file(listed).await;
        self.reconcile(&members, |_| false).await;
        Ok(())
    }

    /// A node that `is_fencing` names is left to its fence.
    pub async fn reconcile(&mut self, members: &[Member], is_fencing: impl Fn(&str) -> bool) {
        let down: BTreeSet<&String> = members.iter().filter(|it| !it.up).map(|it| &it.id).collect();
        let is_down = |id: &String| down.contains(id);
        self.looked.retain(|id, at| at.elapsed() < AGAIN && is_down(id));
        self.held_back.retain(is_down);
        for member in members {
            // Its next outage is news, even if it is just like the last.
            if member.up && !member.has_our_mark && self.node_records[&member.id].order.is_none() {
                self.said.remove(&member.id);
            }
            let lifted = self.lift(member).await;
            self.note(&member.id, &member.name, lifted);
        }
        let is_due = |it: &&Member| {
            !it.up && !self.looked.contains_key(&it.id) && (it.deleted || !is_fencing(&it.id))
        };
        let due: Vec<&Member> = members.iter().filter(is_due).collect();
        self.looked.extend(due.iter().map(|it| (it.id.clone(), Instant::now())));
        let examine = async |member| (member, self.examine(member).await);
        let findings: Vec<_> =
            futures_util::stream::iter(due).map(examine).buffer_unordered(16).collect().await;
        for (member, finding) in findings {
            let acted = async { self.act(member, finding?).await }.await;
            self.note(&member.id, &member.name, acted);
        }
        self.count(members);
    }

    /// Returns the nodes whose node records are stored, with the deleted ones that are not settled.
    pub async fn file(&mut self, listed: Vec<Member>) -> Vec<Member> {
        let (config, now) = (&self.controller.config, SystemTime::now());
        let read = node_record::enrolled(config).map(|enrolled| self.enrolled = enrolled);
        self.note("", "The keys stay as they were", read);
        let ids: BTreeSet<String> = listed.iter().map(|it| it.id.clone()).collect();
        let names: BTreeSet<String> =
            listed.iter().filter(|it| !it.deleted).map(|it| it.name.clone()).collect();
        let mut members = Vec::new();
        for member in listed {
            if self.unreadable.contains(&member.id) {
                continue;
            }
            let mut node_record =
                self.node_records.get(&member.id).cloned().unwrap_or_else(NodeRecord::new);
            node_record.take(&member, &self.enrolled, config.trust_on_first_use, now);
            if let Some(reason) = node_record.distrust.clone() {
                let is_new = self
                    .node_records
                    .get(&member.id)
                    .is_none_or(|it| it.distrust != node_record.distrust);
                if is_new {
                    self.warn(&member, "FactNotVerified", &reason).await;
                }
            }
            let kept = self.keep(&member.id, node_record).await;
            let is_kept = kept.is_ok();
            self.note(&member.id, &member.name, kept);
            members.extend((is_kept && !member.deleted).then_some(member));
        }
        let absent =
            self.node_records.iter().filter(|(id, it)| it.deleted.is_some() || !ids.contains(*id));
        for (id, node_record) in absent.map(|(id, it)| (id.clone(), it.clone())).collect::<Vec<_>>()
        {
            let name = node_record.name.clone();
            let filed = self.file_deleted(&id, node_record, names.contains(&name)).await;
            let filed = filed.map(|member| members.extend(member));
            self.note(&id, &name, filed);
        }
        members
    }

    async fn file_deleted(
        &mut self,
        id: &str,
        mut node_record: NodeRecord,
        has_namesake: bool,
    ) -> Result<Option<Member>> {
        if node_record.deleted.is_none() {
            // It went while nobody looked, and may have booted or spoken again before that.
            node_record.fact = None;
        }
        let unseen = Deletion { at: SystemTime::now(), in_use: Vec::new(), settled: false };
        let deletion = node_record.deleted.get_or_insert(unseen);
        // What is attached under its name is now another node's.
        deletion.settled |= has_namesake;
        if deletion.settled && deletion.at.elapsed().is_ok_and(|age| age > KEEP_DELETED) {
            if !self.controller.dry_run {
                self.platform.store(id, None).await?;
            }
            self.node_records.remove(id);
            self.said.remove(id);
            return Ok(None);
        }
        let member = (!deletion.settled).then(|| node_record.member(id));
        self.keep(id, node_record).await.map(|()| member)
    }

    fn count(&self, members: &[Member]) {
        let metrics = &self.controller.metrics;
        for level in Level::ALL {
            let count = members.iter().filter(|it| !it.up && it.level == *level).count();
            metrics.down.with_label_values(&[level.word()]).set(count as i64);
        }
        let distrusted =
            self.node_records.values().filter(|it| it.distrust.is_some() && it.deleted.is_none());
        metrics.distrusted.set((distrusted.count() + self.unreadable.len()) as i64);
        metrics.held_back.set(self.held_back.len() as i64);
        metrics
            .up_and_marked
            .set(members.iter().filter(|it| it.up && it.has_our_mark).count() as i64);
    }

    /// Nothing is done on the strength of a node record before it is stored.
    pub async fn keep(&mut self, id: &str, node_record: NodeRecord) -> Result<()> {
        if self.node_records.get(id) != Some(&node_record) && !self.controller.dry_run {
            self.platform.store(id, Some(&node_record)).await?;
        }
        self.node_records.insert(id.to_owned(), node_record);
        Ok(())
    }

    pub async fn warn(&mut self, member: &Member, reason: &'static str, message: &str) {
        if self.is_news(&member.id, message) {
            tracing::error!("Node {}: {message}", Text::new(&member.name));
            if !self.controller.dry_run {
                self.platform.warn(member, reason, message).await;
            }
        }
    }

    pub fn is_news(&mut self, id: &str, message: &str) -> bool {
        self.said.insert(id.to_owned(), message.to_owned()).as_deref() != Some(message)
    }

    fn note(&mut self, id: &str, subject: &str, result: Result<()>) {
        let Err(error) = result.map_err(one_line) else { return };
        self.controller.metrics.errors.inc();
        if self.is_news(id, &error) {
            tracing::warn!("{}: {error}", Text::new(subject));
        }
    }
}
