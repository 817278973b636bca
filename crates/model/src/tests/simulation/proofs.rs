//! A proof, which can be wrong in the ways that a real one can.
//!
//! It is true of one moment, and its result comes later. It can list a disk's paths just before a
//! twin is attached. udev can have the device open while it looks. Its worker can die after the
//! fence is up. An opener that comes after it gets past its fence.

use facts::device::BlockDevice;
use facts::process::{Pid, ProcessId};
use facts::verdict::{Proof, Verdict};

use super::Simulation;
use super::disks::Fence;
use crate::storage::inspection::{Judgement, Subject};
use crate::storage::mounts::Storage;

impl Simulation {
    /// The storage with its disk. Paths that have ceased to exist stay listed.
    pub fn learn(&self, mut storage: Storage) -> Storage {
        let mut disks = storage.disks_or_devices();
        if let Some(disk) = self.machine.disks.iter().find(|it| it.carries(&storage)) {
            let mut now = disk.describe();
            if !storage.devices.iter().all(|own| disk.devices().any(|it| it == own)) {
                let recorded = disks.iter().flat_map(|it| &it.paths);
                now.paths.extend(recorded.filter(|it| !disk.paths.contains(it)).cloned());
            }
            disks = vec![now];
        }
        storage.disks = disks;
        storage
    }

    pub fn prove(&mut self, subject: Subject, fence: bool) -> Result<Judgement, String> {
        let mut storage = self.learn(subject.storage.clone());
        let number = (0..2).find(|it| self.machine.disks[*it].carries(&storage));
        let mut judgement = match number {
            None => Verdict::Gone { proof: Proof::DeviceRemoved }.into(),
            Some(number) => self.judge(number, &subject, fence),
        };
        let is_on_mapping = storage.devices.iter().any(BlockDevice::is_dm_or_md);
        let free = judgement.verdict.is_gone() && (number.is_none() || !is_on_mapping);
        storage.disks.iter_mut().for_each(|disk| disk.free = free);
        if judgement.verdict.is_gone() {
            self.watch.note_free(storage.id.clone(), self.now);
        }
        if let Some(number) = number.filter(|_| self.fault(40)) {
            self.machine.disks[number].add_twin();
        }
        judgement.storage = Some(storage);
        if self.fault(30) { Err("the worker was killed".to_owned()) } else { Ok(judgement) }
    }

    fn judge(&mut self, number: usize, subject: &Subject, fence: bool) -> Judgement {
        let (is_opened_by_udev, holders) = (self.fault(10), self.holders(number));
        self.machine.fences_raised += 1;
        let process = ProcessId { pid: Pid(100 + self.machine.fences_raised), started: self.now.0 };
        let disk = &mut self.machine.disks[number];
        let is_on_mapping = subject.storage.devices.iter().any(BlockDevice::is_dm_or_md);
        let own = if is_on_mapping { disk.mapping.as_slice() } else { &disk.paths }.to_vec();
        let over = |devices: &[BlockDevice]| {
            let covers = |it: &&Fence| devices.iter().all(|device| it.devices.contains(device));
            disk.fences.iter().find(covers).map(|it| it.process)
        };
        let judged = |verdict: Verdict, fence| Judgement { fence, ..verdict.into() };
        if own.is_empty() {
            return judged(Verdict::Gone { proof: Proof::SuperblockEnded }, over(&disk.paths));
        }
        let standing = over(&own);
        let partial = own.iter().find_map(|it| disk.fence_over(it)).filter(|_| standing.is_none());
        if let Some(partial) = partial.filter(|it| fence || subject.fence == Some(it.process)) {
            let judgement =
                judged(Verdict::unknown("its fence misses a twin"), Some(partial.process));
            return Judgement { is_fence_partial: true, ..judgement };
        }
        if disk.is_in_use() || is_opened_by_udev || !is_on_mapping && disk.mapping.is_some() {
            return judged(Verdict::Held { holders }, standing);
        }
        let raised = (fence && standing.is_none()).then_some(process);
        disk.fences.extend(raised.map(|process| Fence { process, devices: own }));
        judged(Verdict::Gone { proof: Proof::ExclusiveOpen }, standing.or(raised))
    }
}
