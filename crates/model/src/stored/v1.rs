//! Version 1 of state.json. The types of `facts` appear in it as they are, since those are a fixed
//! format themselves.

use serde::{Deserialize, Serialize};

use super::convert::Stored;
use super::v1_cluster::MembershipV1;
use super::v1_drain::DrainV1;
use super::v1_storage::VolumesV1;
use crate::drain::state::Drain;
use crate::membership::Membership;
use crate::storage::inventory::Volumes;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedState {
    volumes: VolumesV1,
    drain: Option<DrainV1>,
    #[serde(default)]
    volume_drains: Vec<DrainV1>,
    #[serde(default)]
    cluster: MembershipV1,
}

impl SavedState {
    pub(crate) fn new(
        volumes: &Volumes,
        drain: Option<&Drain>,
        volume_drains: &[Drain],
        cluster: &Membership,
    ) -> Self {
        Self {
            volumes: Stored::save(volumes),
            drain: drain.map(Stored::save),
            volume_drains: volume_drains.iter().map(Stored::save).collect(),
            cluster: Stored::save(cluster),
        }
    }

    pub(crate) fn load(self) -> (Volumes, Option<Drain>, Vec<Drain>, Membership) {
        (self.volumes.load(), self.drain.load(), self.volume_drains.load(), self.cluster.load())
    }
}
