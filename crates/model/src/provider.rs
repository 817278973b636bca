//! What a volume needs in order to work. A provider is no holder: it stops after what it serves.

use facts::process::ProcessId;
use facts::text::Text;
use facts::volume::VolumeId;
use facts::workload::Workload;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provider {
    pub serves: VolumeId,
    pub kind: ProviderKind,
    pub process: Option<ProcessId>,
    pub workload: Option<Workload>,
    /// The unit whose stop would end it.
    pub unit: Option<Text>,
    /// The volumes that it is seen to keep its own data on.
    pub needs: Vec<VolumeId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProviderKind {
    /// It exits by itself after the unmount, and may write until then.
    FuseServer {
        /// Its unit does nothing else, and is what mounts the volume.
        is_its_unit: bool,
    },
    /// It carries a device's requests and keeps that device open, as an nbd client does.
    Client,
    /// A server on this machine, such as nfsd or an iSCSI target.
    Server,
    /// systemd's automount at the volume's mount point, which would mount it again.
    Automount,
    /// The autofs daemon, which may look after other mounts too.
    Autofs,
    /// The file behind a loop device. `options` are those that `mount` needs to set that up again, if
    /// it goes with the unmount.
    Image { file: Text, options: Option<Text> },
}

impl Provider {
    /// Whether it mounts the volume on access.
    pub fn is_automounter(&self) -> bool {
        matches!(self.kind, ProviderKind::Automount | ProviderKind::Autofs)
    }
}
