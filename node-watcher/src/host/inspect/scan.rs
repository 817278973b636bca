//! One pass over /proc that records every grip that processes have on filesystems and devices.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use crate::host::{mountinfo, mounts, namespaces, procfs};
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
    pub own: Namespace,
    /// Every other mount namespace, by its inode.
    pub namespaces: BTreeMap<u64, Namespace>,
    /// Why the scan may have missed something.
    pub gap: Option<String>,
}

#[derive(Default)]
pub struct Namespace {
    pub inode: u64,
    pub anchor: Anchor,
    pub mounts: Vec<Mount>,
}

/// What keeps a namespace alive, with a file by which it can be entered.
#[derive(Default)]
pub enum Anchor {
    #[default]
    Ours,
    /// A process that is in it, has a thread in it, or has it open.
    Process(Pid, PathBuf),
    /// A bind mount of the namespace's file.
    Pinned(PathBuf),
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
        scan.own.inode = fs::metadata("/proc/self/ns/mnt")?.ino();
        scan.own.mounts = mountinfo::read(mounts::OWN_TABLE)?;
        let nodes = locate(Path::new("/dev"), AtFlags::empty())?.filesystem;
        let namespace_files = locate(Path::new("/proc/self/ns/mnt"), AtFlags::empty())?.filesystem;
        let mut handles = Vec::new();
        for pid in procfs::pids(Path::new("/proc"))? {
            if pid != Pid(std::process::id()) {
                let result = scan.process(pid, nodes, namespace_files, &mut handles);
                scan.note(pid, result);
            }
        }
        // Last, so that a namespace with a process in it is named by that process.
        for (pid, link) in handles {
            // One of another kind than mounts cannot be entered, and drops out that way.
            if let Ok(inode) = fs::metadata(&link).map(|file| file.ino()) {
                scan.visit(inode, Anchor::Process(pid, link.clone()), &link);
            }
        }
        let pins: Vec<(u64, PathBuf)> =
            [&scan.own].into_iter().chain(scan.namespaces.values()).flat_map(pins).collect();
        for (inode, file) in pins {
            scan.visit(inode, Anchor::Pinned(file.clone()), &file);
        }
        Ok(scan)
    }

    /// The mounts of every namespace.
    pub fn mounts(&self) -> impl Iterator<Item = &Mount> {
        self.own.mounts.iter().chain(self.namespaces.values().flat_map(|it| &it.mounts))
    }

    fn knows(&self, inode: u64) -> bool {
        inode == self.own.inode || self.namespaces.contains_key(&inode)
    }

    /// One that cannot be entered is no gap: the exclusive open sees every mount.
    fn visit(&mut self, inode: u64, anchor: Anchor, file: &Path) {
        if !self.knows(inode)
            && let Ok(mounts) = namespaces::mounts(file)
        {
            self.namespaces.insert(inode, Namespace { inode, anchor, mounts });
        }
    }

    fn note(&mut self, pid: Pid, result: io::Result<()>) {
        if let Err(error) = result
            && !procfs::has_vanished(&error)
        {
            self.gap.get_or_insert_with(|| format!("cannot inspect process {pid}: {error}"));
        }
    }

    /// `handles` gathers the descriptors that stand for namespaces.
    fn process(
        &mut self,
        pid: Pid,
        nodes: DeviceNumber,
        namespace_files: DeviceNumber,
        handles: &mut Vec<(Pid, PathBuf)>,
    ) -> io::Result<()> {
        let thread = |id: &Pid| procfs::dir(pid).join(format!("task/{id}"));
        let threads: Vec<PathBuf> =
            procfs::pids(&procfs::dir(pid).join("task"))?.iter().map(thread).collect();
        // A leader that has exited shows nothing, though its threads still hold everything.
        let lives = |dir: &&PathBuf| {
            !fs::read_link(dir.join("cwd")).is_err_and(|it| procfs::has_vanished(&it))
        };
        let Some(first) = threads.iter().find(lives) else { return Ok(()) };
        let dir = Path::new("/proc").join(first.file_name().unwrap_or_default());
        let mut links = vec![
            (Grip::WorkingDirectory, dir.join("cwd")),
            (Grip::RootDirectory, dir.join("root")),
            (Grip::Executable, dir.join("exe")),
        ];
        for entry in fs::read_dir(dir.join("fd"))? {
            links.push((Grip::OpenFile, entry?.path()));
        }
        // A thread can have a working directory and a namespace of its own.
        for other in threads.iter().filter(|other| *other != first) {
            links.push((Grip::WorkingDirectory, other.join("cwd")));
        }
        let mut seen = BTreeSet::new();
        for (how, link) in links {
            let result = locate(&link, AtFlags::empty()).map(|place| {
                if place.filesystem == namespace_files {
                    handles.push((pid, link));
                } else if seen.insert(place) {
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

        for thread in &threads {
            let file = if thread == first { &dir } else { thread }.join("ns/mnt");
            let Ok(inode) = fs::metadata(&file).map(|it| it.ino()) else { continue };
            // A process shows only the mounts below its own root, which a visit does not suffer from.
            self.visit(inode, Anchor::Process(pid, file.clone()), &file);
            if !self.knows(inode) {
                let (anchor, mounts) =
                    (Anchor::Process(pid, file), mountinfo::read(thread.join("mountinfo"))?);
                self.namespaces.insert(inode, Namespace { inode, anchor, mounts });
            }
        }
        Ok(())
    }
}

/// Reads `mnt:[INODE]`.
fn namespace_inode(name: &[u8]) -> Option<u64> {
    str::from_utf8(name).ok()?.strip_prefix("mnt:[")?.strip_suffix(']')?.parse().ok()
}

/// The namespaces that bind mounts in this one keep alive, with paths that reach them from ours.
fn pins(namespace: &Namespace) -> impl Iterator<Item = (u64, PathBuf)> {
    namespace.mounts.iter().filter_map(|mount| {
        let inode = namespace_inode(mount.root.as_bytes())?;
        let root = match &namespace.anchor {
            Anchor::Process(pid, _) => procfs::dir(*pid).join("root"),
            Anchor::Ours | Anchor::Pinned(_) => PathBuf::from("/"),
        };
        Some((inode, root.join(mount.point.as_path().strip_prefix("/").ok()?)))
    })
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
