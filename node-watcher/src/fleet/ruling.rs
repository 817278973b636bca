//! What the evidence on a node that is down allows. It does no I/O and reads no clock.

use std::time::Duration;

use super::dossier::Dossier;
use super::platform::{Level, Member, Remains};
use crate::facts::Record;
use crate::facts::detach::{self, NodeState};
use crate::model::claim::Claim;
use crate::model::drain::{Manner, Outcome, ShutdownKind, Trigger};
use crate::model::fact::{Statement, Summary};

/// An agent that was alive this long after a final fact has outlived that shutdown.
pub const STALE: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq)]
pub struct Ruling {
    pub level: Level,
    /// What it would be if the machine were known to be off.
    pub if_off: Level,
    pub why: String,
}

/// The summary, if the fact ends a real shutdown.
pub fn shutdown_in(fact: &Record) -> Option<&Summary> {
    match &fact.statement {
        Statement::Final(summary) if summary.trigger != Trigger::Command => Some(summary),
        _ => None,
    }
}

pub fn is_outlived(fact: &Record, remains: &Remains) -> bool {
    let stated = humantime::parse_rfc3339(&fact.time).ok();
    stated.is_none_or(|at| remains.alive_at > Some(at + STALE) || remains.started_at > Some(at))
}

/// `overdue` says that the node has been down for too long.
pub fn judge(member: &Member, dossier: &Dossier, remains: &Remains, overdue: bool) -> Ruling {
    use Level::{Freed, ShutDown};
    let most = if remains.has_work { Freed } else { ShutDown };
    let ruling = |level: Level, if_off: Level, why: &str| match dossier.replaced && if_off > level {
        true => Ruling {
            level,
            if_off: level,
            why: format!("{why}, and its instance id is an earlier machine's"),
        },
        false => Ruling { level, if_off, why: why.to_owned() },
    };
    if dossier.suspended {
        return ruling(Level::None, most, "it is suspended, and its mounts remain");
    }
    let this_boot = |fact: &&Record| member.boot.as_ref().is_none_or(|boot| *boot == fact.boot_id);
    let Some(fact) = dossier.fact.as_ref().filter(this_boot) else {
        return ruling(Level::None, most, "it has no verified fact of its current boot");
    };
    let Some(summary) = shutdown_in(fact) else {
        return ruling(Level::None, most, "its newest fact is not the end of a shutdown");
    };
    let is_off =
        matches!(summary.trigger, Trigger::Shutdown(ShutdownKind::Poweroff | ShutdownKind::Halt));
    let mut in_use = member.in_use.iter().chain(&remains.in_use);
    if dossier.outlived == Some(fact.seq) || is_outlived(fact, remains) {
        ruling(Level::None, most, "it went on running after its final fact")
    } else if !remains.has_work {
        ruling(ShutDown, ShutDown, "it has shut down, and left nothing to move")
    } else if is_off && summary.manner == Some(Manner::InPlace) {
        ruling(ShutDown, ShutDown, "it was powered down in place, so nothing is to move")
    } else if !summary.detach && !overdue {
        ruling(ShutDown, ShutDown, "it has shut down, and asks for no detach")
    } else if !is_clean(summary) || !in_use.all(|claim| is_gone(fact, claim)) {
        ruling(ShutDown, Freed, "it has shut down with work or volumes that were not proven gone")
    } else if summary.detach {
        ruling(Freed, Freed, "its final fact asks for a detach")
    } else {
        ruling(Freed, Freed, "it shut down with every volume gone, and has not come back")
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
fn is_gone(fact: &Record, claim: &Claim) -> bool {
    let subject = detach::Subject::Claim(claim.clone());
    detach::decide(std::slice::from_ref(fact), &subject, NodeState::Down).may_detach
}
