//! What the evidence on a node that is down allows. It does no I/O and reads no clock.

use facts::Record;
use facts::claim::Claim;
use facts::detach::{self, NodeState};
use facts::drain::{DrainMode, Outcome, ShutdownKind, Trigger};
use facts::gate::GateId;
use facts::statement::Summary;

use crate::member::{LeftoverAttachments, Level, Member};
use crate::node_record::{NodeRecord, STALE, shutdown_in};

#[derive(Debug, PartialEq)]
pub struct Decision {
    pub level: Level,
    /// What it would be if the machine were known to be off.
    pub if_off: Level,
    pub why: String,
}

pub fn is_outlived(fact: &Record, leftovers: &LeftoverAttachments) -> bool {
    let stated = humantime::parse_rfc3339(&fact.time).ok();
    stated.is_none_or(|at| leftovers.alive_at > Some(at + STALE) || leftovers.started_at > Some(at))
}

/// `overdue` says that the node has been down for too long.
pub fn judge(
    member: &Member,
    node_record: &NodeRecord,
    leftovers: &LeftoverAttachments,
    overdue: bool,
) -> Decision {
    use Level::{Freed, ShutDown};
    let most = if leftovers.has_work { Freed } else { ShutDown };
    let decision =
        |level: Level, if_off: Level, why: &str| match node_record.replaced && if_off > level {
            true => Decision {
                level,
                if_off: level,
                why: format!("{why}, and its instance id is an earlier machine's"),
            },
            false => Decision { level, if_off, why: why.to_owned() },
        };
    if node_record.suspended {
        return decision(Level::None, most, "it is suspended, and its mounts remain");
    }
    let this_boot = |fact: &&Record| member.boot.as_ref().is_none_or(|boot| *boot == fact.boot_id);
    let Some(fact) = node_record.fact.as_ref().filter(this_boot) else {
        return decision(Level::None, most, "it has no verified fact of its current boot");
    };
    let Some(summary) = shutdown_in(fact) else {
        return decision(Level::None, most, "its newest fact is not the end of a shutdown");
    };
    let is_off =
        matches!(summary.trigger, Trigger::Shutdown(ShutdownKind::Poweroff | ShutdownKind::Halt));
    let mut in_use = member.in_use.iter().chain(&leftovers.in_use);
    if node_record.outlived == Some(fact.seq) || is_outlived(fact, leftovers) {
        decision(Level::None, most, "it went on running after its final fact")
    } else if !leftovers.has_work {
        decision(ShutDown, ShutDown, "it has shut down, and left nothing to move")
    } else if is_off && summary.drain_mode == Some(DrainMode::InPlace) && !summary.evacuation {
        decision(ShutDown, ShutDown, "it was powered down in place, so nothing is to move")
    } else if !summary.detach && !overdue {
        decision(ShutDown, ShutDown, "it has shut down, and asks for no detach")
    } else if !is_clean(summary) || !in_use.all(|claim| is_gone(fact, claim)) {
        decision(ShutDown, Freed, "it has shut down with work or volumes that were not proven gone")
    } else if summary.detach {
        decision(Freed, Freed, "its final fact asks for a detach")
    } else {
        decision(Freed, Freed, "it shut down with every volume gone, and has not come back")
    }
}

pub fn is_clean(summary: &Summary) -> bool {
    matches!(summary.outcome, Outcome::Drained | Outcome::Incomplete)
        && summary.volumes.iter().all(|volume| volume.verdict.is_gone())
        && summary.exceptions.iter().all(|volume| volume.claims.is_empty())
        && !summary
            .unfinished
            .iter()
            .any(|gate| matches!(gate.name, GateId::Stop(_) | GateId::Volume(_)))
}

/// Of a volume that a fact does not list, it promises nothing.
fn is_gone(fact: &Record, claim: &Claim) -> bool {
    let subject = detach::Subject::Claim(claim.clone());
    detach::decide(std::slice::from_ref(fact), &subject, NodeState::Down).may_detach
}
