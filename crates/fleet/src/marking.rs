//! Marking a node that is down, and taking the marks off one that is back.

use anyhow::Result;
use facts::text::Text;

use crate::decision::{Decision, is_outlived, judge};
use crate::fence::record::Machine;
use crate::member::{LeftoverAttachments, Level, Member};
use crate::node_record::{NodeRecord, Order};
use crate::platform::Platform;
use crate::power::{self, Power};
use crate::reconciler::Reconciler;

pub struct Finding {
    decision: Decision,
    leftovers: LeftoverAttachments,
    by_power: bool,
}

impl<P: Platform> Reconciler<'_, P> {
    pub async fn examine(&self, member: &Member) -> Result<Finding> {
        let (config, node_record) = (&self.controller.config, &self.node_records[&member.id]);
        let leftovers = self.platform.leftovers(member).await?;
        let down_for = node_record.down_since.and_then(|since| since.elapsed().ok());
        let mut decision =
            judge(member, node_record, &leftovers, down_for >= Some(config.return_timeout));
        let mut by_power = false;
        if decision.if_off > decision.level.max(member.level) && !config.power_command.is_empty() {
            let (power, answer) =
                power::ask(&config.power_command, &Machine::of(member), node_record.suspended)
                    .await;
            self.controller.metrics.power.with_label_values(&[power.word()]).inc();
            decision.why += &format!(", and {answer}");
            if power == Power::Off {
                (decision.level, by_power) = (decision.if_off, true);
            }
        }
        Ok(Finding { decision, leftovers, by_power })
    }

    pub async fn act(&mut self, member: &Member, finding: Finding) -> Result<()> {
        let Finding { decision: Decision { level, why, .. }, leftovers, by_power } = finding;
        let mut node_record = self.node_records[&member.id].clone();
        let seq = node_record.fact.as_ref().map(|fact| fact.seq);
        // The evidence for this goes when the Node is deleted.
        if node_record.fact.as_ref().is_some_and(|fact| is_outlived(fact, &leftovers)) {
            node_record.outlived = seq;
        }
        node_record.deleted.iter_mut().for_each(|deletion| deletion.settled |= !leftovers.has_work);
        self.keep(&member.id, node_record.clone()).await?;
        self.held_back.remove(&member.id);
        if member.deleted && !leftovers.has_work || leftovers.too_soon {
            return Ok(());
        }
        if level <= member.level {
            if member.level == Level::None && self.is_news(&member.id, &why) {
                tracing::info!(
                    "Node {} is down, and is left alone: {why}",
                    Text::new(&member.name)
                );
            }
            return Ok(());
        }
        let dead =
            self.node_records.iter().filter(|(id, it)| **id != member.id && it.is_freed_by_power());
        if by_power
            && level == Level::Freed
            && dead.count() >= self.controller.config.max_dead_nodes
        {
            self.held_back.insert(member.id.clone());
            let message =
                "it is off, and is left alone because controller.max_dead_nodes are marked already";
            self.warn(member, "TooManyDeadNodes", message).await;
            return Ok(());
        }
        let attachments = if level == Level::Freed { leftovers.attachments } else { Vec::new() };
        node_record.order = Some(Order {
            level,
            boot: member.boot.clone(),
            seq: seq.filter(|_| !by_power),
            attachments,
        });
        self.keep(&member.id, node_record).await?;
        self.set_level(member, level, &why).await
    }

    pub async fn lift(&mut self, member: &Member) -> Result<()> {
        // A node that has taken over a stand-in has our marks, and no order of its own.
        let is_its = |(id, it): &(&String, &NodeRecord)| {
            it.order.is_some()
                && (**id == member.id
                    || member.has_our_mark && it.deleted.is_some() && it.name == member.name)
        };
        let own = self.node_records.get_key_value(&member.id).filter(is_its);
        let found =
            own.or_else(|| member.has_our_mark.then(|| self.node_records.iter().find(is_its))?);
        let Some((id, mut node_record)) =
            found.filter(|_| !member.deleted).map(|(id, it)| (id.clone(), it.clone()))
        else {
            if member.up && member.has_our_mark {
                self.warn(
                    member,
                    "StillTainted",
                    "it has our taints, and the record of why is lost: remove them by hand",
                )
                .await;
            }
            return Ok(());
        };
        let Some(order) = node_record.order.take() else { return Ok(()) };
        let rebooted = member.boot != order.boot || member.boot.is_none() && member.up;
        let retracted = member.up
            && order.seq.zip(node_record.fact.as_ref()).is_some_and(|(seq, it)| it.seq > seq);
        let is_back = rebooted || retracted || member.up && member.level < Level::Freed;
        if !is_back || !self.platform.is_cleared(member, &order.attachments).await? {
            let (reason, message) = match is_back {
                true => (
                    "StillTainted",
                    "it is back, and keeps its taints until its old attachments are gone",
                ),
                false => (
                    "AliveAfterFreed",
                    "it is up in the boot in which it was freed, and may have its volumes mounted: reboot it",
                ),
            };
            if member.up {
                self.warn(member, reason, message).await;
            }
            return Ok(());
        }
        // The order goes only when the marks are seen to have gone.
        match member.has_our_mark {
            true => {
                self.set_level(
                    member,
                    Level::None,
                    "it is back, and its old attachments are cleared",
                )
                .await
            }
            false => self.keep(&id, node_record).await,
        }
    }

    pub async fn set_level(&mut self, member: &Member, level: Level, why: &str) -> Result<()> {
        let dry_run = self.controller.dry_run;
        if !dry_run {
            self.platform.set_level(member, level, why).await?;
        }
        let what = match level {
            Level::None => "back in service",
            Level::ShutDown => "shut down",
            Level::Freed => "out of service, so that its volumes are detached",
        };
        let verb = if dry_run { "would be" } else { "is" };
        let message = format!("Node {} {verb} marked {what}: {why}", Text::new(&member.name));
        if self.is_news(&member.id, &message) {
            self.controller
                .metrics
                .changes
                .with_label_values(&[level.word()])
                .inc_by((!dry_run).into());
            tracing::info!("{message}");
        }
        Ok(())
    }
}
