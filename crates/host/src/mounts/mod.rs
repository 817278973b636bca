//! The mount table, and what storage is behind each mount.

mod feed;
mod listing;
mod syscalls;
mod watch;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use facts::text::Text;
use facts::volume::{StorageKind, VolumeId};
use model::storage::mounts::{Mount, MountTable, Storage};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{clock, devices, inspect, mountinfo};

pub use watch::{Detail, MountWatch};

/// The table of the namespace that this thread is in.
pub const OWN_TABLE: &str = "/proc/thread-self/mountinfo";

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

#[derive(Debug, PartialEq)]
pub enum Change {
    Added(Mount),
    Removed(Mount),
}

impl Change {
    pub fn mount(&self) -> &Mount {
        let (Self::Added(mount) | Self::Removed(mount)) = self;
        mount
    }
}

/// Whether the table has changed since this was last asked of the file, or since it was opened.
fn has_changed(table: &File) -> io::Result<bool> {
    Ok(poll(&mut [PollFd::new(table.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO)? > 0)
}

/// Reads a mount table, and again if it changed meanwhile, up to three times.
pub fn read(file: &Path) -> io::Result<MountTable> {
    let mut table = MountTable::default();
    for tries_left in (0..3).rev() {
        let file = File::open(file)?;
        let mounts = mountinfo::read_from(&file)?;
        // To identify the storage takes longer than the reading, so a torn one is spared that.
        if tries_left > 0 && has_changed(&file)? {
            continue;
        }
        table = table_of(mounts);
        table.complete = !has_changed(&file)?;
        if table.complete {
            break;
        }
    }
    Ok(table)
}

/// Whether it is complete is for the caller to say.
fn table_of(mounts: Vec<Mount>) -> MountTable {
    let mut seen = BTreeSet::new();
    let first = mounts.iter().filter(|mount| seen.insert(mount.filesystem));
    let storage = first.filter_map(identify).collect();
    let bound = mounts.iter().filter_map(bound_device).collect();
    MountTable { mounts, storage, bound, read_at: clock::now(), complete: false, scope: None }
}

/// None for a mount that stores nothing, such as a tmpfs or an overlay.
fn kind_of(mount: &Mount) -> Option<StorageKind> {
    match mount.fstype.as_str() {
        _ if mount.filesystem.major != 0 => Some(StorageKind::Block),
        "btrfs" => Some(StorageKind::Block),
        "fuse" => Some(StorageKind::Fuse),
        fstype => match fstype.strip_prefix("fuse.") {
            Some(server) => (!SYSTEM_FUSE.contains(&server)).then_some(StorageKind::Fuse),
            None => NETWORK.contains(&fstype).then_some(StorageKind::Network),
        },
    }
}

fn bound_device(mount: &Mount) -> Option<(Text, Storage)> {
    let node = mount
        .root
        .as_path()
        .strip_prefix("/")
        .ok()
        .filter(|_| mount.fstype.as_str() == "devtmpfs")?;
    let device = devices::by_node(&Path::new("/dev").join(node))?;
    Some((mount.point.clone(), Storage::raw(device)))
}

/// Reads only sysfs and /dev: touching the mount itself could hang, or make an unmount fail.
pub fn identify(mount: &Mount) -> Option<Storage> {
    let kind = kind_of(mount)?;
    let fstype = mount.fstype.as_str();
    let number = mount.filesystem;
    let bare = Storage {
        id: VolumeId(Text::new(format!("{fstype}-{number}"))),
        kind,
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
        let witness = PathBuf::from(format!("/sys/class/bdi/{number}"));
        let witness = witness.exists().then(|| witness.into());
        return Some(Storage { witness, peers: peers(mount), ..bare });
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
