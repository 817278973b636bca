//! Which volumes a drain frees, and which it only reports.

use std::path::Path;

use facts::text::Text;
use facts::volume::Role;

use super::csi::CsiMount;
use super::mounts::Storage;

/// Nothing at or above these can be unmounted from a running system, whatever is configured.
const VITAL: &[&str] = &["/etc", "/usr/bin", "/usr/lib", "/run", "/var/lib/systemd"];

/// What is mounted at or above these is resident unless it is included.
const SYSTEM: &[&str] = &[
    "/boot/efi",
    "/efi",
    "/home",
    "/opt/nomad/data",
    "/root",
    "/tmp",
    "/usr/local",
    "/var/cache",
    "/var/lib/containerd",
    "/var/lib/containers/storage",
    "/var/lib/docker",
    "/var/lib/kubelet",
    "/var/lib/nomad",
    "/var/log/audit",
    "/var/log/journal",
    "/var/tmp",
];

/// So is what is mounted below these: the system's own images.
const IMAGES: &[&str] = &["/snap", "/var/lib/snapd", "/run/initramfs", "/run/live", "/sysroot"];

#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Mount points, directories above them, or devices. Empty means "find them".
    pub include: Vec<Text>,
    pub exclude: Vec<Text>,
    /// The daemon's program and directories.
    pub own: Vec<Text>,
    /// The directory of a cluster's agent, once that is known.
    pub root: Option<Text>,
}

impl Selection {
    pub(crate) fn csi_mount(&self, point: &Text) -> Option<CsiMount> {
        CsiMount::of(point, self.root.as_ref()?)
    }

    /// Whether what is mounted here is resident, wherever else it is mounted.
    pub fn is_vital(&self, point: &Text) -> bool {
        let mut vital = VITAL.iter().map(Path::new).chain(self.own.iter().map(Text::as_path));
        vital.any(|path| path.starts_with(point.as_path()))
    }

    /// Whether `volumes.include` names it.
    pub fn includes(&self, storage: &Storage, points: &[Text]) -> bool {
        self.include.iter().any(|entry| selects(entry, storage, points))
    }

    pub fn role(&self, storage: &Storage, points: &[Text]) -> Role {
        let carries = |path: &Path| points.iter().any(|point| path.starts_with(point.as_path()));
        let matches = |entry: &Text| selects(entry, storage, points);
        let image = |dir: &&str| points.iter().any(|point| point.as_path().starts_with(dir));
        if points.iter().any(|point| self.is_vital(point)) {
            Role::Resident
        } else if self.exclude.iter().any(|entry| matches(entry) || carries(entry.as_path())) {
            // Unmounting a volume takes along whatever is mounted inside it.
            Role::Excluded
        } else if self.includes(storage, points) {
            Role::Managed
        } else if SYSTEM.iter().map(Path::new).any(carries) || IMAGES.iter().any(image) {
            Role::Resident
        } else if self.include.is_empty() || points.iter().any(|it| self.csi_mount(it).is_some()) {
            Role::Managed
        } else {
            Role::Excluded
        }
    }
}

pub fn selects(entry: &Text, storage: &Storage, points: &[Text]) -> bool {
    points.iter().any(|point| point.as_path().starts_with(entry.as_path()))
        || storage.devices.iter().any(|device| device.path == *entry)
}
