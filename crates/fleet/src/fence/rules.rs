//! Which silent nodes are left alone, and which fact frees an evacuated one. It does no I/O and
//! reads no clock.

use std::time::Duration;

use facts::Record;
use facts::detach::{self, NodeState};
use facts::drain::{DrainMode, ShutdownKind, Trigger};
use facts::statement::{Statement, Summary};

use super::record::Fence;
use crate::decision::{is_clean, is_outlived};
use crate::member::{LeftoverAttachments, Level, Member, Servers};
use crate::node_record::{NodeRecord, shutdown_in};

/// The summary, if the fact is a final one of the boot that the cluster knows.
fn final_fact<'a>(fact: &'a Record, member: &Member, record: &NodeRecord) -> Option<&'a Summary> {
    let Statement::Final(summary) = &fact.statement else { return None };
    let is_this_boot = member.boot.as_ref().is_none_or(|boot| *boot == fact.boot_id);
    (is_this_boot && record.outlived != Some(fact.seq)).then_some(summary)
}

/// The node's newest fact, verified or not. It is only ever used to forbid.
fn last_word(member: &Member) -> Option<Record> {
    serde_json::from_str(member.facts.lines().last()?).ok()
}

/// How far a node has come in a reboot, by its own word.
#[derive(PartialEq)]
pub struct RebootProgress {
    is_shutting_down: bool,
    /// The boot of its newest fact, and whether that fact ends a shutdown.
    newest: Option<(String, bool)>,
}

impl RebootProgress {
    pub fn of(member: &Member) -> Self {
        let newest = last_word(member).map(|it| (it.boot_id.clone(), shutdown_in(&it).is_some()));
        Self { is_shutting_down: member.is_shutting_down, newest }
    }
}

/// Whether a silent node is known to be off, and so is no sign of a storm however long it stays so.
pub fn is_parked(member: &Member, record: &NodeRecord) -> bool {
    member.level > Level::None
        || record.order.is_some()
        || record
            .fact
            .as_ref()
            .and_then(|it| final_fact(it, member, record))
            .is_some_and(|it| it.trigger != Trigger::Command)
}

/// Why a node is expected to be silent, if it is. It is then no sign of a storm either.
/// `unchanged_for` is how long it has been silent without [`RebootProgress`].
pub fn explanation(
    member: &Member,
    record: &NodeRecord,
    unchanged_for: Duration,
    return_timeout: Duration,
) -> Option<&'static str> {
    let fact = last_word(member);
    let summary = fact.as_ref().and_then(|it| final_fact(it, member, record));
    let is_in_place = summary.is_some_and(|it| {
        it.drain_mode == Some(DrainMode::InPlace)
            && !it.evacuation
            && matches!(
                it.trigger,
                Trigger::Command | Trigger::Shutdown(ShutdownKind::Poweroff | ShutdownKind::Halt)
            )
    });
    let has_booted = fact.as_ref().is_some_and(|fact| match &member.boot {
        Some(boot) => fact.boot_id != *boot,
        None => {
            matches!(fact.statement, Statement::BootStarted | Statement::BootEnded { .. })
                && record.heard > record.down_since
        }
    });
    let has_time = unchanged_for < return_timeout;
    if member.level == Level::Freed {
        Some("its volumes are freed already")
    } else if record.suspended {
        Some("it is suspended")
    } else if is_in_place {
        Some("it was drained in place, so nothing is to move")
    } else if has_time && summary.is_some_and(|it| it.trigger != Trigger::Command) {
        Some("it has shut down, and has controller.return_timeout to come back")
    } else if has_time && member.is_shutting_down {
        Some("it is in a held shutdown")
    } else if has_time && has_booted {
        Some("it has booted since its last heartbeat")
    } else {
        None
    }
}

/// Whether a majority of the control plane runs on without this node.
pub fn spares_control_plane<'a>(
    member: &Member,
    members: impl Iterator<Item = &'a Member>,
    is_heard: impl Fn(&Member) -> bool,
) -> bool {
    let plane: Vec<&Member> = members.filter(|it| it.is_control_plane && !it.deleted).collect();
    let running = plane.iter().filter(|it| it.id != member.id && is_heard(it)).count();
    let Servers { running: others_running, all: others } = member.other_servers;
    !member.is_control_plane || 2 * (running + others_running) > plane.len() + others
}

#[derive(Debug, PartialEq)]
pub enum Evacuation {
    Pending,
    /// With the number of the fact.
    Proven(u64),
    Failed(String),
}

/// The node goes on running, so each volume has to be fenced as well as gone.
pub fn evacuation(
    fence: &Fence,
    member: &Member,
    record: &NodeRecord,
    leftovers: &LeftoverAttachments,
) -> Evacuation {
    let summary = record
        .fact
        .as_ref()
        .and_then(|it| final_fact(it, member, record))
        .filter(|it| it.evacuation && it.trigger == Trigger::Command);
    let (Some(summary), Some(fact)) = (summary, &record.fact) else { return Evacuation::Pending };
    if !summary.detach || !is_clean(summary) || is_outlived(fact, leftovers) {
        return match fact.seq > fence.seq {
            true => Evacuation::Failed(fact.statement.sentence()),
            false => Evacuation::Pending,
        };
    }
    let volumes = fence.volumes.iter().map(|it| &it.claim);
    for claim in member.in_use.iter().chain(&leftovers.in_use).chain(volumes) {
        let subject = detach::Subject::Claim(claim.clone());
        let decision =
            detach::decide(std::slice::from_ref(fact), &subject, NodeState::MayBeRunning);
        if !decision.may_detach {
            return Evacuation::Failed(decision.reason);
        }
    }
    Evacuation::Proven(fact.seq)
}
