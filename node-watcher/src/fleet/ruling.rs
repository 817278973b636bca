//! What the evidence on a node that is down allows. It does no I/O and reads no clock.

use std::time::Duration;

use super::platform::{Level, Member, Remains};
use crate::facts::Record;
use crate::model::claim::Claim;
use crate::model::drain::{Outcome, Trigger};
use crate::model::fact::{Statement, Summary};

/// An agent that was alive this long after a final fact has outlived that shutdown.
const STALE: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq)]
pub struct Ruling {
    pub level: Level,
    /// What it would be if the machine were known to be off.
    pub if_off: Level,
    /// The final fact that it rests on.
    pub seq: Option<u64>,
    pub why: String,
}

/// `fact` is the node's newest, verified. `overdue` says that it has been down for too long.
pub fn judge(member: &Member, fact: Option<&Record>, remains: &Remains, overdue: bool) -> Ruling {
    let most = if remains.has_work { Level::Freed } else { Level::ShutDown };
    let ruling = |level: Level, if_off: Level, why: &str| Ruling {
        level,
        if_off,
        seq: fact.map(|it| it.seq).filter(|_| level > Level::None),
        why: why.to_owned(),
    };
    let this_boot = |fact: &&Record| member.boot.as_ref().is_none_or(|boot| *boot == fact.boot_id);
    let Some(fact) = fact.filter(this_boot) else {
        return ruling(Level::None, most, "it has no verified fact of its current boot");
    };
    let stated = humantime::parse_rfc3339(&fact.time).ok();
    let outlived = stated
        .is_none_or(|at| remains.alive_at > Some(at + STALE) || remains.started_at > Some(at));
    let summary = match &fact.statement {
        // A machine that hibernates is off, and wakes with its volumes mounted.
        Statement::Suspended { .. } => {
            return ruling(Level::None, Level::None, "it is suspended, and its mounts remain");
        }
        Statement::Final(summary) if summary.trigger != Trigger::Command && !outlived => summary,
        _ => return ruling(Level::None, most, "its newest fact is not the end of a shutdown"),
    };
    let in_use = member.in_use.iter().chain(&remains.in_use);
    if !remains.has_work {
        ruling(Level::ShutDown, Level::ShutDown, "it has shut down, and left nothing to move")
    } else if !summary.detach && !overdue {
        ruling(Level::ShutDown, Level::ShutDown, "it has shut down, and asks for no detach")
    } else if !is_clean(summary) || !in_use.into_iter().all(|claim| is_gone(summary, claim)) {
        ruling(
            Level::ShutDown,
            Level::Freed,
            "it has shut down with work or volumes that were not proven gone",
        )
    } else if summary.detach {
        ruling(Level::Freed, Level::Freed, "its final fact asks for a detach")
    } else {
        ruling(
            Level::Freed,
            Level::Freed,
            "it shut down with every volume gone, and has not come back",
        )
    }
}

fn is_clean(summary: &Summary) -> bool {
    let stopping = |name: &str| ["stop:", "volume:"].iter().any(|it| name.starts_with(it));
    matches!(summary.outcome, Outcome::Drained | Outcome::Incomplete)
        && summary.volumes.iter().all(|volume| volume.verdict.is_gone())
        && summary.exceptions.iter().all(|volume| volume.claims.is_empty())
        && !summary.unfinished.iter().any(|gate| stopping(&gate.name))
}

/// Of a volume that a fact does not list, it promises nothing.
fn is_gone(summary: &Summary, claim: &Claim) -> bool {
    summary.volumes.iter().flat_map(|volume| &volume.claims).any(|it| it.is(claim))
}
