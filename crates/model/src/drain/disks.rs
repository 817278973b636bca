//! The disks beneath a drain's volumes: closing their stacks, fencing them, and undoing both.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use facts::drain::DrainMode;
use facts::gate::{Gate, GateState};
use facts::verdict::{HoldKind, Holder, Proof, Verdict};
use facts::volume::{Role, VolumeId};
use serde::{Deserialize, Serialize};

use super::Drain;
use super::gates::{passed, waiting};
use crate::storage::stack::Stack;
use crate::storage::volume::Volume;
use crate::task::Key;
use crate::time::BootTime;
use crate::world::World;

/// How many failed attempts make a drain give disks up: usually, and while what holds them may
/// only be udev. Their volumes are free by then, so they are not worth the deadline.
const ATTEMPTS: (u32, u32) = (4, 7);

/// Disks are given up this long before the deadline, so that a tool that hangs on one of them
/// leaves time to fence the others.
const FENCING_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Disks {
    /// The volumes that this drain has given up and lists as exceptions, each with its gate's detail.
    pub left_in_use: BTreeMap<VolumeId, String>,
    /// The volumes whose stacks are being read.
    #[serde(skip)]
    pub awaited: BTreeSet<VolumeId>,
    /// The final fact is about to authorise a detach, so the last proofs raise fences.
    #[serde(skip)]
    pub is_fencing: bool,
    /// When the drain began to drop its fences.
    #[serde(skip)]
    unfencing_since: Option<BootTime>,
}

impl Drain {
    /// Makes a volume of the disks beneath each partition or mapping that has been freed.
    pub(super) fn take_up_disks(&mut self, world: &mut World) {
        world.volumes.forget_replaced();
        self.disks.awaited.clear();
        let is_freed = |it: &&Volume| {
            it.verdict.is_gone()
                && it.storage.is_layered()
                && self.role(it) == Role::Managed
                && self.closes_stack_of(it, world)
                && world.disks_beneath(&it.storage.id).is_none()
        };
        for id in world.volumes.ids(is_freed) {
            match world.stack_of(&id) {
                Some(stack) if self.stays_on(&stack, world).is_none() => {
                    let is_free =
                        |it: &Volume| self.role(it) != Role::Managed || it.verdict.is_gone();
                    if world.volumes_in(&stack).all(is_free) {
                        let disks = world.volumes.adopt_disks(&stack);
                        disks.iter().for_each(|id| _ = self.resident.remove(id));
                    }
                }
                None if world.tasks.failures(&Key::Stack) < ATTEMPTS.0 => {
                    self.disks.awaited.insert(id);
                }
                _ => {}
            }
        }
    }

    /// An orchestrator can put work back after a drain without telling us, and expects its
    /// devices as it left them. A shutdown in place asks for no detach.
    pub(super) fn closes_stack_of(&self, volume: &Volume, world: &World) -> bool {
        self.is_for_good() || !self.is_shutdown() && self.acts(world) && !volume.orchestrated
    }

    /// Whether the machine is not expected to go on after this drain.
    fn is_for_good(&self) -> bool {
        self.authorises_detach() || self.drain_mode == Some(DrainMode::Terminating)
    }

    pub(super) fn authorises_detach(&self) -> bool {
        self.is_shutdown() && !self.is_in_place()
    }

    /// What lies in the stack and is not this drain's to free.
    pub(super) fn stays_on(&self, stack: &Stack, world: &World) -> Option<String> {
        world.obstacle_in(stack, |it| match self.role(it) {
            Role::Managed => !self.closes_stack_of(it, world),
            Role::Resident | Role::Excluded => it.is_mounted(),
        })
    }

    /// The mappings that keep this drain from closing the stack.
    pub(super) fn stays_open(&self, stack: &Stack) -> Option<String> {
        let kept = stack.names(|it| !it.reopens && !self.is_for_good());
        let kept =
            kept.map(|names| format!("{names} stays open, since `resume` could not open it again"));
        stack.unclosable().or(stack.perishable().filter(|_| !self.is_shutdown())).or(kept)
    }

