//! One node's way through a roll. Each step looks at what is true, and so can be repeated.

use anyhow::Result;

use super::board::{Roll, Slot, State, Step};
use super::fleet::{Fleet, Node};
use super::gates::Gates;
use crate::model::roll::{Action, Order, Progress, Report, Service, Stage};
use crate::text::one_line;

pub enum Move {
    Wait(String),
    /// Likewise, but the time does not count.
    Rest(String),
    /// All is well, and has to stay so for the least time.
    Settle,
    Next(Slot),
    /// The step from which a resumed roll tries again, and the reason.
    Fail(Step, String),
    Done,
    Skip,
}

pub struct Stepper<'a, F> {
    pub fleet: &'a F,
    pub gates: &'a Gates,
    pub roll: &'a Roll,
    pub slot: &'a Slot,
}

/// Writes an order, unless a later one is there.
pub async fn send(fleet: &impl Fleet, node: &Node, order: &Order) -> Result<()> {
    match &node.order {
        Some(last) if (last.ticket, last.stage) >= (order.ticket, order.stage) => Ok(()),
        _ => fleet.order(node, order).await,
    }
}

/// Takes back a roll's order, and the eligibility that it took.
pub async fn dismiss(fleet: &impl Fleet, roll: u64, node: &Node, reopen: bool) -> Result<()> {
    let Some(order) = node.order.as_ref().filter(|it| it.roll == roll && it.stage != Stage::Over)
    else {
        return Ok(());
    };
    let mut node = node.clone();
    if reopen && order.closed && !node.open {
        fleet.set_open(&node, true).await?;
        node = fleet.node(&node.id, &node.name).await?.unwrap_or(node);
    }
    send(fleet, &node, &Order { stage: Stage::Over, services: Vec::new(), ..order.clone() }).await
}

