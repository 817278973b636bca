//! One pass over /proc that records every grip that processes have on filesystems and devices.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use crate::host::{mountinfo, procfs};
use crate::model::process::Pid;
use crate::model::storage::{DeviceNumber, Mount, MountId};
use crate::model::verdict::Grip;

/// Where a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub filesystem: DeviceNumber,
    pub mount: Option<MountId>,
    /// The device that it stands for, if it is a block device node.
    pub device: Option<DeviceNumber>,
}

pub struct Touch {
    pub pid: Pid,
    pub how: Grip,
    pub place: Place,
    /// The link in /proc that names the file.
    pub link: PathBuf,
}

#[derive(Default)]
pub struct Scan {
    pub touches: Vec<Touch>,
    /// The mounts of each namespace but ours, with the first process found in it.
    pub namespaces: BTreeMap<u64, (Pid, Vec<Mount>)>,
    /// Why the scan may have missed something.
    pub gap: Option<String>,
}

/// Uses cached attributes only: the file may be on a server that no longer answers.
pub fn locate(path: &Path, flags: AtFlags) -> io::Result<Place> {
    let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    let file = statx(CWD, path, flags, StatxFlags::empty())?;
    let is_device = FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice;
    let has_mount = file.stx_mask & StatxFlags::MNT_ID.bits() != 0;
    Ok(Place {
        filesystem: DeviceNumber { major: file.stx_dev_major, minor: file.stx_dev_minor },
        mount: has_mount.then_some(MountId(file.stx_mnt_id)),
        device: is_device
            .then_some(DeviceNumber { major: file.stx_rdev_major, minor: file.stx_rdev_minor }),
    })
}

impl Scan {
    pub fn run() -> io::Result<Self> {
        let mut scan = Self::default();
        if !procfs::sees_every_process() {
            scan.gap = Some("this is not the host's PID namespace".to_owned());
        }
        let own_namespace = fs::metadata("/proc/self/ns/mnt")?.ino();
        let nodes = locate(Path::new("/dev"), AtFlags::empty())?.filesystem;
        for pid in procfs::pids(Path::new("/proc"))? {
            if pid != Pid(std::process::id()) {
                let result = scan.process(pid, own_namespace, nodes);
                scan.note(pid, result);
            }
        }
        Ok(scan)
    }

    fn note(&mut self, pid: Pid, result: io::Result<()>) {
        if let Err(error) = result
            && !procfs::has_vanished(&error)
        {
            self.gap.get_or_insert_with(|| format!("cannot inspect process {pid}: {error}"));
        }
    }

    fn process(&mut self, pid: Pid, own_namespace: u64, nodes: DeviceNumber) -> io::Result<()> {
        // A leader that has exited shows nothing, though its threads still hold everything.
        let mut dir = procfs::dir(pid);
        if fs::read_link(dir.join("cwd")).is_err_and(|error| procfs::has_vanished(&error)) {
            let thread = procfs::pids(&dir.join("task"))?.into_iter().find(|id| *id != pid);
            let Some(thread) = thread else { return Ok(()) };
            dir = procfs::dir(thread);
        }
        let mut links = vec![
            (Grip::WorkingDirectory, dir.join("cwd")),
            (Grip::RootDirectory, dir.join("root")),
            (Grip::Executable, dir.join("exe")),
        ];
        for entry in fs::read_dir(dir.join("fd"))? {
            links.push((Grip::OpenFile, entry?.path()));
        }
        let mut seen = BTreeSet::new();
        for (how, link) in links {
            let result = locate(&link, AtFlags::empty()).map(|place| {
                if seen.insert(place) {
                    self.touches.push(Touch { pid, how, place, link });
                }
            });
            self.note(pid, result);
        }

        let mut mapped = BTreeSet::new();
        for (filesystem, inode, range) in mappings(&fs::read(dir.join("maps"))?) {
            let link = dir.join("map_files").join(range);
            let mut place = Place { filesystem, mount: None, device: None };
            // A mapping outlives the descriptor of a raw device too.
            if filesystem == nodes && mapped.insert(inode) {
                place = locate(&link, AtFlags::empty()).unwrap_or(place);
            }
            let known =
                seen.iter().any(|it| (it.filesystem, it.device) == (filesystem, place.device));
            if !known && seen.insert(place) {
                self.touches.push(Touch { pid, how: Grip::Mapping, place, link });
            }
        }

        let namespace = fs::metadata(dir.join("ns/mnt"))?.ino();
        if namespace != own_namespace && !self.namespaces.contains_key(&namespace) {
            self.namespaces.insert(namespace, (pid, mountinfo::read(dir.join("mountinfo"))?));
        }
        Ok(())
    }
}

/// The filesystem and inode of each mapped file, with its name in `map_files`.
fn mappings(maps: &[u8]) -> impl Iterator<Item = (DeviceNumber, u64, String)> {
    maps.split(|byte| *byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|byte| *byte == b' ').map(str::from_utf8);
        let (start, end) = fields.next()?.ok()?.split_once('-')?;
        let (major, minor) = fields.nth(2)?.ok()?.split_once(':')?;
        let inode: u64 = fields.next()?.ok()?.parse().ok().filter(|inode| *inode != 0)?;
        let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
        let filesystem = DeviceNumber { major: hex(major)? as u32, minor: hex(minor)? as u32 };
        Some((filesystem, inode, format!("{:x}-{:x}", hex(start)?, hex(end)?)))
    })
}