    /// The gate of the volume that stands for a stack's disks. Nothing is stopped for it.
    pub(super) fn free_disks(&mut self, disks: &Volume, world: &mut World) -> (GateState, String) {
        let id = &disks.storage.id;
        let is_current = disks.judged_at >= self.budget.started;
        let is_gone = disks.verdict.is_gone() && is_current;
        let allowed = self.budget.deadline.since(self.budget.started);
        let last_call = self.budget.deadline - FENCING_TIME.min(allowed / 4);
        if !is_gone && !disks.said_fenced && self.migration.is_past(last_call, world.now) {
            return self.leave_in_use(disks, "the time to close and prove it has run out");
        }
        if is_gone || world.is_proving(id) {
            return self.prove(disks, world);
        }
        if world.is_closing(id) {
            return waiting("has its mappings closed");
        }
        let Some(stack) = world.stack_of(id) else {
            return match world.tasks.error(&Key::Stack) {
                Some(error) if world.tasks.failures(&Key::Stack) >= ATTEMPTS.0 => {
                    self.leave_in_use(disks, &format!("what lies on it cannot be read: {error}"))
                }
                _ => waiting("is being proven free"),
            };
        };
        if let Some(reason) = self.stays_on(&stack, world).or_else(|| self.stays_open(&stack)) {
            return self.leave_in_use(disks, &reason);
        }
        let is_open = |it: &&Volume| {
            let is_free = it.verdict.is_gone() && it.judged_at >= self.budget.started;
            self.role(it) == Role::Managed && (!is_free || world.is_proving(&it.storage.id))
        };
        if let Some(volume) = world.volumes_in(&stack).find(is_open) {
            return match volume.verdict {
                Verdict::Unknown { lasting: true, .. }
                    if volume.judged_at >= self.budget.started =>
                {
                    self.leave_in_use(disks, &format!("{} is not proven free", volume.name()))
                }
                _ => waiting(format!("waits for {}, which lies on it", volume.name())),
            };
        }
        if let Some(part) = world.fenced_parts(id, &stack).first() {
            if !self.is_for_good() || world.tasks.error(&Key::Unfence(part.clone())).is_some() {
                return self.leave_in_use(disks, &format!("{part} has a fence of its own"));
            }
            world.unfence(part);
            return waiting(format!("takes the place of the fence on {part}"));
        }
        let attempts = if disks.verdict.is_fleeting() { ATTEMPTS.1 } else { ATTEMPTS.0 };
        let is_hopeless = matches!(disks.verdict, Verdict::Unknown { lasting: true, .. });
        if is_current && (is_hopeless || world.tasks.failures(&Key::Prove(id.clone())) >= attempts)
        {
            let error = world.tasks.error(&Key::Mappings(id.clone()));
            let error = error.map(|error| format!("; {error}")).unwrap_or_default();
            return self.leave_in_use(disks, &format!("it is {}{error}", disks.verdict));
        }
        if world.close(id, &stack) {
            self.undo.closed.insert(id.clone());
            return waiting("has its mappings closed");
        }
        self.prove(disks, world)
    }

    /// Two disks can have one identity. If the other is mounted to stay, this one is never free.
    pub(super) fn gives_up_on(&mut self, id: &VolumeId, holders: &[Holder], world: &World) -> bool {
        let Some(volume) = world.volumes.get(id) else { return false };
        let stays = |holder: &&Holder| {
            let is_there = |it: &Volume| it.is_mounted() && it.points.contains(&holder.what);
            holder.how == HoldKind::Namespace
                && holder.pid.is_none()
                && world.volumes.iter().any(|it| self.role(it) != Role::Managed && is_there(it))
        };
        let mount = holders.iter().find(stays).filter(|_| !volume.is_disks);
        if let Some(Holder { what, .. }) = mount {
            self.leave_in_use(volume, &format!("a disk with its identity is mounted at {what}"));
        }
        volume.is_disks || mount.is_some()
    }

