//! What is found out about the volumes' users when a drain begins.

use std::collections::BTreeMap;

use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use crate::cluster::Forecast;
use crate::storage::mounts::Storage;
use crate::storage::stack::Stack;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub holders: BTreeMap<VolumeId, Vec<Holder>>,
    /// Services that declare a need for one of the volume's mounts.
    pub dependents: BTreeMap<VolumeId, Vec<Text>>,
    /// Block storage that is in use, and in none of the host's mounts.
    pub strays: Vec<Storage>,
    /// Copies of a mounted volume in other namespaces, which will not go when the host's does.
    pub pins: BTreeMap<VolumeId, Vec<Holder>>,
    /// The allocation of each container that Nomad has started.
    pub containers: BTreeMap<Text, Text>,
    /// Made only for a dry run.
    pub forecast: Forecast,
    /// So are these: the stacks of the managed volumes.
    pub stacks: Vec<Stack>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub active: bool,
    /// False for a scope or a transient service, which is gone once it has stopped.
    pub restartable: bool,
    /// Active sockets, timers and paths that would start it again.
    pub triggers: Vec<Text>,
    /// Active units that systemd stops along with it.
    pub dependents: Vec<Text>,
    /// Units that start after it, and so have to stop before it.
    pub before: Vec<Text>,
}