impl<F: Fleet> Stepper<'_, F> {
    pub async fn step(&self) -> Result<Move> {
        let Self { fleet, roll, slot, .. } = *self;
        let node = fleet.node(&slot.id, &slot.name).await?;
        let is_retired = roll.terms.action == Action::Retire;
        match (slot.step, node) {
            (Step::After, node) => self.after(node).await,
            (Step::Before, None) if slot.ticket == 0 => Ok(Move::Skip),
            (Step::Go, None) if is_retired => Ok(Move::Next(self.at(Step::After))),
            (_, None) => Ok(Move::Wait("the cluster lists it no more".into())),
            (Step::Go, Some(node)) => self.go(&node).await,
            (_, Some(node)) if roll.state == State::Aborted => self.call_back(&node).await,
            (Step::Before, Some(node)) => self.before(&node).await,
            (Step::Drain, Some(node)) => self.drain(&node).await,
        }
    }

    fn at(&self, step: Step) -> Slot {
        Slot { step, detail: String::new(), ..self.slot.clone() }
    }

    /// The node's report on this attempt.
    fn answer<'a>(&self, node: &'a Node) -> Option<&'a Report> {
        node.report.as_ref().filter(|it| it.boot == self.slot.boot && it.ticket == self.slot.ticket)
    }

    fn has_rebooted(&self, node: &Node) -> bool {
        node.report.as_ref().is_some_and(|it| it.boot != self.slot.boot)
    }

    fn order(&self, node: &Node, stage: Stage) -> Order {
        let last = node.order.as_ref().filter(|it| it.roll == self.roll.id);
        Order {
            roll: self.roll.id,
            ticket: self.slot.ticket,
            stage,
            action: self.roll.terms.action,
            boot: self.slot.boot.clone(),
            asked: self.roll.terms.when_asked,
            closed: last.is_some_and(|it| it.closed),
            services: last.map(|it| it.services.clone()).unwrap_or_default(),
        }
    }

    async fn before(&self, node: &Node) -> Result<Move> {
        if self.roll.state != State::Running {
            return Ok(Move::Rest(format!("the roll is {}", self.roll.state)));
        } else if let Some(reason) = node.unfitness(&self.roll.terms) {
            return Ok(Move::Fail(Step::Before, format!("it {reason}")));
        } else if let Some(reason) = self.gates.objection(self.roll, self.slot).await {
            return Ok(Move::Wait(reason));
        }
        let tickets =
            [node.order.as_ref().map(|it| it.ticket), node.report.as_ref().map(|it| it.ticket)];
        Ok(Move::Next(Slot {
            ticket: tickets
                .into_iter()
                .flatten()
                .fold(self.slot.ticket, u64::max)
                .saturating_add(1),
            boot: node.report.as_ref().map(|it| it.boot.clone()).unwrap_or_default(),
            was_open: self.slot.was_open || node.open,
            ..self.at(Step::Drain)
        }))
    }

    async fn drain(&self, node: &Node) -> Result<Move> {
        let mut order = self.order(node, Stage::Drain);
        if node.order.as_ref().is_none_or(|it| it.ticket < order.ticket) {
            // What an earlier attempt has moved is no longer there to be listed.
            order.services.extend(self.fleet.services(node).await?);
            order.services.sort();
            order.services.dedup();
            send(self.fleet, node, &order).await?;
        }
        let Some(report) = self.answer(node) else {
            return Ok(match self.has_rebooted(node) {
                true => Move::Fail(Step::Before, "it rebooted before it was drained".into()),
                false => Move::Wait("has yet to answer".into()),
            });
        };
        Ok(match report.progress {
            Progress::Failed => Move::Fail(Step::Before, one_line(&report.detail)),
            Progress::Declined => {
                dismiss(self.fleet, self.roll.id, node, true).await?;
                Move::Skip
            }
            // What can run only on this node may be waiting for its return.
            Progress::Drained if order.action == Action::Reboot => Move::Next(self.at(Step::Go)),
            Progress::Drained => {
                self.ailment(&order.services, None).await?.map_or(Move::Settle, Move::Wait)
            }
            _ if report.detail.is_empty() => Move::Wait("draining".into()),
            _ => Move::Wait(format!("draining: {}", one_line(&report.detail))),
        })
    }

    async fn go(&self, node: &Node) -> Result<Move> {
        let (order, answer) = (self.order(node, Stage::Go), self.answer(node));
        send(self.fleet, node, &order).await?;
        if let Some(report) = answer.filter(|it| it.progress == Progress::Failed) {
            return Ok(Move::Fail(Step::Before, one_line(&report.detail)));
        }
        let wait = |reason: &str| Ok(Move::Wait(reason.to_owned()));
        match order.action {
            Action::Retire if self.has_rebooted(node) => {
                Ok(Move::Fail(Step::Before, "it has come back".into()))
            }
            Action::Retire if node.up || answer.is_none_or(|it| it.progress != Progress::Going) => {
                wait("powering off")
            }
            Action::Retire => {
                self.fleet.remove(node).await.and(wait("removing it from the cluster"))
            }
            Action::Reboot if !self.has_rebooted(node) => wait("rebooting"),
            Action::Reboot if !node.up => wait("has booted, and is not ready yet"),
            Action::Reboot if self.slot.was_open && !node.open => {
                wait("has booted, and takes no work yet")
            }
            Action::Reboot => {
                let here = Some(node).filter(|it| it.open);
                Ok(self.ailment(&order.services, here).await?.map_or(Move::Settle, Move::Wait))
            }
        }
    }

    async fn after(&self, node: Option<Node>) -> Result<Move> {
        if self.roll.state != State::Aborted
            && let Some(reason) = self.gates.objection(self.roll, self.slot).await
        {
            return Ok(Move::Wait(reason));
        }
        // The gate may have taken long.
        if node.is_some()
            && let Some(node) = self.fleet.node(&self.slot.id, &self.slot.name).await?
        {
            if !node.up {
                return Ok(Move::Fail(Step::Go, "it is down again".into()));
            }
            dismiss(self.fleet, self.roll.id, &node, false).await?;
        }
        Ok(Move::Done)
    }

    async fn call_back(&self, node: &Node) -> Result<Move> {
        dismiss(self.fleet, self.roll.id, node, true).await?;
        if self.slot.ticket == 0 {
            return Ok(Move::Skip);
        }
        // Another driver may be about to send the order. This one outranks it.
        if node.order.as_ref().is_none_or(|it| it.ticket < self.slot.ticket) {
            send(self.fleet, node, &self.order(node, Stage::Over)).await?;
        }
        let is_over = node.order.as_ref().is_some_and(|it| it.stage == Stage::Over);
        let is_idle = node.report.as_ref().is_some_and(|it| it.progress == Progress::Idle);
        Ok(match is_over && is_idle && node.up {
            true => Move::Skip,
            false => Move::Wait("undoing its drain".into()),
        })
    }

    async fn ailment(&self, services: &[Service], node: Option<&Node>) -> Result<Option<String>> {
        for service in services {
            if let Some(ailment) = self.fleet.ailment(service, node).await? {
                return Ok(Some(ailment));
            }
        }
        Ok(None)
    }
}