    fn leave_in_use(&mut self, volume: &Volume, reason: &str) -> (GateState, String) {
        let detail = format!("is left in use: {reason}");
        self.disks
            .left_in_use
            .insert(volume.storage.id.clone(), format!("{} {detail}", volume.name()));
        passed(detail)
    }

    /// Adds the gates of the volumes that were given up, so that the reason stays in sight.
    pub(super) fn add_gates_left_in_use(&self, gates: &mut Vec<Gate>) {
        for (id, detail) in &self.disks.left_in_use {
            let gate = Gate::new(format!("volume:{id}"), passed(detail));
            if !gates.contains(&gate) {
                gates.push(gate);
            }
        }
    }

    /// The disks beneath a volume, if this drain is to prove them. Their proof covers the volume.
    pub(super) fn cover_of<'a>(&self, volume: &Volume, world: &'a World) -> Option<&'a Volume> {
        let disks = world.disks_beneath(&volume.storage.id)?;
        Some(disks).filter(|it| !volume.is_disks && self.role(it) == Role::Managed)
    }

    pub(super) fn needs_fence(&self, volume: &Volume) -> bool {
        self.disks.is_fencing && self.closing_since.is_some() && lacks_fence(volume)
    }

    /// Whether a final fact that allows a detach lists the volume. An orchestrator's is listed even
    /// without a fence, because the controller of version 0.1.0 frees only what is listed.
    pub(super) fn stays_gone(&self, volume: &Volume, world: &World) -> bool {
        volume.may_authorise() || volume.orchestrated || self.has_authorised_disks(volume, world)
    }

    fn has_authorised_disks(&self, volume: &Volume, world: &World) -> bool {
        self.cover_of(volume, world).is_some_and(Volume::may_authorise)
    }

    /// Whether the shutdown's final fact has been retracted, and is true again. The detach of one
    /// disk ends its fence, and must not cost the other disks their authorisation.
    pub(super) fn may_authorise_again(&self, world: &World) -> bool {
        let is_settled = |it: &Volume| {
            it.verdict.is_gone() && (self.has_authorised_disks(it, world) || !lacks_fence(it))
        };
        self.authorises_detach()
            && self.undo.retracted
            && !self.detach_authorised
            && self.retract.is_none()
            && world.volumes.in_sync
            && !world.tasks.is_running(&Key::NodeFact("final"))
            && self.volumes(world).all(is_settled)
    }

    /// Drops the fences of a shutdown that has been called off.
    pub(super) fn drop_fences(&mut self, world: &mut World) {
        let since = *self.disks.unfencing_since.get_or_insert(world.now);
        self.undo.fenced.retain(|id| {
            let Some(volume) = world.volumes.get(id) else { return false };
            let is_unclear = matches!(volume.verdict, Verdict::Unknown { .. })
                && world.tasks.failures(&Key::Prove(id.clone())) < ATTEMPTS.0;
            if volume.fence.is_some() {
                world.unfence(id);
                return false;
            }
            // A crash may have lost the news of a fence. A proof finds it.
            let is_open = !volume.is_mounted() && (volume.judged_at < since || is_unclear);
            if is_open {
                world.prove(id, false);
            }
            is_open || world.is_proving(id)
        });
    }

    /// Opens what the drain has closed. Returns whether the devices are ready to be mounted.
    pub(super) fn reopen_stacks(&mut self, world: &mut World) -> bool {
        if !self.undo.fenced.is_empty() {
            return false;
        }
        self.undo.closed.retain(|id| world.volumes.get(id).is_some_and(|it| !it.closed.is_empty()));
        for id in &self.undo.closed {
            world.put_back(id);
        }
        !world.volumes.iter().any(|volume| volume.reopening)
    }

    pub fn has_closed(&self, disks: &VolumeId) -> bool {
        self.undo.closed.contains(disks)
    }
}

/// systemd closes a dm-crypt device in a shutdown, and would wait for a fence on it.
fn lacks_fence(volume: &Volume) -> bool {
    volume.verdict == (Verdict::Gone { proof: Proof::ExclusiveOpen })
        && !volume.said_fenced
        && !volume.storage.devices.iter().any(|device| device.is_crypt())
}
