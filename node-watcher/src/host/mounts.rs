//! Watches the mount table, and works out what storage is behind each mount.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::Interest;

use super::readiness::Readiness;
use super::{clock, devices, inspect, mountinfo};
use crate::model::storage::{Mount, MountTable, Storage, StorageKind, VolumeId};
use crate::text::Text;

pub const OWN_TABLE: &str = "/proc/self/mountinfo";

const NETWORK: &[&str] =
    &["9p", "afs", "beegfs", "ceph", "cifs", "lustre", "nfs", "nfs4", "smb3", "virtiofs"];
/// FUSE filesystems that are views of the system, and store nothing.
const SYSTEM_FUSE: &[&str] = &[
    "fuse-overlayfs",
    "gvfsd-fuse",
    "lxcfs",
    "portal",
    "snapfuse",
    "squashfuse",
    "vmware-vmblock",
];

pub struct MountWatch {
    /// Polling this file consumes its change mark, so waking and asking each have their own.
    waker: Readiness,
    mark: File,
    unread: bool,
}

impl MountWatch {
    pub fn new() -> io::Result<Self> {
        let waker = Readiness::new(File::open(OWN_TABLE)?, Interest::PRIORITY)?;
        Ok(Self { waker, mark: File::open(OWN_TABLE)?, unread: true })
    }

    /// Returns when the table may have changed.
    pub async fn changed(&self) {
        self.waker.wait().await;
    }

    /// Has the next look read the table, changed or not.
    pub fn forget(&mut self) {
        self.unread = true;
    }

    /// The table, if it has changed since it was last read whole.
    pub fn read_if_changed(&mut self) -> io::Result<Option<MountTable>> {
        self.unread |= has_changed(&self.mark)?;
        if !self.unread {
            return Ok(None);
        }
        let table = read(Path::new(OWN_TABLE))?;
        self.unread = !table.complete;
        Ok(Some(table))
    }
}

fn has_changed(table: &File) -> io::Result<bool> {
    Ok(poll(&mut [PollFd::new(table.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO)? > 0)
}

/// Reads a mount table, and again if it changed meanwhile, up to three times.
pub fn read(file: &Path) -> io::Result<MountTable> {
    let mut table = MountTable::default();
    for _ in 0..3 {
        let file = File::open(file)?;
        let mounts = mountinfo::read_from(&file)?;
        let mut seen = BTreeSet::new();
        let first = mounts.iter().filter(|mount| seen.insert(mount.filesystem));
        let storage = first.filter_map(identify).collect();
        let bound = mounts.iter().filter_map(bound_device).collect();
        table = MountTable {
            mounts,
            storage,
            bound,
            read_at: clock::now(),
            complete: !has_changed(&file)?,
        };
        if table.complete {
            break;
        }
    }
    Ok(table)
}

fn bound_device(mount: &Mount) -> Option<(Text, Storage)> {
    let node = mount
        .root
        .as_path()
        .strip_prefix("/")
        .ok()
        .filter(|_| mount.fstype.as_str() == "devtmpfs")?;
    let device = devices::by_node(&Path::new("/dev").join(node))?;
    Some((mount.point.clone(), devices::raw(device)))
}

/// Reads only sysfs and /dev: touching the mount itself could hang, or make an unmount fail.
pub fn identify(mount: &Mount) -> Option<Storage> {
    let fstype = mount.fstype.as_str();
    let number = mount.filesystem;
    let bare = Storage {
        id: VolumeId(Text::new(format!("{fstype}-{number}"))),
        kind: StorageKind::Block,
        filesystem: Some(number),
        fstype: Some(mount.fstype.clone()),
        source: mount.source.clone(),
        ..Storage::default()
    };
    let found = if number.major != 0 {
        devices::by_number(number).map(|device| devices::filesystem_on(device, fstype))
    } else if fstype == "btrfs" {
        devices::btrfs_of(&mount.source)
    } else {
        let fuse = fstype == "fuse"
            || fstype.strip_prefix("fuse.").is_some_and(|it| !SYSTEM_FUSE.contains(&it));
        let kind = if fuse { StorageKind::Fuse } else { StorageKind::Network };
        let witness = PathBuf::from(format!("/sys/class/bdi/{number}"));
        let witness = witness.exists().then(|| witness.into());
        return (fuse || NETWORK.contains(&fstype)).then(|| Storage {
            kind,
            witness,
            peers: peers(mount),
            ..bare
        });
    };
    Some(match found {
        Some(Storage { id, devices, witness, uuid, .. }) => {
            Storage { id, devices, witness, uuid, ..bare }
        }
        None => bare,
    })
}

/// NFS and SMB name their server's address in an option; Ceph lists its monitors as the source.
fn peers(mount: &Mount) -> Vec<std::net::IpAddr> {
    let options = mount.filesystem_options.as_str().split(',');
    let named = options.filter_map(|it| it.strip_prefix("addr=").or(it.strip_prefix("mon_addr=")));
    let monitors =
        mount.source.as_str().split(":/").next().filter(|_| mount.fstype.as_str() == "ceph");
    named.chain(monitors).flat_map(|list| inspect::addresses(&list.replace('/', ","))).collect()
}
