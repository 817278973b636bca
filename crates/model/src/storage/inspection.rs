//! What a worker is told about a volume, and what it reports of a proof, an unmount or a stack.

use facts::device::BlockDevice;
use facts::process::ProcessId;
use facts::text::Text;
use facts::verdict::{Verdict, Writeback};
use serde::{Deserialize, Serialize};

use super::mounts::{MountId, Storage};

/// A volume as an inspection needs it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subject {
    pub storage: Storage,
    /// Its mounts in the host's table, and those that ride on them.
    pub mounts: Vec<MountId>,
    pub points: Vec<Text>,
    /// Everywhere that it is or was mounted.
    pub known_at: Vec<Text>,
    /// Only a managed volume is searched for holders.
    pub managed: bool,
    pub superblock_ended: bool,
    /// If the superblock ends, `superblock_ended` will say so.
    pub watched: bool,
    /// It stands for whole disks, so all that lies on them holds it.
    pub is_disks: bool,
    /// The fence that it is known to have.
    pub fence: Option<ProcessId>,
    /// As the last [`Judgement`] gave it.
    pub flushed: Option<u64>,
    /// Its device is not opened while any of these files exists.
    pub csi_metadata: Vec<Text>,
}

impl Subject {
    pub fn unmounted(storage: Storage) -> Self {
        Self {
            storage,
            mounts: Vec::new(),
            points: Vec::new(),
            known_at: Vec::new(),
            managed: true,
            superblock_ended: false,
            watched: false,
            is_disks: false,
            fence: None,
            flushed: None,
            csi_metadata: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// Our fence, if one has the volume.
    pub fence: Option<ProcessId>,
    /// That fence misses one of the volume's devices, and has to make way for one that has them all.
    pub is_fence_partial: bool,
    /// The volume's storage, with all that was learnt about it.
    pub storage: Option<Storage>,
    /// How many sectors had been written to its devices when the proof flushed them.
    pub flushed: Option<u64>,
    /// Its superblock shows that it was not shut down cleanly, or its devices could not be flushed.
    pub damaged: bool,
    /// Its filesystem may still be taking writes.
    pub lives: bool,
}

impl From<Verdict> for Judgement {
    fn from(verdict: Verdict) -> Self {
        Self {
            verdict,
            fence: None,
            is_fence_partial: false,
            storage: None,
            flushed: None,
            damaged: false,
            lives: false,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unmounted {
    pub writeback: Writeback,
    pub error: Option<String>,
}

/// What has come of closing a stack's mappings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Closing {
    pub still_open: Vec<BlockDevice>,
    pub error: Option<String>,
}
