//! What a drain has taken away, so that `resume` can put it back.

use std::collections::{BTreeMap, BTreeSet};

use facts::text::Text;
use facts::volume::VolumeId;

use crate::storage::unmount_order::UnmountStep;
use crate::survey::Unit;

/// Each entry is stored before the task that it stands for is started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Undo {
    /// In the order that they were unmounted.
    pub mounts: Vec<UnmountStep>,
    pub units: BTreeMap<Text, Unit>,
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
