//! What an operator does to a roll.

use anyhow::{Context, Result, bail, ensure};

use super::board::{Board, Roll, State, Step, Terms};
use super::fleet::{Fleet, Node};
use super::gates::Gates;
use super::steps::{Stepper, reopen};
use crate::model::roll::Action;
use crate::text::{Text, listed, one_line};

const MOST_ROLLS: usize = 8;

/// Why the node keeps a roll from beginning.
pub fn objection(board: &Board, terms: &Terms, node: &Node) -> Option<String> {
    let claimant = board.claimant(node).map(|roll| format!("is to be retired by roll {roll}"));
    let holder = board.holder(node).filter(|_| terms.action == Action::Retire);
    node.unfitness(terms).or(claimant).or(holder.map(|roll| format!("has a slot of roll {roll}")))
}

/// A roll that waits to be asked takes over the one before it, so that its service can restart.
pub async fn start(fleet: &impl Fleet, terms: &Terms, nodes: &[Node]) -> Result<u64> {
    let start = |board: &mut Board| {
        let is_same = |it: &&mut Roll| {
            !it.has_ended()
                && it.terms.action == terms.action
                && it.terms.selector == terms.selector
                && it.terms.when_asked == terms.when_asked
        };
        if let Some(roll) = board.rolls.iter_mut().find(is_same) {
            let Roll { id, state, .. } = *roll;
            ensure!(
                terms.when_asked,
                "roll {id} has these nodes, and is {state}; `roll resume` or `roll abort` it"
            );
            roll.terms = terms.clone();
            return Ok(id);
        }
        let open = board.rolls.iter().filter(|it| !it.has_ended()).count();
        ensure!(open < MOST_ROLLS, "{open} rolls have not ended; abort one first");
        if terms.when_asked {
            return Ok(board.add(terms.clone(), &[]));
        }
        ensure!(!nodes.is_empty(), "no node matches the selector");
        let objections = nodes.iter().filter_map(|it| {
            Some(format!("{} {}", Text::new(&it.name), objection(board, terms, it)?))
        });
        let objections = listed(objections.take(10));
        ensure!(objections.is_empty(), "nothing was changed, because {objections}");
        Ok(board.add(terms.clone(), nodes))
    };
    fleet.update(start).await
}

/// Without an id: the one that is not over, or else the latest.
pub fn choose(board: &Board, id: Option<u64>) -> Result<&Roll> {
    if let Some(id) = id {
        return board.roll(id).with_context(|| format!("there is no roll {id}"));
    }
    let is_open = |it: &&Roll| !it.has_ended() || board.slots_of(it.id).next().is_some();
    match board.rolls.iter().filter(is_open).collect::<Vec<&Roll>>()[..] {
        [] => board.rolls.last().context("there has been no roll"),
        [only] => Ok(only),
        ref open => bail!("say which roll: {}", listed(open.iter().map(|it| it.id))),
    }
}

pub async fn set_state(fleet: &impl Fleet, id: u64, state: State) -> Result<()> {
    let set = |board: &mut Board| {
        let roll = board.roll_mut(id).with_context(|| format!("there is no roll {id}"))?;
        ensure!(!roll.has_ended() || roll.state == state, "roll {id} is {}", roll.state);
        roll.state = state;
        for slot in board
            .slots
            .iter_mut()
            .filter(|it| it.roll == id && it.failed && state == State::Running)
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
    let (board, _) = fleet.board().await?;
    if board.roll(id).is_none_or(|it| it.terms.action != Action::Retire) {
        return Ok(());
    }
    let is_ours = |node: &Node| {
        node.order.as_ref().is_some_and(|it| it.roll == id)
            && board.slots_of(id).all(|it| it.id != node.id)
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
        "some nodes may still take no work; abort again: {}",
        listed(failures)
    );
    Ok(())
}

/// Frees a slot, on the operator's word that the cluster can do without its node.
pub async fn release(fleet: &impl Fleet, name: &str) -> Result<()> {
    let (board, _) = fleet.board().await?;
    let slots: Vec<_> = board.slots.iter().filter(|it| it.name == name || it.id == name).collect();
    let slot = match slots[..] {
        [slot] => slot,
        [] => bail!("{} holds no slot", Text::new(name)),
        _ => bail!("say which node: {}", listed(slots.iter().map(|it| &it.id))),
    };
    let roll = choose(&board, Some(slot.roll))?;
    ensure!(roll.state != State::Running, "roll {} is running; pause it first", roll.id);
    if let Some(node) = fleet.node(&slot.id, &slot.name).await? {
        Stepper { fleet, gates: &Gates::default(), roll, slot }.dismiss(&node).await?;
    }
    if let Some(node) = fleet.node(&slot.id, &slot.name).await?.filter(|_| slot.step < Step::Go) {
        reopen(fleet, roll.id, &node).await?;
    }
    let free = |board: &mut Board| {
        let freed =
            board.slots.extract_if(.., |it| it.id == slot.id && it.roll == slot.roll).count();
        Ok(board.roll_mut(slot.roll).map(|roll| roll.skipped += freed))
    };
    fleet.update(free).await.map(drop)
}
