//! The leader's state for fencing, and one pass over it.
//!
//! An agent runs beside the passes, which only look whether it has ended. Each step is stored before
//! it is taken. If that fails, the leader starts over from what is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::text::{Text, listed, one_line};
use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::agent::{Inspection, PowerSwitch};
use super::check::Checks;
use super::config::FenceConfig;
use super::platform::FencePlatform;
use super::record::{Entry, Fence, Fences, Stage, Step};
use super::rules::{explanation, is_parked};
use super::silence::Silences;
use crate::controller::Controller;
use crate::member::Member;
use crate::reconciler::Reconciler;

/// Of a longer gap between two passes, only this much counts as silence: the controller may have
/// been paused, and has then heard nothing for its own reasons.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// How often the time that fences have counted for is stored.
const STORE_AGES: Duration = Duration::from_secs(60);

pub struct Fencer<'a, P> {
    pub(super) controller: &'a Controller,
    pub(super) config: &'a FenceConfig,
    pub(super) platform: &'a P,
    pub(super) switch: &'a Arc<dyn PowerSwitch>,
    pub(super) record: Fences,
    version: String,
    stored_at: Instant,
    /// When the present pass began.
    pub(super) passed_at: Instant,
    pub(super) silences: Silences,
    pub(super) checks: Checks,
    /// By node, for those that are silent or are being fenced.
    pub(super) attempts: BTreeMap<String, Attempt>,
    said_storm: bool,
}

/// What is known of one node, and need not outlast this leader.
#[derive(Default)]
pub(super) struct Attempt {
    /// The last request to its daemon, and when it was made.
    pub asked: Option<(String, Instant)>,
    pub inspecting: Option<Job<Inspection>>,
    pub switching: Option<Job<()>>,
    /// Nothing is tried before then.
    pub not_before: Option<Instant>,
    /// When this leader first saw its fence in the present stage.
    pub stage_since: Option<Instant>,
    /// It needs a fence, and cannot have one.
    pub is_refused: bool,
    said: String,
}

/// A run of the agent. Dropping it ends the agent.
pub(super) struct Job<T>(JoinHandle<(Result<T>, Instant)>);

