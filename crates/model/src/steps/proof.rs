//! What the steps for volumes and for disks share: their gate, and their proof.

use std::time::Duration;

use facts::gate::GateId;
use facts::verdict::Verdict;
use facts::volume::VolumeReport;

use super::context::Context;
use super::state::FinalProofs;
use crate::gates::status::GateStatus;
use crate::gates::volumes::{LeftInUse, TitledVolumeReason, VolumeReason};
use crate::storage::volume::Volume;
use crate::task::Key;

/// A proof this recent when the last gate passes is not made again for the final fact.
const FRESH: Duration = Duration::from_secs(1);

pub fn volume_gate(volume: &Volume, reason: VolumeReason) -> GateStatus {
    let Volume { claims, path_lost, .. } = volume;
    let reason = TitledVolumeReason {
        name: volume.name().clone(),
        claims: claims.clone(),
        reason,
        path_lost: path_lost.clone(),
        stall: None,
    };
    GateStatus::new(GateId::Volume(volume.storage.id.clone()), reason)
}

/// What a volume says while an earlier stage keeps its step from running.
pub fn not_due(volume: &Volume, cx: &Context<'_>) -> VolumeReason {
    match cx.host().is_cluster() {
        true => VolumeReason::AwaitsCluster,
        false => VolumeReason::NotDue(volume.verdict.kind()),
    }
}

/// Makes the volume an exception. Its gate passes, and goes on showing why.
pub fn give_up_on(volume: &Volume, why: LeftInUse, cx: &mut Context<'_>) -> VolumeReason {
    let reason = VolumeReason::LeftInUse(why);
    cx.scope
        .left_in_use
        .insert(volume.storage.id.clone(), volume_gate(volume, reason.clone()).reason);
    reason
}

/// Whether a proof in this drain has said that no later one will succeed.
pub fn is_hopeless(volume: &Volume, cx: &Context<'_>) -> bool {
    cx.is_current(volume) && matches!(volume.verdict, Verdict::Unknown { lasting: true, .. })
}

/// Asks for a proof of an unmounted volume, unless it has one that will do.
pub fn prove(volume: &Volume, cx: &mut Context<'_>) -> VolumeReason {
    let id = &volume.storage.id;
    let is_current = cx.is_current(volume);
    let is_covered = || cx.scope.disks_beneath(volume, cx.world).is_some();
    let (is_stale, fence) = match cx.states.final_proofs {
        FinalProofs::Due { since, raise_fences } if !is_covered() => {
            (volume.judged_at + FRESH < since, raise_fences && volume.lacks_fence())
        }
        _ => (false, false),
    };
    let judged =
        || VolumeReason::Judged(Box::new(VolumeReport { path_lost: None, ..volume.report() }));
    match &volume.verdict {
        Verdict::Gone { .. } if is_current && cx.scope.awaited_stacks.contains(id) => {
            return VolumeReason::Proving;
        }
        Verdict::Gone { .. } if is_current && !is_stale && !fence => return judged(),
        Verdict::Unknown { lasting: true, .. } if is_current => return judged(),
        _ => {}
    }
    cx.undo.fenced.extend(fence.then(|| id.clone()));
    cx.world.prove(id, fence);
    match volume.verdict {
        Verdict::Gone { .. } => VolumeReason::ProvingAgain,
        _ if is_current && !cx.world.tasks.is_running(&Key::VolumeFact(id.clone())) => judged(),
        _ => VolumeReason::Proving,
    }
}
