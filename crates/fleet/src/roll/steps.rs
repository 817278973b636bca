//! One node's way through a roll. Each step looks at what is true, and so can be repeated.

use anyhow::Result;
use facts::text::one_line;
use model::roll::{Action, Order, Progress, Report, Stage};

use super::fleet::Fleet;
use super::gates::Gates;
use super::node::Node;
use super::state::{Roll, RollStatus, Slot, Step};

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

/// Gives back the eligibility that the roll took, unless someone else has had a say since.
pub async fn reopen(fleet: &impl Fleet, roll: u64, node: &Node) -> Result<()> {
    let Some(order) = node.order.as_ref().filter(|it| it.roll == roll) else { return Ok(()) };
    let mut node = node.clone();
    if !node.open && order.closed.is_some_and(|touched| node.touched <= touched) {
        fleet.set_open(&node, true).await?;
        node = fleet.node(&node.id, &node.name).await?.unwrap_or(node);
    }
    let ticket = order.ticket + u64::from(order.stage == Stage::Over && order.closed.is_some());
    let over =
        Order { ticket, stage: Stage::Over, closed: None, services: Vec::new(), ..order.clone() };
    send(fleet, &node, &over).await
}

impl<F: Fleet> Stepper<'_, F> {
    pub async fn step(&self) -> Result<Move> {
        let Self { fleet, roll, slot, .. } = *self;
        let node = fleet.node(&slot.id, &slot.name).await?;
        let is_retired = roll.roll_options.action == Action::Retire;
        match (slot.step, node) {
            (Step::After, node) => self.after(node).await,
            (Step::Before, None) if slot.ticket == 0 => Ok(Move::Skip),
            (Step::Go, None) if is_retired => Ok(Move::Next(self.at(Step::After))),
            (_, None) => Ok(Move::Wait("the cluster lists it no more".into())),
            // It has not been told yet, and now never is.
            (Step::Go, Some(node))
                if roll.state == RollStatus::Aborted && !self.is_told_to_go(&node) =>
            {
                self.dismiss(&node).await.map(|()| Move::Next(self.at(Step::Before)))
            }
            (Step::Go, Some(node)) => self.go(&node).await,
            (_, Some(node)) if roll.state == RollStatus::Aborted => self.call_back(&node).await,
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

    fn is_told_to_go(&self, node: &Node) -> bool {
        node.order.as_ref().is_some_and(|it| (it.ticket, it.stage) == (self.slot.ticket, Stage::Go))
    }

    /// Ends the attempt's order. It also outranks one that another driver is about to send.
    pub async fn dismiss(&self, node: &Node) -> Result<()> {
        if self.slot.ticket == 0 || node.flaw.is_some() {
            return Ok(());
        }
        send(self.fleet, node, &Order { services: Vec::new(), ..self.order(node, Stage::Over) })
            .await
    }

    /// Labels may have changed since the nodes were listed.
    fn is_due(&self, node: &Node) -> bool {
        let (roll_options, ours) =
            (&self.roll.roll_options, node.order.as_ref().filter(|it| it.roll == self.roll.id));
        node.is_selected(roll_options)
            && match roll_options.action {
                Action::Reboot => roll_options.when_asked || ours.is_none(),
                Action::Retire => ours.is_some_and(|it| it.stage == Stage::Wait),
            }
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
            action: self.roll.roll_options.action,
            boot: self.slot.boot.clone(),
            asked: self.roll.roll_options.when_asked,
            closed: last.and_then(|it| it.closed),
            services: last.map(|it| it.services.clone()).unwrap_or_default(),
        }
    }

    async fn before(&self, node: &Node) -> Result<Move> {
        if self.roll.state != RollStatus::Running {
            return Ok(Move::Rest(format!("the roll is {}", self.roll.state)));
        } else if self.slot.ticket == 0 && !self.is_due(node) {
            return reopen(self.fleet, self.roll.id, node).await.map(|()| Move::Skip);
        } else if let Some(reason) = node.unfitness(&self.roll.roll_options) {
            return Ok(Move::Fail(Step::Before, format!("it {reason}")));
        } else if let Some(reason) = self.gates.objection(self.roll, self.slot).await {
            return Ok(Move::Wait(reason));
        }
        let tickets =
            [node.order.as_ref().map(|it| it.ticket), node.report.as_ref().map(|it| it.ticket)];
        Ok(Move::Next(Slot {
            ticket: tickets.into_iter().flatten().fold(self.slot.ticket, u64::max) + 1,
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
                self.dismiss(node).await?;
                Move::Skip
            }
            // What can run only on this node may be waiting for its return.
            Progress::Drained if order.action == Action::Reboot => Move::Next(self.at(Step::Go)),
            Progress::Drained => self.health_problem(node).await?.map_or(Move::Settle, Move::Wait),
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
            Action::Reboot if !self.has_rebooted(node) => wait("rebooting"),
            Action::Reboot if !node.up => wait("has booted, and is not ready yet"),
            Action::Reboot if self.slot.was_open && !node.open => {
                wait("has booted, and takes no work yet")
            }
            _ => Ok(self.health_problem(node).await?.map_or(Move::Settle, Move::Wait)),
        }
    }

    async fn after(&self, node: Option<Node>) -> Result<Move> {
        if self.roll.state != RollStatus::Aborted
            && let Some(reason) = self.gates.objection(self.roll, self.slot).await
        {
            return Ok(Move::Wait(reason));
        }
        // The gate may have taken long.
        if node.is_some()
            && let Some(node) = self.fleet.node(&self.slot.id, &self.slot.name).await?
        {
            let is_retired = self.roll.roll_options.action == Action::Retire;
            if node.up == is_retired {
                let reason = if is_retired { "it has come back" } else { "it is down again" };
                return Ok(Move::Fail(Step::Go, reason.into()));
            } else if let Some(health_problem) = self.health_problem(&node).await? {
                return Ok(Move::Wait(health_problem));
            }
            match is_retired {
                true => self.fleet.remove(&node).await?,
                false => self.dismiss(&node).await?,
            }
        }
        Ok(Move::Done)
    }

    /// Work may come back only when its volumes have.
    async fn call_back(&self, node: &Node) -> Result<Move> {
        let is_over = node
            .order
            .as_ref()
            .is_some_and(|it| it.stage == Stage::Over && it.ticket >= self.slot.ticket);
        let is_idle = node.report.as_ref().is_some_and(|it| it.progress == Progress::Idle);
        if self.slot.ticket == 0 || is_over && is_idle && node.up {
            return reopen(self.fleet, self.roll.id, node).await.map(|()| Move::Skip);
        }
        self.dismiss(node).await.map(|()| Move::Wait("undoing its drain".into()))
    }

    /// Of what ran on the node.
    async fn health_problem(&self, node: &Node) -> Result<Option<String>> {
        for service in node.order.iter().flat_map(|it| &it.services) {
            if let Some(health_problem) =
                self.fleet.health_problem(service, Some(node).filter(|it| it.open)).await?
            {
                return Ok(Some(health_problem));
            }
        }
        Ok(None)
    }
}
