//! What an operator does to a roll.

use anyhow::{Context, Result, bail, ensure};
use facts::text::{Text, listed, one_line};
use model::roll::Action;

use super::fleet::Fleet;
use super::gates::Gates;
use super::node::Node;
use super::state::{Roll, RollOptions, RollState, RollStatus, Step};
use super::steps::{Stepper, reopen};

const MOST_ROLLS: usize = 8;

/// Why the node keeps a roll from beginning.
pub fn objection(
    roll_state: &RollState,
    roll_options: &RollOptions,
    node: &Node,
) -> Option<String> {
    let claimant = roll_state.claimant(node).map(|roll| format!("is to be retired by roll {roll}"));
    let holder = roll_state.holder(node).filter(|_| roll_options.action == Action::Retire);
    node.unfitness(roll_options)
        .or(claimant)
        .or(holder.map(|roll| format!("has a slot of roll {roll}")))
}

/// A roll that waits to be asked takes over the one before it, so that its service can restart.
/// The controller has only one.
pub async fn start(fleet: &impl Fleet, roll_options: &RollOptions, nodes: &[Node]) -> Result<u64> {
    let start = |roll_state: &mut RollState| {
        let is_same = |it: &&mut Roll| {
            !it.has_ended()
                && it.roll_options.action == roll_options.action
                && it.roll_options.selector == roll_options.selector
                && it.roll_options.when_asked == roll_options.when_asked
        };
        let taking_requests = || roll_state.rolls.iter().filter(|it| it.roll_options.when_asked);
        if let Some(roll) = taking_requests().find(|it| {
            roll_options.by_controller && !it.has_ended() && !it.roll_options.by_controller
        }) {
            bail!(
                "roll {} already handles reboot requests, and may have --before or --after checks; run `roll abort` on it first",
                roll.id
            );
        }
        let last = taking_requests().next_back().map(|it| it.id);
        let is_replaced = |it: &&mut Roll| match roll_options.by_controller {
            true => !it.has_ended() && Some(it.id) == last,
            false => is_same(it),
        };
        if let Some(roll) = roll_state.rolls.iter_mut().find(is_replaced) {
            let Roll { id, state, .. } = *roll;
            ensure!(
                roll_options.when_asked,
                "roll {id} has these nodes, and is {state}; `roll resume` or `roll abort` it"
            );
            roll.roll_options = roll_options.clone();
            return Ok(id);
        }
        let open = roll_state.rolls.iter().filter(|it| !it.has_ended()).count();
        ensure!(open < MOST_ROLLS, "{open} rolls have not ended; abort one first");
        if roll_options.when_asked {
            return Ok(roll_state.add(roll_options.clone(), &[]));
        }
        ensure!(!nodes.is_empty(), "no node matches the selector");
        let objections = nodes.iter().filter_map(|it| {
            Some(format!("{} {}", Text::new(&it.name), objection(roll_state, roll_options, it)?))
        });
        let objections = listed(objections.take(10));
        ensure!(objections.is_empty(), "nothing was changed, because {objections}");
        Ok(roll_state.add(roll_options.clone(), nodes))
    };
    fleet.update(start).await
}

/// Without an id: the one that is not over, or else the latest.
pub fn choose(roll_state: &RollState, id: Option<u64>) -> Result<&Roll> {
    if let Some(id) = id {
        return roll_state.roll(id).with_context(|| format!("there is no roll {id}"));
    }
    let has_slots = |it: &Roll| roll_state.slots_of(it.id).next().is_some();
    let mut open: Vec<&Roll> =
        roll_state.rolls.iter().filter(|it| !it.has_ended() || has_slots(it)).collect();
    // The controller's never ends, and while it is idle any other is the one that is meant.
    if open.len() > 1 {
        open.retain(|it| !it.roll_options.by_controller || has_slots(it));
    }
    match open[..] {
        [] => roll_state.rolls.last().context("there has been no roll"),
        [only] => Ok(only),
        ref open => bail!("say which roll: {}", listed(open.iter().map(|it| it.id))),
    }
}

pub async fn set_state(fleet: &impl Fleet, id: u64, state: RollStatus) -> Result<()> {
    let set = |roll_state: &mut RollState| {
        let roll = roll_state.roll_mut(id).with_context(|| format!("there is no roll {id}"))?;
        ensure!(!roll.has_ended() || roll.state == state, "roll {id} is {}", roll.state);
        roll.state = state;
        for slot in roll_state
            .slots
            .iter_mut()
            .filter(|it| it.roll == id && it.failed && state == RollStatus::Running)
        {
            (slot.failed, slot.detail) = (false, String::new());
        }
        Ok(())
    };
    fleet.update(set).await
}

/// Gives back the eligibility of the nodes that an aborted roll has not come to. They are found by
/// their orders, since their labels may have changed.
pub async fn reopen_all(fleet: &impl Fleet, id: u64) -> Result<()> {
    let (roll_state, _) = fleet.roll_state().await?;
    if roll_state.roll(id).is_none_or(|it| it.roll_options.action != Action::Retire) {
        return Ok(());
    }
    let is_ours = |node: &Node| {
        node.order.as_ref().is_some_and(|it| it.roll == id)
            && roll_state.slots_of(id).all(|it| it.id != node.id)
    };
    let mut failures = Vec::new();
    for listed in fleet.nodes(None, false).await?.into_iter().filter(is_ours) {
        let attempt = async || match fleet.node(&listed.id, &listed.name).await? {
            Some(node) => reopen(fleet, id, &node).await,
            None => Ok(()),
        };
        // Kubernetes changes a Node as soon as it is uncordoned, which can fail the first.
        if attempt().await.is_err()
            && let Err(error) = attempt().await
        {
            failures.push(format!("{}: {}", Text::new(&listed.name), one_line(error)));
        }
    }
    ensure!(
        failures.is_empty(),
        "some nodes may still take no work; run `roll abort {id}` again: {}",
        listed(failures)
    );
    Ok(())
}

/// Frees a slot, on the operator's word that the cluster can do without its node.
pub async fn release(fleet: &impl Fleet, name: &str) -> Result<()> {
    let (roll_state, _) = fleet.roll_state().await?;
    let slots: Vec<_> =
        roll_state.slots.iter().filter(|it| it.name == name || it.id == name).collect();
    let slot = match slots[..] {
        [slot] => slot,
        [] => bail!("{} holds no slot", Text::new(name)),
        _ => bail!("say which node: {}", listed(slots.iter().map(|it| &it.id))),
    };
    let roll = choose(&roll_state, Some(slot.roll))?;
    ensure!(roll.state != RollStatus::Running, "roll {} is running; pause it first", roll.id);
    if let Some(node) = fleet.node(&slot.id, &slot.name).await? {
        Stepper { fleet, gates: &Gates::default(), roll, slot }.dismiss(&node).await?;
    }
    if let Some(node) = fleet.node(&slot.id, &slot.name).await?.filter(|_| slot.step < Step::Go) {
        reopen(fleet, roll.id, &node).await?;
    }
    let free = |roll_state: &mut RollState| {
        let freed =
            roll_state.slots.extract_if(.., |it| it.id == slot.id && it.roll == slot.roll).count();
        Ok(roll_state.roll_mut(slot.roll).map(|roll| roll.skipped += freed))
    };
    fleet.update(free).await.map(drop)
}
