//! What each fact says of each volume, in order, and how much that counts.

use std::collections::BTreeMap;
use std::fmt;

use crate::Record;
use crate::device::BlockDevice;
use crate::disk::Disk;
use crate::drain::Trigger;
use crate::statement::Statement;
use crate::verdict::{Proof, Verdict};
use crate::volume::{VolumeId, VolumeReport};

/// What the caller knows of the node, apart from its facts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    MayBeRunning,
    /// It has been silent since the shutdown that its newest fact ends.
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Force {
    /// The volume is gone, and something keeps it so.
    Authorises,
    /// It was gone for a moment. That ends an earlier authorisation of this volume only.
    Momentary,
    /// It is in use, or may be. That ends every earlier authorisation of its disks.
    Denies,
    /// A list that changes nothing, or a final fact that has been retracted.
    Restates,
}

pub struct Entry<'a> {
    pub fact: &'a Record,
    /// The number of its fact, or of the retraction that has voided that.
    pub at: u64,
    pub volume: &'a VolumeReport,
    pub disks: Vec<Disk>,
    pub force: Force,
}

pub struct Timeline<'a> {
    /// Of the newest fact's boot.
    pub entries: Vec<Entry<'a>>,
    pub earlier: Vec<Entry<'a>>,
    latest: BTreeMap<&'a VolumeId, u64>,
}

impl<'a> Timeline<'a> {
    pub fn of(facts: &'a [Record], node: NodeState) -> Self {
        // Delivery is at least once.
        let facts: BTreeMap<u64, &Record> = facts.iter().map(|fact| (fact.seq, fact)).collect();
        let boot = facts.values().next_back().map(|fact| &fact.boot_id);
        let (mut entries, mut earlier): (Vec<Entry>, Vec<Entry>) = Default::default();
        for fact in facts.into_values() {
            let is_past = Some(&fact.boot_id) != boot
                || matches!(fact.statement, Statement::BootEnded { .. });
            if is_past {
                earlier.extend(entries_of(fact, node));
            } else if matches!(fact.statement, Statement::Retraction { .. }) {
                let is_void = |it: &&mut Entry| {
                    it.force == Force::Authorises
                        && matches!(it.fact.statement, Statement::Final(_))
                };
                entries
                    .iter_mut()
                    .filter(is_void)
                    .for_each(|it| (it.force, it.at) = (Force::Restates, fact.seq));
            } else {
                entries.extend(entries_of(fact, node));
            }
        }
        entries.sort_by_key(|entry| entry.at);
        let weighty = entries.iter().filter(|it| it.force != Force::Restates);
        Self { latest: weighty.map(|it| (&it.volume.id, it.at)).collect(), entries, earlier }
    }

    /// Whether no later fact has superseded it for its volume.
    pub fn is_latest(&self, entry: &Entry) -> bool {
        self.latest.get(&entry.volume.id) == Some(&entry.at)
    }
}

fn entries_of(fact: &Record, node: NodeState) -> Vec<Entry<'_>> {
    let listed = |volume: &VolumeReport| match volume.verdict {
        Verdict::Mounted | Verdict::Held { .. } => Force::Denies,
        Verdict::Gone { .. } | Verdict::Unknown { .. } => Force::Restates,
    };
    let entry = |volume, force| Entry::new(fact, volume, force);
    match &fact.statement {
        Statement::Volume { volume } if !volume.verdict.is_gone() => {
            vec![entry(volume, Force::Denies)]
        }
        Statement::Volume { volume } => {
            let lasts = match is_first_release(volume) {
                true => {
                    volume.fenced && volume.verdict == Verdict::Gone { proof: Proof::ExclusiveOpen }
                }
                false => volume.fenced || volume.is_removed(),
            };
            vec![entry(volume, if lasts { Force::Authorises } else { Force::Momentary })]
        }
        Statement::Final(summary) => {
            let is_down = node == NodeState::Down && summary.trigger != Trigger::Command;
            // Version 0.1.0 raised no fence in a shutdown. A layered volume rests on its disks.
            let is_kept = |it: &VolumeReport| {
                let is_layered = !it.disks.is_empty() && it.disks.iter().all(|disk| !disk.free);
                !is_first_release(it) && (it.fenced || it.is_removed() || is_layered)
            };
            let lasts = |it: &VolumeReport| is_down || summary.detach && is_kept(it);
            let force = |it: &VolumeReport| match it.verdict.is_gone() {
                true if lasts(it) => Force::Authorises,
                false if is_down => Force::Denies,
                _ => listed(it),
            };
            let volumes = summary.volumes.iter().map(|it| entry(it, force(it)));
            volumes.chain(summary.exceptions.iter().map(|it| entry(it, listed(it)))).collect()
        }
        Statement::Suspended { volumes }
        | Statement::BootEnded { not_released: Some(volumes), .. } => {
            volumes.iter().map(|it| entry(it, listed(it))).collect()
        }
        _ => Vec::new(),
    }
}

/// Version 0.1.0 named devices and no disks.
fn is_first_release(volume: &VolumeReport) -> bool {
    volume.disks.is_empty() && !volume.devices.is_empty()
}

/// Version 0.1.0 looked at no generic node and no other path. A whole virtio or Xen disk has neither.
fn has_one_way(device: &BlockDevice) -> bool {
    let name = ["/dev/vd", "/dev/xvd"].iter().find_map(|it| device.path.as_str().strip_prefix(it));
    name.is_some_and(|letters| letters.bytes().all(|it| it.is_ascii_lowercase()))
}

impl<'a> Entry<'a> {
    fn new(fact: &'a Record, volume: &'a VolumeReport, force: Force) -> Self {
        let disk = |it: &BlockDevice| Disk { free: has_one_way(it), ..Disk::of(it.clone()) };
        let disks = match is_first_release(volume) {
            true => volume.devices.iter().map(disk).collect(),
            false => volume.disks.clone(),
        };
        Self { fact, at: fact.seq, volume, disks, force }
    }

    /// The disk as this entry has it, if it authorises its detach.
    pub fn frees(&self, disk: &Disk) -> Option<&Disk> {
        self.disks.iter().find(|own| self.force == Force::Authorises && own.free && own.is(disk))
    }
}

impl fmt::Display for Entry<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fact, volume, at, .. } = self;
        write!(out, "fact {} says that {volume} is {}", fact.seq, volume.state())?;
        match self.force {
            _ if *at != fact.seq => write!(out, ", but fact {at} retracts it"),
            Force::Momentary | Force::Restates if volume.verdict.is_gone() => {
                match is_first_release(volume) {
                    true => write!(out, ", which from version 0.1.0 authorises nothing"),
                    false => write!(out, ", which is true of one moment only"),
                }
            }
            _ => Ok(()),
        }
    }
}
