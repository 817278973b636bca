//! Closing the mappings on a disk whose volumes are all free, and opening them again.
//!
//! The disks of one stack become a raw volume of their own, which is proven and fenced like any
//! other. A drain and `release` both take these steps.

use facts::text::{Text, listed};
use facts::verdict::{HoldKind, Holder, Verdict};
use facts::volume::VolumeId;

use super::state::World;
use crate::event::{Event, EventKind};
use crate::storage::inspection::Closing;
use crate::storage::stack::{Obstacle, Stack};
use crate::storage::volume::Volume;
use crate::task::{Key, Task};

impl World {
    /// The stack that a volume lies in. If that is not known, it is asked for.
    pub fn stack_of(&mut self, id: &VolumeId) -> Option<Stack> {
        let storage = &self.volumes.get(id)?.storage;
        let known = self.stacks.iter().find(|stack| stack.carries(storage)).cloned();
        if known.is_none() {
            self.start(Task::InspectStack(storage.clone()));
        }
        known
    }

    /// Has the stack of a volume read again when it is next needed.
    pub fn forget_stack(&mut self, id: &VolumeId) {
        if let Some(volume) = self.volumes.get(id) {
            self.stacks.retain(|stack| !stack.carries(&volume.storage));
        }
    }

    /// The volumes in a stack, apart from the one that stands for its disks.
    pub fn volumes_in<'a>(&'a self, stack: &'a Stack) -> impl Iterator<Item = &'a Volume> {
        self.volumes.iter().filter(|it| !it.is_disks && stack.carries(&it.storage))
    }

    /// The volumes whose own fences keep the disks beneath them from being claimed.
    pub fn fenced_parts(&self, disks: &VolumeId, stack: &Stack) -> Vec<VolumeId> {
        let own = self.volumes.get(disks).and_then(|it| it.fence);
        let parts = self.volumes_in(stack).filter(|it| it.fence.is_some() && it.fence != own);
        parts.map(|it| it.storage.id.clone()).collect()
    }

    pub fn is_closing(&self, disks: &VolumeId) -> bool {
        self.tasks.is_running(&Key::Mappings(disks.clone()))
    }

    /// Closes the stack's mappings. Returns false if none is left to close.
    pub fn close(&mut self, disks: &VolumeId, stack: &Stack) -> bool {
        if stack.mappings.is_empty() {
            return false;
        }
        let is_proving = self.is_proving(disks);
        if let Some(volume) = self.volumes.get_mut(disks).filter(|_| !is_proving) {
            // What udev has opened again since an earlier attempt is on the list already.
            let is_new = |name| volume.closed.iter().all(|it| it.name() != name);
            let new: Vec<_> = stack.mappings.iter().filter(|it| is_new(it.name())).collect();
            volume.closed.splice(0..0, new.into_iter().cloned());
            volume.reopening = false;
            self.start(Task::CloseMappings { volume: disks.clone(), stack: stack.clone() });
        }
        true
    }

    /// Whether or not it has worked, a proof of the disks comes next, and names what is left.
    pub fn mappings_closed(&mut self, id: &VolumeId, stack: &Stack, closing: Closing) {
        let Closing { still_open, error } = closing;
        let Some(volume) = self.volumes.get_mut(id) else { return };
        volume.closed.retain(|mapping| !still_open.contains(&mapping.device));
        for known in self.stacks.iter_mut().filter(|it| it.carries(&volume.storage)) {
            known.mappings.clear();
        }
        if error.is_none() {
            let report = volume.report();
            let names = listed(stack.mappings.iter().map(|it| it.name()));
            let message = format!("Closed {names}, to free {}", report.backing());
            self.report(Event::new(EventKind::MappingsClosed, message).about(&report));
        }
        self.tasks.back_off(Key::Mappings(id.clone()), error, self.now);
    }

    /// The next step of `release` for the disks beneath a volume. Returns the volume that stands
    /// for them once nothing is left to close, or else why they stay in use.
    pub fn close_for_release(&mut self, id: &VolumeId) -> Result<Option<VolumeId>, String> {
        let Some(stack) = self.stack_of(id) else {
            let error = self.tasks.error(&Key::Stack);
            return error
                .map_or(Ok(None), |it| Err(format!("what lies on it cannot be read: {it}")));
        };
        let obstacle = self.obstacle_in(&stack, Volume::is_mounted);
        if let Some(obstacle) = obstacle.or(stack.unclosable()).or(stack.perishable()) {
            return Err(obstacle.to_string());
        }
        let disks = self.volumes.adopt_disks(&stack).ok_or("its disks are not known")?;
        let parts = self.fenced_parts(&disks, &stack);
        for part in &parts {
            if let Some(error) = self.tasks.error(&Key::Unfence(part.clone())) {
                return Err(format!("the fence on {part} stays for now: {error}"));
            }
            self.unfence(part);
        }
        let is_busy = self.is_closing(&disks)
            || self.volumes_in(&stack).any(|it| self.is_proving(&it.storage.id));
        Ok(Some(disks.clone())
            .filter(|_| parts.is_empty() && !is_busy && !self.close(&disks, &stack)))
    }

