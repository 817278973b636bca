//! The step that frees the disks beneath a drain's volumes: close their stack, and prove them.

use std::time::Duration;

use facts::volume::{Role, VolumeId};

use super::context::{Context, Waits};
use super::proof::{give_up_on, is_hopeless, not_due, prove, volume_gate};
use crate::gates::status::GateStatus;
use crate::gates::volumes::{LeftInUse, VolumeReason};
use crate::plan::step::{Dependency, StepId};
use crate::storage::volume::Volume;
use crate::task::Key;

/// How many failed attempts make a drain give disks up. Their volumes are free by then, so they are
/// not worth the deadline.
const ATTEMPTS: u32 = 4;
/// The same while what holds them may only be udev.
const ATTEMPTS_IF_FLEETING: u32 = 7;

/// Disks are given up this long before the deadline, so that a tool that hangs on one of them
/// leaves time to fence the others.
const FENCING_TIME: Duration = Duration::from_secs(3);

/// Makes a volume of the disks beneath each partition or mapping that has been freed.
pub fn adopt(cx: &mut Context<'_>) {
    cx.world.volumes.forget_replaced();
    cx.scope.awaited_stacks.clear();
    let host = cx.host();
    let is_freed = |it: &&Volume| {
        it.verdict.is_gone()
            && it.storage.is_layered()
            && host.closes_stack_of(it)
            && host.world.disks_beneath(&it.storage.id).is_none()
    };
    for id in
        host.volumes().filter(is_freed).map(|it| it.storage.id.clone()).collect::<Vec<VolumeId>>()
    {
        let Some(stack) = cx.world.stack_of(&id) else {
            if cx.world.tasks.failures(&Key::Stack) < ATTEMPTS {
                cx.scope.awaited_stacks.insert(id);
            }
            continue;
        };
        let is_free = |it: &Volume| cx.scope.role(it) != Role::Managed || it.verdict.is_gone();
        if cx.host().staying_in(&stack).is_none()
            && cx.world.volumes_in(&stack).all(is_free)
            && let Some(disks) = cx.world.volumes.adopt_disks(&stack)
        {
            cx.scope.resident.remove(&disks);
            cx.scope.choose([disks]);
        }
    }
}

/// It has no gate before [`adopt`] has made its volume.
pub fn run(id: &VolumeId, waits: &Waits<'_>, cx: &mut Context<'_>) -> Option<GateStatus> {
    let disks = cx.world.volumes.get(id).filter(|it| it.is_disks)?.clone();
    let reason = match waits.for_stage() {
        true => not_due(&disks, cx),
        false => free(&disks, waits, cx).unwrap_or_else(|why| give_up_on(&disks, why, cx)),
    };
    Some(volume_gate(&disks, reason))
}

fn free(
    disks: &Volume,
    waits: &Waits<'_>,
    cx: &mut Context<'_>,
) -> Result<VolumeReason, LeftInUse> {
    let (id, schedule) = (&disks.storage.id, cx.rules.schedule);
    let is_gone = disks.verdict.is_gone() && cx.is_current(disks);
    let last_call =
        schedule.deadline - FENCING_TIME.min(schedule.deadline.since(schedule.started) / 4);
    if !is_gone && !disks.said_fenced && cx.is_past(last_call) {
        return Err(LeftInUse::OutOfTime);
    }
    if is_gone || cx.world.is_proving(id) {
        return Ok(prove(disks, cx));
    }
    if cx.world.is_closing(id) {
        return Ok(VolumeReason::ClosingMappings);
    }
    let Some(stack) = cx.world.stack_of(id) else {
        let error =
            cx.error(&Key::Stack).filter(|_| cx.world.tasks.failures(&Key::Stack) >= ATTEMPTS);
        return error
            .map_or(Ok(VolumeReason::Proving), |error| Err(LeftInUse::StackUnreadable(error)));
    };
    if let Some(obstacle) = cx.host().staying_in(&stack).or_else(|| cx.host().staying_open(&stack))
    {
        return Err(LeftInUse::Obstacle(obstacle));
    }
    if let Some(volume) = first_awaited_volume(waits, cx) {
        return match is_hopeless(volume, cx) {
            true => Err(LeftInUse::NotProven(volume.name().clone())),
            false => Ok(VolumeReason::AwaitsVolumeOnIt(volume.name().clone())),
        };
    }
    if let Some(part) = cx.world.fenced_parts(id, &stack).into_iter().next() {
        let may_replace = cx.rules.is_for_good() || cx.scope.only.is_some();
        if !may_replace || cx.error(&Key::Unfence(part.clone())).is_some() {
            return Err(LeftInUse::OwnFence(part));
        }
        cx.world.unfence(&part);
        return Ok(VolumeReason::ReplacingFence(part));
    }
    let attempts = if disks.verdict.is_fleeting() { ATTEMPTS_IF_FLEETING } else { ATTEMPTS };
    let has_failed =
        cx.is_current(disks) && cx.world.tasks.failures(&Key::Prove(id.clone())) >= attempts;
    if has_failed || is_hopeless(disks, cx) {
        return Err(LeftInUse::NotFree(
            disks.verdict.clone(),
            cx.error(&Key::Mappings(id.clone())),
        ));
    }
    if cx.world.close(id, &stack) {
        cx.undo.closed.insert(id.clone());
        return Ok(VolumeReason::ClosingMappings);
    }
    Ok(prove(disks, cx))
}

fn first_awaited_volume<'a>(waits: &Waits<'_>, cx: &'a Context<'_>) -> Option<&'a Volume> {
    waits.0.iter().find_map(|dependency| match dependency {
        Dependency::Step(StepId::FreeVolume(id)) => cx.world.volumes.get(id),
        _ => None,
    })
}
