//! What a drain has taken away, so that `resume` can put it back.

use std::collections::{BTreeMap, BTreeSet};

use facts::text::Text;
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use crate::provider::Provider;
use crate::storage::mounts::MountCopy;
use crate::storage::unmount_order::UnmountStep;
use crate::unit::Unit;

/// Each entry is stored before the task that it stands for is started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Undo {
    /// In the order that they were unmounted.
    pub mounts: Vec<UnmountStep>,
    pub units: BTreeMap<Text, Unit>,
    /// Those of the volumes in `mounts`.
    pub providers: Vec<Provider>,
    /// What was unmounted in other namespaces.
    pub copies: Vec<MountCopy>,
    /// The other volumes that each unit used, if the drain took out only some.
    pub needs: BTreeMap<Text, BTreeSet<VolumeId>>,
    /// Whether the outside orchestrator may have been told.
    pub announced: bool,
    /// Whether the node may have been cordoned.
    pub cordoned: bool,
    /// Whether a final fact was retracted, which its receivers have to hear of first.
    pub retracted: bool,
    /// The cluster's agent, if it may have been stopped.
    pub agent: Option<Text>,
    /// The volumes that a shutdown may have fenced.
    pub fenced: BTreeSet<VolumeId>,
    /// The volumes that stand for disks on which mappings may have been closed.
    pub closed: BTreeSet<VolumeId>,
}

impl Undo {
    /// A unit that is found a second time may be inactive only because of the drain.
    pub(crate) fn take_unit(&mut self, name: Text, unit: Unit) {
        self.units.entry(name).and_modify(|known| known.merge(unit.clone())).or_insert(unit);
    }

    /// The units that `resume` cannot start again.
    pub fn lost_units(&self) -> Vec<Text> {
        let lost = self.units.iter().filter(|(_, unit)| unit.is_lost_by_a_stop());
        lost.map(|(name, _)| name.clone()).collect()
    }
}

/// What `resume` would put back.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Restoration {
    pub open: Vec<Text>,
    pub mount: Vec<Text>,
    pub start: Vec<Text>,
    pub not_restartable: Vec<Text>,
}
