//! What is found out about the volumes' users when a drain begins.

use std::collections::{BTreeMap, BTreeSet};

use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use crate::cluster::Forecast;
use crate::provider::Provider;
use crate::storage::mounts::Storage;
use crate::storage::stack::Stack;
use crate::unit::Unit;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub holders: BTreeMap<VolumeId, Vec<Holder>>,
    /// Those that have mounted a volume on purpose in a namespace of their own, as containers do.
    pub binds: BTreeMap<VolumeId, Vec<Holder>>,
    /// Units that declare a need for one of the volume's mounts.
    pub dependents: BTreeMap<VolumeId, Vec<Text>>,
    /// Of each volume that the NFS server exports, the unit that stands for its exports.
    pub exports: BTreeMap<VolumeId, Text>,
    /// Every volume that it exports, managed or not.
    pub exported: BTreeSet<VolumeId>,
    /// The unit of the NFS server, if systemd runs it.
    pub nfs_server: Option<Text>,
    pub providers: Vec<Provider>,
    /// Each unit that is named here, with all that would have to stop along with it.
    pub units: BTreeMap<Text, Unit>,
    /// The mount points that fstab or a mount unit defines.
    pub defined_mounts: BTreeSet<Text>,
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
