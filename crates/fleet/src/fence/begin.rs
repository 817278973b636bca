//! Decides whether a silent node is fenced, and how: by its own daemon, or by its power.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use facts::text::{Text, listed, one_line};
use model::time::spoken;
use tokio::time::Instant;

use super::agent::{Identity, Inspection};
use super::check::OffWhileUp;
use super::fencer::{Fencer, Job};
use super::messages::{DaemonState, Request};
use super::platform::FencePlatform;
use super::record::{Entry, Fence, HOUR, Machine, Stage, Step, Volume};
use super::rules::spares_control_plane;
use crate::member::Member;
use crate::reconciler::Reconciler;

/// The least time that a daemon has to answer.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);
/// A daemon may have died since it answered, or may have come back.
const ASK_AGAIN: Duration = Duration::from_secs(30);
/// The pause after an attempt that has come to nothing.
pub(super) const RETRY: Duration = Duration::from_secs(10);
/// What was seen longer ago than this says nothing of the machine now.
pub(super) const FRESH: Duration = Duration::from_secs(5);

/// Why a node that has been silent for long enough is not being fenced.
pub(super) enum Obstacle {
    /// A request or an agent is under way.
    Waiting,
    /// It needs no fence.
    Needless(&'static str),
    /// It needs one, and somebody should look.
    Refused(String),
    /// A request to the cluster has failed.
    Error(anyhow::Error),
}

const NOTHING_TO_MOVE: Obstacle = Obstacle::Needless("it has no single-writer volume to move");

/// Ends this process's lead for long enough that another can take it.
#[derive(Debug, thiserror::Error)]
#[error("its own node is silent, so it leaves the lead to another controller")]
pub struct StandBack;

impl From<anyhow::Error> for Obstacle {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(error)
    }
}

pub(super) fn ensure_not_busy(daemon: Option<DaemonState>) -> Result<(), Obstacle> {
    match daemon {
        Some(DaemonState::ShuttingDown) => Err(Obstacle::Needless("it is in a held shutdown")),
        Some(DaemonState::DrainedInPlace) => Err(Obstacle::Needless("it is drained in place")),
        Some(DaemonState::Ready | DaemonState::Evacuating) | None => Ok(()),
    }
}

/// Where the cluster does not track boots, it is that of the node's newest fact.
fn boot_of<'a, P>(member: &'a Member, nodes: &'a Reconciler<'_, P>) -> Option<&'a String> {
    let of_fact = || Some(&nodes.node_records.get(&member.id)?.fact.as_ref()?.boot_id);
    member.boot.as_ref().or_else(of_fact)
}

