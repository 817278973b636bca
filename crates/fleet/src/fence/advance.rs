//! Takes a stored fence through its stages. A new leader goes on from whichever it finds.

use std::time::Duration;

use anyhow::{Result, ensure};
use facts::text::{Text, listed, one_line};
use model::time::spoken;
use tokio::time::Instant;

use super::agent::Inspection;
use super::begin::{ANSWER_TIMEOUT, FRESH, Obstacle, ensure_not_busy};
use super::fencer::{Fencer, Job};
use super::messages::DaemonState;
use super::platform::FencePlatform;
use super::record::{Entry, Fence, Stage, Step};
use super::rules::{self, Evacuation};
use crate::member::{Level, Member};
use crate::node_record::Order;
use crate::reconciler::Reconciler;

/// After this long in one stage a fence ends, so that it keeps no other node waiting.
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(300);
/// A freeing or a detach that takes longer than this is reported.
const SLOW: Duration = Duration::from_secs(120);
const START_TIMEOUT: Duration = Duration::from_secs(1800);
/// After the evacuation's deadline, for its final fact.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between two looks for the workloads, each of which lists a namespace.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

impl<P: FencePlatform> Fencer<'_, P> {
    pub(super) async fn advance(
        &mut self,
        at: usize,
        nodes: &mut Reconciler<'_, P>,
        members: &[Member],
    ) -> Result<()> {
        if self.record.fences[at].has_ended() {
            return Ok(());
        }
        let fence = self.record.fences[at].clone();
        let member = members.iter().find(|it| it.id == fence.machine.id && !it.deleted);
        // A node is also left out of a pass in which its record cannot be stored.
        let record = nodes.node_records.get(&fence.machine.id);
        if member.is_none() && record.is_some_and(|it| it.deleted.is_none()) {
            return Ok(());
        }
        let attempt = self.attempt(&fence.machine.id);
        let in_stage = attempt.stage_since.get_or_insert_with(Instant::now).elapsed();
        let is_resting = attempt.not_before.is_some_and(|it| it > Instant::now());
        if matches!(fence.stage, Stage::Freeing | Stage::Detaching)
            && in_stage > SLOW
            && !std::mem::replace(&mut attempt.is_refused, true)
        {
            let Fence { machine, stage, .. } = &fence;
            let message = format!("its fence is still {stage} after {}", spoken(SLOW));
            self.warn(&machine.name, "FenceStuck", &message).await;
        }
        match (fence.stage, member) {
            // Marking it is what may have removed it from the cluster.
            (Stage::Freeing, None) => self.freed(at).await,
            (Stage::Freeing, Some(member)) if member.level == Level::Freed => self.freed(at).await,
            (Stage::Evacuating | Stage::PoweringOff, None) => {
                self.abandon(at, "it has been deleted from the cluster").await
            }
            (Stage::Evacuating | Stage::PoweringOff | Stage::Freeing, Some(member))
                if !fence.is_bound_to(member) =>
            {
                self.abandon(at, "it has been heard from again").await
            }
            _ if is_resting => Ok(()),
            (Stage::Evacuating, Some(member)) => self.evacuate(at, member, nodes, in_stage).await,
            (Stage::PoweringOff, Some(member)) => {
                self.power_off(at, member, nodes, members, in_stage).await
            }
            (Stage::Freeing, Some(member)) => self.free(at, member, nodes, in_stage).await,
            (Stage::Detaching, _) => self.detach(at, member).await,
            (Stage::PoweringOn, _) => self.power_on(at).await,
            (Stage::Starting, _) => self.await_start(at, in_stage).await,
            (Stage::Done | Stage::Abandoned, _) => Ok(()),
        }
    }

    async fn abandon(&mut self, at: usize, why: &str) -> Result<()> {
        let entry = Entry::now(Step::Abandoned, &format!("{why}, so nothing is freed"));
        self.reach(at, Stage::Abandoned, vec![entry]).await
    }

    /// The lease is renewed right before each act, so a leader that has been paused finds out first.
    async fn ensure_leading(&self) -> Result<()> {
        ensure!(self.platform.lead(&self.controller.name).await?, "another has the lead");
        Ok(())
    }

    pub(super) async fn order_evacuation(
        &mut self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
    ) -> Result<()> {
        self.ensure_leading().await?;
        self.attempt(&member.id).asked = None;
        let asked = self.ask(member, nodes, Some(self.config.evacuation_timeout)).await;
        self.note(&member.id, &member.name, asked);
        Ok(())
    }

    async fn judge_evacuation(
        &mut self,
        fence: &Fence,
        member: &Member,
        nodes: &Reconciler<'_, P>,
    ) -> Option<Evacuation> {
        let leftovers = self.platform.leftovers(member).await;
        let leftovers = self.note(&member.id, &member.name, leftovers)?;
        Some(rules::evacuation(fence, member, nodes.node_records.get(&member.id)?, &leftovers))
    }

    async fn evacuate(
        &mut self,
        at: usize,
        member: &Member,
        nodes: &mut Reconciler<'_, P>,
        in_stage: Duration,
    ) -> Result<()> {
        let fence = self.record.fences[at].clone();
        if let Err(Obstacle::Needless(why)) = self.ensure_unexplained(member, nodes) {
            return self.abandon(at, why).await;
        }
        let why = match self.judge_evacuation(&fence, member, nodes).await {
            Some(Evacuation::Pending) | None
                if in_stage > self.config.evacuation_timeout + PUBLISH_TIMEOUT =>
            {
                format!("the evacuation has not ended in {}", spoken(in_stage))
            }
            None => return Ok(()),
            Some(Evacuation::Proven(seq)) => {
                self.record.fences[at].proof = Some(seq);
                let detail =
                    format!("fact {seq} proves its volumes gone and fenced, and it stays on");
                self.reach(at, Stage::Freeing, vec![Entry::now(Step::Evacuated, &detail)]).await?;
                return self.free(at, member, nodes, Duration::ZERO).await;
            }
            Some(Evacuation::Failed(why)) => format!("the evacuation has failed: {why}"),
            Some(Evacuation::Pending) => {
                let Some((id, asked_at)) = self.attempt(&member.id).asked.clone() else {
                    return self.order_evacuation(member, nodes).await;
                };
                let answer = self.platform.daemons_answer(member).await;
                let Some(answer) = self.note(&member.id, &member.name, answer) else {
                    return Ok(());
                };
                match answer.filter(|it| it.id == id).map(|it| it.state) {
                    Some(DaemonState::ShuttingDown) => {
                        return self.abandon(at, "it has begun to shut down").await;
                    }
                    Some(DaemonState::DrainedInPlace) => {
                        return self.abandon(at, "it is being drained in place").await;
                    }
                    None if asked_at.elapsed() > 2 * ANSWER_TIMEOUT => {
                        "its daemon no longer answers".to_owned()
                    }
                    _ => return Ok(()),
                }
            }
        };
        self.reach(at, Stage::PoweringOff, vec![self.fenced(&why, None)]).await
    }

    async fn power_off(
        &mut self,
        at: usize,
        member: &Member,
        nodes: &mut Reconciler<'_, P>,
        members: &[Member],
        in_stage: Duration,
    ) -> Result<()> {
        let switching = &mut self.attempt(&member.id).switching;
        let obstacle = match Job::finish(switching) {
            Some((Ok(()), _)) => {
                self.seen_off(at, "the platform says that it is off").await?;
                return self.free(at, member, nodes, Duration::ZERO).await;
            }
            Some((Err(error), _)) => Obstacle::Refused(one_line(error)),
            None if switching.is_some() => return Ok(()),
            None if in_stage > POWER_OFF_TIMEOUT => {
                let why = format!("it has not been seen off in {}", spoken(POWER_OFF_TIMEOUT));
                return self.abandon(at, &why).await;
            }
            None => match self.look_again(member, nodes, members).await {
                Ok(inspection) => return self.switch_off(at, member, inspection).await,
                Err(Obstacle::Needless(why)) => return self.abandon(at, why).await,
                Err(obstacle) => obstacle,
            },
        };
        self.report(member, obstacle, "is not known to be off, so nothing is freed").await;
        Ok(())
    }

    /// Before each further attempt. An earlier one, or an earlier leader, may have switched it off.
    async fn look_again(
        &mut self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
        members: &[Member],
    ) -> Result<Inspection, Obstacle> {
        self.ensure_unexplained(member, nodes)?;
        ensure_not_busy(self.daemon_state(member, nodes).await?)?;
        let inspection = self.inspect(member, nodes)?;
        if !inspection.is_off {
            // A new leader has yet to see whether the silence is this node's alone.
            if !self.silences.is_calm(member, self.config.silence) {
                return Err(Obstacle::Waiting);
            }
            self.prohibition(member, nodes, members).map_or(Ok(()), Err)?;
        }
        if self.is_unchanged(member).await? { Ok(inspection) } else { Err(Obstacle::Waiting) }
    }

    /// Unlike `explain`, it does not wait for a new leader to have seen the silence.
    fn ensure_unexplained(
        &self,
        member: &Member,
        nodes: &Reconciler<'_, P>,
    ) -> Result<(), Obstacle> {
        let record = nodes.node_records.get(&member.id).ok_or(Obstacle::Waiting)?;
        let time = self.silences.unchanged_for(member).unwrap_or_default();
        rules::explanation(member, record, time, self.controller.config.return_timeout)
            .map_or(Ok(()), |why| Err(Obstacle::Needless(why)))
    }

    pub(super) async fn switch_off(
        &mut self,
        at: usize,
        member: &Member,
        inspection: Inspection,
    ) -> Result<()> {
        if inspection.is_off {
            return self.seen_off(at, "the platform says that it is off already").await;
        }
        self.ensure_leading().await?;
        // The process may have been paused since it last looked at the node. The next pass looks again.
        if self.passed_at.elapsed() > FRESH {
            return Ok(());
        }
        let (switch, machine) = (self.switch.clone(), self.record.fences[at].machine.clone());
        let job = Job::start(async move { switch.switch_off(&machine).await });
        self.attempt(&member.id).switching = Some(job);
        Ok(())
    }

    async fn seen_off(&mut self, at: usize, detail: &str) -> Result<()> {
        self.record.fences[at].proof = None;
        self.reach(at, Stage::Freeing, vec![Entry::now(Step::Off, detail)]).await
    }

    /// The mark is set only on the very version of the node that is judged here.
    async fn free(
        &mut self,
        at: usize,
        member: &Member,
        nodes: &mut Reconciler<'_, P>,
        in_stage: Duration,
    ) -> Result<()> {
        let fence = self.record.fences[at].clone();
        let Some(mut record) = nodes.node_records.get(&member.id).cloned() else { return Ok(()) };
        if record.suspended {
            return self.abandon(at, "it is suspended").await;
        }
        if fence.proof.is_some() {
            match self.judge_evacuation(&fence, member, nodes).await {
                Some(Evacuation::Proven(_)) => {}
                None => return Ok(()),
                // The detach of one disk has the fact retracted, and then stated again.
                Some(Evacuation::Pending)
                    if in_stage <= self.config.evacuation_timeout + PUBLISH_TIMEOUT =>
                {
                    return Ok(());
                }
                Some(Evacuation::Pending | Evacuation::Failed(_)) => {
                    return self.abandon(at, "its final fact no longer stands").await;
                }
            }
        }
        self.ensure_leading().await?;
        let marked = async {
            ensure!(self.is_unchanged(member).await?, "it has changed since it was looked at");
            let attachments = self.platform.leftovers(member).await?.attachments;
            let (boot, seq) = (member.boot.clone(), fence.proof);
            record.order = Some(Order { level: Level::Freed, boot, seq, attachments });
            nodes.keep(&member.id, record).await?;
            let why = match fence.proof {
                Some(_) => "its daemon has evacuated it",
                None => "it has been fenced, and is off",
            };
            nodes.set_level(member, Level::Freed, why).await
        }
        .await;
        match self.note(&member.id, &member.name, marked) {
            Some(()) => self.freed(at).await,
            None => Ok(()),
        }
    }

    async fn freed(&mut self, at: usize) -> Result<()> {
        let fence = self.record.fences[at].clone();
        let removed = self.platform.remove_workloads(&fence).await;
        self.note(&fence.machine.id, &fence.machine.name, removed);
        let entry = Entry::now(Step::Freed, "the cluster may give its volumes to other nodes");
        self.reach(at, Stage::Detaching, vec![entry]).await
    }

    async fn detach(&mut self, at: usize, member: Option<&Member>) -> Result<()> {
        let fence = self.record.fences[at].clone();
        // Someone has put it back in service, and its volumes are its own again.
        if member.is_some_and(|it| it.up && it.level < Level::Freed) {
            return self.reach(at, Stage::Done, Vec::new()).await;
        }
        let is_detached = async {
            self.platform.remove_workloads(&fence).await?;
            self.platform.is_detached(&fence).await
        }
        .await;
        if self.note(&fence.machine.id, &fence.machine.name, is_detached) != Some(true) {
            return Ok(());
        }
        let powers_on = self.config.power_on && fence.proof.is_none();
        let next = if powers_on { Stage::PoweringOn } else { Stage::Starting };
        self.reach(at, next, vec![Entry::now(Step::Detached, "its attachments are gone")]).await
    }

    async fn power_on(&mut self, at: usize) -> Result<()> {
        let machine = self.record.fences[at].machine.clone();
        let switching = &mut self.attempt(&machine.id).switching;
        match Job::finish(switching) {
            Some((Ok(()), _)) => {
                let entry = Entry::now(Step::PoweredOn, "it rejoins once it has booted");
                self.reach(at, Stage::Starting, vec![entry]).await
            }
            Some((Err(error), _)) => {
                let message = format!("it stays off: {}", one_line(error));
                self.warn(&machine.name, "FencePowerOnFailed", &message).await;
                self.reach(at, Stage::Starting, Vec::new()).await
            }
            None if switching.is_some() => Ok(()),
            None => {
                self.ensure_leading().await?;
                let (switch, id) = (self.switch.clone(), machine.id.clone());
                let job = Job::start(async move { switch.switch_on(&machine).await });
                self.attempt(&id).switching = Some(job);
                Ok(())
            }
        }
    }

    async fn await_start(&mut self, at: usize, in_stage: Duration) -> Result<()> {
        let fence = self.record.fences[at].clone();
        self.attempt(&fence.machine.id).not_before =
            Some(Instant::now() + LOOK_AGAIN.max(in_stage / 30));
        let found = self.platform.running_elsewhere(&fence).await;
        match self.note(&fence.machine.id, &fence.machine.name, found).flatten() {
            Some(nodes) => {
                let detail =
                    format!("its volumes are in use on {}", listed(nodes.iter().map(Text::new)));
                self.reach(at, Stage::Done, vec![Entry::now(Step::RunningElsewhere, &detail)]).await
            }
            None if in_stage > START_TIMEOUT => self.reach(at, Stage::Done, Vec::new()).await,
            None => Ok(()),
        }
    }
}