    /// What keeps a stack in use: a volume that `stays`, swap, or a device that is excluded.
    pub fn obstacle_in(&self, stack: &Stack, stays: impl Fn(&Volume) -> bool) -> Option<Obstacle> {
        let is_excluded = |it: &&Text| stack.members.iter().any(|on| on.path == **it);
        let volume = self.volumes_in(stack).find(|it| stays(it)).map(Volume::name);
        let name = volume.or(self.settings.selection.exclude.iter().find(is_excluded));
        name.cloned().map(Obstacle::Carries).or(stack.has_swap.then_some(Obstacle::Swap))
    }

    /// Undoes `release`: drops the volume's fence, and opens what was closed on its disks.
    pub fn put_back(&mut self, id: &VolumeId) {
        self.unfence(id);
        if let Some(disks) = self.disks_beneath(id).map(|it| it.storage.id.clone()) {
            self.unfence(&disks);
            self.reopen(&disks);
        }
    }

    /// The volume that stands for the disks that this one lies on. It may be the same one.
    pub fn disks_beneath(&self, id: &VolumeId) -> Option<&Volume> {
        let volume = self.volumes.get(id)?;
        let carries = |it: &&Volume| it.is_disks && volume.storage.lies_on(&it.storage.disks);
        Some(volume).filter(|it| it.is_disks).or_else(|| self.volumes.iter().find(carries))
    }

    pub fn reopen(&mut self, disks: &VolumeId) {
        if let Some(volume) = self.volumes.get_mut(disks).filter(|it| !it.reopening) {
            volume.reopening = !volume.closed.is_empty();
            self.tasks.clear(&Key::Mappings(disks.clone()));
        }
    }

    /// The fence has to be down first, and that takes a fact.
    pub fn keep_reopening(&mut self) {
        let is_due = |it: &&Volume| {
            it.reopening
                && it.fence.is_none()
                && !it.said_fenced
                && !self.is_proving(&it.storage.id)
        };
        let task = |it: &Volume| Task::OpenMappings {
            volume: it.storage.id.clone(),
            mappings: it.closed.clone(),
            disks: it.storage.disks.clone(),
        };
        for task in self.volumes.iter().filter(is_due).map(task).collect::<Vec<Task>>() {
            self.start(task);
        }
    }

    /// With `is_needed`, what could not be opened stays on the list for the next `resume`.
    pub fn mappings_opened(&mut self, id: &VolumeId, error: Option<&str>, is_needed: bool) {
        self.forget_stack(id);
        let Some(volume) = self.volumes.get_mut(id) else { return };
        volume.reopening = false;
        if !volume.is_mounted() {
            let remedy = format!("node-watcher release {}", volume.storage.source.quoted());
            let lowest = volume.closed.last().filter(|_| error.is_none());
            let holder = lowest.map(|it| Holder::new(HoldKind::StackedDevice, it.name(), remedy));
            volume.verdict = Verdict::Held { holders: holder.into_iter().collect() };
        }
        let (report, names) = (volume.report(), listed(volume.closed.iter().map(|it| it.name())));
        if error.is_none() || !is_needed {
            volume.closed.clear();
        }
        let event = match error {
            None => Event::new(EventKind::MappingsOpened, format!("Opened {names} again")),
            Some(error) => {
                self.tasks.back_off(Key::Mappings(id.clone()), Some(error.to_owned()), self.now);
                Event::new(EventKind::MappingsLeftClosed, error)
            }
        };
        self.report(event.about(&report));
    }

    /// Once a volume is mounted on them again, disks are not gone, and need no volume of their own.
    pub fn retire_disks_in_use(&mut self) {
        let in_use = |disks: &&Volume| {
            let is_on_them =
                |it: &Volume| it.is_mounted() && it.storage.lies_on(&disks.storage.disks);
            disks.is_disks && self.volumes.iter().any(is_on_them)
        };
        let ids: Vec<VolumeId> =
            self.volumes.iter().filter(in_use).map(|it| it.storage.id.clone()).collect();
        for id in ids {
            let is_busy = self.is_proving(&id) || self.is_closing(&id);
            let Some(volume) = self.volumes.get_mut(&id) else { continue };
            if volume.verdict.is_gone() {
                self.volumes.overrule(&id, Verdict::Held { holders: Vec::new() });
            } else if !is_busy
                && !volume.said_gone
                && volume.fence.is_none()
                && volume.closed.is_empty()
            {
                self.volumes.forget(|it| it.storage.id == id);
            }
        }
    }
}
