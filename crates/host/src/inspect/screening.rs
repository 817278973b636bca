//! Finds the few processes that a scan has to read in /proc, with the kernel's BPF iterators. Those
//! walk every descriptor and mapping far faster than /proc can show them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use facts::device::DeviceNumber;
use facts::process::Pid;
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, MountId};
use nix::libc;

use super::footprint::Footprint;
use super::references::is_common_device;
use super::scan::Scan;
use crate::devices;
use crate::ebpf::{KernelReader, Reference};

pub struct Candidates {
    pub pids: BTreeSet<Pid>,
    /// Those that stand for their mount namespaces.
    witnesses: Vec<Pid>,
}

impl Candidates {
    /// If one has exited, its namespace may have been missed, and may have other processes.
    pub fn still_cover_every_namespace(&self) -> bool {
        self.witnesses.iter().all(|pid| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).is_ok())
    }
}

/// The processes that refer to anything but filesystems that are known to be none of the subjects',
/// and one process of each mount namespace. `mounts` is the host's table.
pub fn candidates(
    reader: KernelReader,
    subjects: &[Subject],
    mounts: &[Mount],
) -> io::Result<Candidates> {
    let related = related_filesystems(subjects, mounts)?;
    let mut unrelated: BTreeSet<DeviceNumber> = kernels_own()?.into();
    unrelated.extend(mounts.iter().map(|it| it.filesystem).filter(|it| !related.contains(it)));
    let (mut found, mut namespaces) = (BTreeSet::new(), BTreeMap::new());
    reader.each_reference(|reference: &Reference| {
        let is_candidate = match reference.mode & libc::S_IFMT {
            _ if reference.namespace != 0 => {
                let pid = Pid(reference.process);
                *namespaces.entry(reference.namespace).or_insert(pid) == pid
            }
            libc::S_IFBLK => true,
            libc::S_IFCHR if !is_common_device(in_kernel(reference.device)) => true,
            // Every container has a /dev/null of its own, on a filesystem that the host does not list.
            libc::S_IFCHR => related.contains(&in_kernel(reference.filesystem)),
            _ => !unrelated.contains(&in_kernel(reference.filesystem)),
        };
        found.extend(is_candidate.then_some(Pid(reference.process)));
    })?;
    Ok(Candidates { pids: found, witnesses: namespaces.into_values().collect() })
}

fn in_kernel(number: u32) -> DeviceNumber {
    DeviceNumber { major: number >> 20, minor: number & 0xf_ffff }
}

fn related_filesystems(
    subjects: &[Subject],
    mounts: &[Mount],
) -> io::Result<BTreeSet<DeviceNumber>> {
    let ids: BTreeSet<&MountId> = subjects.iter().flat_map(|it| &it.mounts).collect();
    let riding = || mounts.iter().filter(|it| ids.contains(&it.id));
    // The kernel shows a mapping of an overlay's file as one of the layer's, which may be anywhere.
    if riding().any(|it| it.fstype.as_str() == "overlay") {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // A descriptor of a namespace keeps that alive.
    let namespaces = mounts.iter().filter(|it| it.fstype.as_str() == "nsfs");
    let mut related: BTreeSet<DeviceNumber> =
        riding().chain(namespaces).map(|it| it.filesystem).collect();
    let btrfs: Vec<&Mount> = mounts.iter().filter(|it| it.fstype.as_str() == "btrfs").collect();
    for subject in subjects.iter().filter(|it| it.managed) {
        let footprint = Footprint::of(subject, &Scan::default());
        related.extend(btrfs.iter().filter(|it| footprint.has_mount(it)).map(|it| it.filesystem));
        related.extend(footprint.filesystems);
    }
    Ok(related)
}

/// The filesystems of pipes, sockets and the like, which are in no mount table.
fn kernels_own() -> io::Result<[DeviceNumber; 4]> {
    let of = |file: OwnedFd| File::from(file).metadata().map(|it| devices::number(it.dev()));
    Ok([
        of(io::pipe()?.0.into())?,
        of(UnixDatagram::unbound()?.into())?,
        of(rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?)?,
        of(rustix::fs::memfd_create("screening", rustix::fs::MemfdFlags::CLOEXEC)?)?,
    ])
}