impl<P: FencePlatform> Fencer<'_, P> {
    /// `member` has missed a heartbeat, and has no fence under way.
    pub(super) async fn consider(
        &mut self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
        members: &[Member],
    ) -> Result<()> {
        if self.attempt(&member.id).not_before.is_some_and(|it| it > Instant::now()) {
            return Ok(());
        }
        let (volumes, inspection) = match self.prepare(member, nodes, members).await {
            Ok(prepared) => prepared,
            Err(obstacle) => {
                let is_own = self.controller.runs_on(&member.name, boot_of(member, nodes));
                if is_own && !self.controller.dry_run && matches!(obstacle, Obstacle::Refused(_)) {
                    // Only once for each silence: there may be no other controller.
                    let before = self.controller.stood_back_at.replace(member.heartbeat.clone());
                    ensure!(before == member.heartbeat, StandBack);
                }
                self.report(member, obstacle, "is silent, and is not fenced").await;
                return Ok(());
            }
        };
        let names =
            listed(volumes.iter().map(|it| Text::new(format!("{}/{}", it.namespace, it.name))));
        if self.controller.dry_run {
            let message = format!(
                "Node {} would be fenced, to free {names}: evacuated if its daemon answers, and else powered off",
                Text::new(&member.name)
            );
            self.attempt(&member.id).not_before = Some(Instant::now() + ASK_AGAIN);
            if self.is_news(&member.id, &message) {
                tracing::info!("{message}");
            }
            return Ok(());
        }
        let silent_for = self.silences.of(member).unwrap_or_default();
        let silent = Entry {
            time: SystemTime::now() - silent_for,
            ..Entry::now(
                Step::Silent,
                &format!("no heartbeat for {}, with {names} in use", spoken(silent_for)),
            )
        };
        // What an earlier fence moved off this node is not waited for any longer.
        for earlier in self.record.fences.iter_mut().filter(|it| it.machine.id == member.id) {
            earlier.stage = earlier.stage.max(Stage::Done);
            earlier.volumes.clear();
        }
        self.record.fences.push(Fence {
            machine: Machine::of(member),
            boot: member.boot.clone(),
            heartbeat: member.heartbeat.iter().map(|it| it.last.as_str()).collect(),
            seq: nodes.node_records[&member.id].seq,
            stage: Stage::Evacuating,
            proof: None,
            volumes,
            counts_for: HOUR,
            timeline: Vec::new(),
        });
        self.record.trim();
        let at = self.record.fences.len() - 1;
        match inspection {
            Some(inspection) => {
                let fenced = self.fenced("its daemon does not answer", Some(inspection.identity));
                self.reach(at, Stage::PoweringOff, vec![silent, fenced]).await?;
                self.switch_off(at, member, inspection).await
            }
            None => {
                let detail = "its daemon answers, and is asked to stop the workloads and prove the volumes gone";
                let steps = vec![silent, Entry::now(Step::Evacuating, detail)];
                self.reach(at, Stage::Evacuating, steps).await?;
                self.order_evacuation(member, nodes).await
            }
        }
    }

    /// Returns what there is to move, and the state of the machine unless its daemon has answered.
    async fn prepare(
        &mut self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
        members: &[Member],
    ) -> Result<(Vec<Volume>, Option<Inspection>), Obstacle> {
        let is_due = self.silences.is_due(member, self.config.silence);
        let explained = self.explain(member, nodes).map(Obstacle::Needless);
        match explained.or_else(|| self.prohibition(member, nodes, members)) {
            Some(_) if !is_due => return Err(Obstacle::Waiting),
            Some(Obstacle::Refused(_))
                if self.platform.movable_volumes(member).await?.is_empty() =>
            {
                return Err(NOTHING_TO_MOVE);
            }
            Some(obstacle) => return Err(obstacle),
            None => {}
        }
        // It is asked early, so that the wait for its answer delays nothing.
        let daemon = self.daemon_state(member, nodes).await?;
        if !is_due || !self.silences.is_calm(member, self.config.silence) {
            return Err(Obstacle::Waiting);
        }
        ensure_not_busy(daemon)?;
        let is_inspecting = self.attempt(&member.id).inspecting.is_some();
        if !is_inspecting && self.platform.movable_volumes(member).await?.is_empty() {
            return Err(NOTHING_TO_MOVE);
        }
        self.ensure_within_limits()?;
        let inspection = match daemon {
            Some(_) => None,
            None => Some(self.inspect(member, nodes)?),
        };
        if self.has_failed_to_switch_off(member) && !inspection.is_some_and(|it| it.is_off) {
            let why = "it could not be switched off, and is tried again after an hour";
            return Err(Obstacle::Refused(why.to_owned()));
        }
        let volumes = self.platform.movable_volumes(member).await?;
        if volumes.is_empty() || !self.is_unchanged(member).await? {
            return Err(Obstacle::Waiting);
        }
        Ok((volumes, inspection))
    }

    /// The list of nodes comes from a watch, which may have fallen behind.
    pub(super) async fn is_unchanged(&self, member: &Member) -> Result<bool> {
        let judged = |it: &Member| {
            let flags = (it.is_shutting_down, it.is_excluded_from_fencing);
            (Machine::of(it), it.boot.clone(), it.heartbeat.clone(), it.facts.clone(), flags)
        };
        Ok(judged(&self.platform.read_again(member).await?) == judged(member))
    }

    /// What keeps a silent node from being fenced, whatever it has in use.
    pub(super) fn prohibition(
        &self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
        members: &[Member],
    ) -> Option<Obstacle> {
        let refused = |why: &str| Some(Obstacle::Refused(why.to_owned()));
        let Some(record) = nodes.node_records.get(&member.id) else {
            return Some(Obstacle::Waiting);
        };
        let is_heard = |it: &Member| it.up && self.silences.of(it).is_none();
        if member.is_excluded_from_fencing {
            Some(Obstacle::Needless("it is excluded from fencing"))
        } else if !self.silences.is_calm(member, Duration::from_nanos(1)) {
            // A storm has one alert, and not one for each node.
            Some(Obstacle::Waiting)
        } else if member.facts.is_empty() {
            refused(
                "no daemon has published a fact for it, so a reboot or a suspend would look the same",
            )
        } else if record.replaced {
            refused("its instance id is an earlier machine's")
        } else if self.controller.runs_on(&member.name, boot_of(member, nodes)) {
            refused("this controller runs on it")
        } else if !spares_control_plane(member, members.iter(), is_heard) {
            refused("no majority of the control plane would be left")
        } else {
            None
        }
    }

    /// Asks the node's daemon whether it is there. None means that it has had its time to answer.
    pub(super) async fn daemon_state(
        &mut self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
    ) -> Result<Option<DaemonState>, Obstacle> {
        if self.controller.dry_run {
            return Ok(None);
        }
        let asked = self.attempt(&member.id).asked.clone();
        let Some((id, at)) = asked.filter(|(_, at)| at.elapsed() < ASK_AGAIN) else {
            self.ask(member, nodes, None).await?;
            return Err(Obstacle::Waiting);
        };
        match self.platform.daemons_answer(member).await?.filter(|it| it.id == id) {
            None if at.elapsed() < ANSWER_TIMEOUT => Err(Obstacle::Waiting),
            answer => Ok(answer.map(|it| it.state)),
        }
    }

    pub(super) async fn ask(
        &mut self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
        evacuate_within: Option<Duration>,
    ) -> Result<()> {
        let request = Request {
            id: self.controller.next_request_id(),
            boot: boot_of(member, nodes).cloned().unwrap_or_default(),
            heartbeat: member.heartbeat.iter().map(|it| it.last.as_str()).collect(),
            evacuate_within,
        };
        self.platform.ask_daemon(member, Some(&request)).await?;
        self.attempt(&member.id).asked = Some((request.id, Instant::now()));
        Ok(())
    }

    fn has_failed_to_switch_off(&self, member: &Member) -> bool {
        self.record.fences.iter().any(|it| {
            it.stage == Stage::Abandoned
                && !it.counts_for.is_zero()
                && it.is_bound_to(member)
                && it.timeline.iter().any(|entry| entry.step == Step::Fenced)
        })
    }

    fn ensure_within_limits(&self) -> Result<(), Obstacle> {
        let count =
            |counts: fn(&Fence) -> bool| self.record.fences.iter().filter(|it| counts(it)).count();
        let most = self.config.max_per_hour;
        if count(|it| !it.counts_for.is_zero()) >= most {
            let why = format!("controller.fence.max_per_hour is {most}, and that many were fenced");
            Err(Obstacle::Refused(why))
        } else if count(Fence::is_seeking_proof) >= self.config.max_concurrent {
            Err(Obstacle::Needless("it waits for another node's fence"))
        } else {
            Ok(())
        }
    }

    /// Has the agent look at the machine, unless it may not be switched off anyway.
    pub(super) fn inspect(
        &mut self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
    ) -> Result<Inspection, Obstacle> {
        let is_going_off = |it: &&Fence| {
            it.stage == Stage::PoweringOff || it.stage == Stage::Freeing && it.proof.is_none()
        };
        let going = self.record.fences.iter().filter(is_going_off).map(|it| &it.machine.id);
        let off = nodes.node_records.iter().filter(|(_, it)| it.is_freed_by_power());
        let dead: BTreeSet<&String> =
            off.map(|(id, _)| id).chain(going).filter(|id| **id != member.id).collect();
        if dead.len() >= self.controller.config.max_dead_nodes {
            return Err(Obstacle::Refused("controller.max_dead_nodes are off already".to_owned()));
        }
        if self.record.foreign_devices.contains(&member.id) {
            return Err(Obstacle::Refused(OffWhileUp.to_string()));
        }
        let (switch, machine) = (self.switch.clone(), Machine::of(member));
        let job = &mut self.attempt(&member.id).inspecting;
        match Job::finish(job) {
            Some((Err(error), _)) => return Err(Obstacle::Refused(one_line(error))),
            Some((Ok(inspection), age)) if age <= FRESH => return Ok(inspection),
            _ => {
                job.get_or_insert_with(|| Job::start(async move { switch.inspect(&machine).await }))
            }
        };
        Err(Obstacle::Waiting)
    }

    pub(super) fn fenced(&self, why: &str, identity: Option<Identity>) -> Entry {
        let known = match identity {
            Some(Identity::Guid) => "; the BMC's GUID is the node's",
            Some(Identity::Instance) => "; the agent finds it by its id",
            Some(Identity::Unchecked) => "; the device's identity is not checked",
            None => "",
        };
        let agent = Text::new(self.config.agent_name());
        Entry::now(Step::Fenced, &format!("{agent} is to switch it off, because {why}{known}"))
    }

    pub(super) async fn report(&mut self, member: &Member, obstacle: Obstacle, state: &str) {
        let (why, is_refused) = match obstacle {
            Obstacle::Waiting => return,
            Obstacle::Needless(why) => (why.to_owned(), false),
            Obstacle::Refused(why) => (why, true),
            Obstacle::Error(error) => (one_line(error), true),
        };
        let attempt = self.attempt(&member.id);
        (attempt.is_refused, attempt.not_before) = (is_refused, Some(Instant::now() + RETRY));
        if !self.is_news(&member.id, &why) {
            return;
        }
        let message = format!("Node {} {state}: {why}", Text::new(&member.name));
        if !is_refused {
            return tracing::info!("{message}");
        }
        tracing::error!("{message}");
        if !self.controller.dry_run {
            self.platform.warn(member, "FenceRefused", &message).await;
        }
    }
}