impl<T: Send + 'static> Job<T> {
    pub fn start(work: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(tokio::spawn(async { (work.await, Instant::now()) }))
    }

    /// Takes the job out of its place if it has ended. Returns its result, and the age of that.
    pub fn finish(place: &mut Option<Self>) -> Option<(Result<T>, Duration)> {
        let ended = tokio::task::unconstrained(&mut place.as_mut()?.0).now_or_never()?;
        *place = None;
        Some(match ended {
            Ok((result, at)) => (result, at.elapsed()),
            Err(error) => (Err(error.into()), Duration::ZERO),
        })
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl<'a, P: FencePlatform> Fencer<'a, P> {
    /// None if fencing is off.
    pub async fn open(controller: &'a Controller, platform: &'a P) -> Result<Option<Self>> {
        let Some(switch) = &controller.switch else { return Ok(None) };
        let (record, version) = platform.fences().await.context("reading the record of fences")?;
        Ok(Some(Self {
            controller,
            config: &controller.config.fence,
            platform,
            switch,
            record,
            version,
            stored_at: Instant::now(),
            passed_at: Instant::now(),
            silences: Silences::default(),
            checks: Checks::default(),
            attempts: BTreeMap::new(),
            said_storm: false,
        }))
    }

    /// A fenced node is down, although its cluster may take some more seconds to say so.
    pub fn mark_down(&self, members: &mut [Member]) {
        for fence in self.record.fences.iter().filter(|it| it.stage != Stage::Abandoned) {
            let mut same = members.iter_mut().filter(|it| it.id == fence.machine.id);
            same.find(|it| fence.is_bound_to(it)).into_iter().for_each(|it| it.up = false);
        }
    }

    pub fn is_fencing(&self, id: &str) -> bool {
        self.record.fences.iter().any(|it| it.machine.id == id && it.stage < Stage::Starting)
    }

    pub async fn pass(&mut self, nodes: &mut Reconciler<'_, P>, members: &[Member]) -> Result<()> {
        let watched = std::mem::replace(&mut self.passed_at, Instant::now()).elapsed();
        self.observe(nodes, members, watched.min(LONGEST_GAP)).await;
        if !self.controller.dry_run {
            for at in 0..self.record.fences.len() {
                self.advance(at, nodes, members).await?;
            }
            let is_counting = self.record.fences.iter().any(|it| !it.counts_for.is_zero());
            if is_counting && self.stored_at.elapsed() >= STORE_AGES {
                self.age();
                self.record.trim();
                self.store().await?;
            }
        }
        for member in members {
            if self.silences.of(member).is_some() && !self.is_fencing(&member.id) {
                self.consider(member, nodes, members).await?;
            }
        }
        self.forget_the_heard(members).await;
        self.check_agents(members).await;
        self.note_foreign_devices(nodes, members).await?;
        let refused = self.attempts.values().filter(|it| it.is_refused).count();
        self.controller.metrics.fence.refused.set(refused as i64);
        Ok(())
    }

    async fn observe(&mut self, nodes: &Reconciler<'_, P>, members: &[Member], watched: Duration) {
        self.silences.observe(members, watched);
        let is_expected = |member: &&Member| {
            let is_parked =
                || nodes.node_records.get(&member.id).is_some_and(|it| is_parked(member, it));
            let is_heard = self.silences.of(member).is_none();
            !member.deleted && (is_heard || !is_parked() && self.explain(member, nodes).is_none())
        };
        let expected: Vec<&Member> = members.iter().filter(is_expected).collect();
        let silent: Vec<&Member> =
            expected.iter().copied().filter(|it| self.silences.of(it).is_some()).collect();
        self.silences.count(expected.into_iter(), self.config.max_silent_percent, watched);
        let (metrics, is_storm) =
            (&self.controller.metrics.fence, !self.silences.storms.is_empty());
        metrics.silent.set(silent.len() as i64);
        metrics.storm.set(is_storm.into());
        if std::mem::replace(&mut self.said_storm, is_storm) == is_storm {
            return;
        }
        let Some(first) = silent.first().filter(|_| is_storm) else {
            return tracing::info!("Few enough nodes are silent now for fencing to go on");
        };
        let message = format!(
            "Nothing is fenced there, because too many nodes are silent: {}",
            listed(&self.silences.storms)
        );
        tracing::error!("{message}");
        if !self.controller.dry_run {
            self.platform.warn(first, "FenceStorm", &message).await;
        }
    }

    /// Why a silent node is expected to be so.
    pub(super) fn explain(&self, member: &Member, nodes: &Reconciler<P>) -> Option<&'static str> {
        let (time, record) =
            (self.silences.unchanged_for(member)?, nodes.node_records.get(&member.id)?);
        explanation(member, record, time, self.controller.config.return_timeout)
    }

    async fn forget_the_heard(&mut self, members: &[Member]) {
        let listed = members.iter().filter(|it| !it.deleted && self.attempts.contains_key(&it.id));
        let listed: BTreeMap<&String, &Member> = listed.map(|it| (&it.id, it)).collect();
        for id in self.attempts.keys().cloned().collect::<Vec<String>>() {
            let member = listed.get(&id);
            let has_fence =
                self.record.fences.iter().any(|it| it.machine.id == id && !it.has_ended());
            if has_fence || member.is_some_and(|it| self.silences.of(it).is_some()) {
                continue;
            }
            let was_asked = self.attempts.remove(&id).is_some_and(|it| it.asked.is_some());
            // A request that stays behind is void, since it names an earlier heartbeat.
            if let Some(member) = member.filter(|_| was_asked) {
                let _ = self.platform.ask_daemon(member, None).await;
            }
        }
    }

    async fn check_agents(&mut self, members: &[Member]) {
        let fenceable = members.iter().filter(|it| !it.deleted && !it.is_excluded_from_fencing);
        let (silent, heard): (BTreeMap<&str, &Member>, BTreeMap<&str, &Member>) = fenceable
            .map(|it| (it.id.as_str(), it))
            .partition(|(_, it)| !it.up || self.silences.of(it).is_some());
        let is_silent = |id: &str| silent.contains_key(id);
        self.checks.retain(|id| is_silent(id) || heard.contains_key(id), is_silent);
        for (id, failure) in self.checks.pass(self.switch, &heard, self.config.check_interval) {
            let message = format!("it could not be fenced: {failure}");
            self.warn(&heard[id.as_str()].name, "FenceCheckFailed", &message).await;
        }
        self.controller.metrics.fence.failed_checks.set(self.checks.failures() as i64);
    }

    /// They are stored, because no leader can check a node that is silent already.
    async fn note_foreign_devices(
        &mut self,
        nodes: &Reconciler<'_, P>,
        members: &[Member],
    ) -> Result<()> {
        let known = &self.record.foreign_devices;
        let is_listed =
            |id: &&String| nodes.node_records.get(*id).is_some_and(|it| it.deleted.is_none());
        let found =
            members.iter().map(|it| &it.id).filter(|id| self.checks.is_foreign(id) == Some(true));
        let staying =
            known.iter().filter(is_listed).filter(|id| self.checks.is_foreign(id) != Some(false));
        let foreign: BTreeSet<String> = found.chain(staying).cloned().collect();
        if std::mem::replace(&mut self.record.foreign_devices, foreign.clone()) == foreign
            || self.controller.dry_run
        {
            return Ok(());
        }
        self.record.trim();
        self.store().await
    }

    pub(super) fn attempt(&mut self, id: &str) -> &mut Attempt {
        self.attempts.entry(id.to_owned()).or_default()
    }

    pub(super) async fn warn(&self, node: &str, reason: &'static str, message: &str) {
        tracing::error!("Node {}: {message}", Text::new(node));
        if !self.controller.dry_run {
            let member = Member { name: node.to_owned(), ..Member::default() };
            self.platform.warn(&member, reason, message).await;
        }
    }

    /// Whether this is not what was last said of the node.
    pub(super) fn is_news(&mut self, id: &str, message: &str) -> bool {
        std::mem::replace(&mut self.attempt(id).said, message.to_owned()) != message
    }

    /// Reports a request to the cluster that has failed, and will be made again.
    pub(super) fn note<T>(&mut self, id: &str, name: &str, result: Result<T>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => one_line(error),
        };
        self.controller.metrics.errors.inc();
        if self.is_news(id, &error) {
            tracing::warn!("Node {}: {error}", Text::new(name));
        }
        None
    }

    /// Stores a fence that is new, or has reached `stage` by these steps. Then it announces them.
    pub(super) async fn reach(&mut self, at: usize, stage: Stage, steps: Vec<Entry>) -> Result<()> {
        self.age();
        let fence: &mut Fence = &mut self.record.fences[at];
        fence.stage = stage;
        fence.timeline.extend(steps.iter().cloned());
        if fence.has_ended() {
            fence.volumes.clear();
        }
        let machine = fence.machine.clone();
        self.store().await?;
        let attempt = self.attempt(&machine.id);
        *attempt = Attempt { asked: attempt.asked.take(), ..Attempt::default() };
        for Entry { step, detail, .. } in steps {
            self.controller.metrics.fence.steps.with_label_values(&[step.word()]).inc();
            match step {
                Step::Abandoned => {
                    tracing::warn!("Node {}: {step}: {detail}", Text::new(&machine.name))
                }
                _ => tracing::info!("Node {}: {step}: {detail}", Text::new(&machine.name)),
            }
            self.platform.announce(&machine.name, step, &detail).await;
        }
        Ok(())
    }

    /// Takes the time since the last store off each fence's hour.
    fn age(&mut self) {
        let passed = std::mem::replace(&mut self.stored_at, Instant::now()).elapsed();
        for fence in &mut self.record.fences {
            // Its hour begins when its machine can no longer be switched off.
            if !fence.is_seeking_proof() {
                fence.counts_for = fence.counts_for.saturating_sub(passed);
            }
        }
    }

    async fn store(&mut self) -> Result<()> {
        let stored = self.platform.store_fences(&self.record, &self.version).await;
        self.version = stored.context("storing the record of fences")?;
        Ok(())
    }
}
