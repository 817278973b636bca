//! One pass over /proc that records every reference that processes have to filesystems and devices.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use facts::device::BlockDevice;
use facts::process::Pid;
use facts::text::Text;
use facts::verdict::Holder;
use model::storage::inspection::Subject;
use model::storage::mounts::Mount;
use model::storage::overlays::Overlays;

use super::references::{self, OpenReference, Place, locate};
use super::{kernel_servers, screening};
use crate::ebpf::KernelReader;
use crate::{devices, loops, mountinfo, mounts, namespaces, procfs};

#[derive(Default)]
pub struct Scan {
    pub found_references: Vec<OpenReference>,
    pub own: Namespace,
    /// Every other mount namespace, by its inode.
    pub namespaces: BTreeMap<u64, Namespace>,
    /// Why the scan may have missed something.
    pub gap: Option<String>,
    /// These are read once, however many volumes ask.
    loops: OnceCell<Vec<Loop>>,
    kernel_servers: OnceCell<Vec<Holder>>,
    swaps: OnceCell<Vec<Text>>,
    ancestries: RefCell<BTreeMap<Pid, Vec<String>>>,
}

pub struct Loop {
    pub device: BlockDevice,
    /// What backs it.
    pub path: Text,
    places: OnceCell<Vec<Place>>,
}

impl Loop {
    /// Where its path leads, and where the kernel says that its file is.
    pub fn places(&self) -> &[Place] {
        self.places.get_or_init(|| {
            let place = |(filesystem, device)| Place { device, ..Place::on(filesystem) };
            let by_path = locate(self.path.as_path()).ok();
            by_path.into_iter().chain(loops::backing(&self.device).map(place)).collect()
        })
    }
}

#[derive(Default)]
pub struct Namespace {
    pub inode: u64,
    pub anchor: Anchor,
    pub mounts: Vec<Mount>,
    overlays: OnceCell<Overlays>,
}

impl Namespace {
    fn new(inode: u64, anchor: Anchor, mounts: Vec<Mount>) -> Self {
        Self { inode, anchor, mounts, overlays: OnceCell::new() }
    }

    pub fn overlays(&self) -> &Overlays {
        self.overlays.get_or_init(|| Overlays::of(self.mounts.iter()))
    }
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

impl Scan {
    pub fn run() -> io::Result<Self> {
        Self::for_subjects(&[], None)
    }

    /// With a reader, it passes over the processes that have nothing to do with these volumes.
    pub fn for_subjects(subjects: &[Subject], reader: Option<KernelReader>) -> io::Result<Self> {
        let mut scan = Self::default();
        if !procfs::sees_every_process() {
            scan.gap = Some("this is not the host's PID namespace".to_owned());
        }
        scan.own.inode = fs::metadata("/proc/self/ns/mnt")?.ino();
        scan.own.mounts = mountinfo::read(mounts::OWN_TABLE)?;
        let mut handles = Vec::new();
        let screen = |reader| screening::candidates(reader, subjects, &scan.own.mounts).ok();
        let candidates = reader.filter(|_| scan.gap.is_none()).and_then(screen);
        let pids = match &candidates {
            Some(candidates) => Vec::from_iter(candidates.pids.iter().copied()),
            None => procfs::pids(Path::new("/proc"))?,
        };
        for references in references::of(pids)? {
            let pid = references.pid;
            scan.found_references.extend(references.found_references);
            handles.extend(references.handles.into_iter().map(|link| (pid, link)));
            scan.note(pid, references.gap.map_or(Ok(()), Err));
            for (inode, thread) in references.namespaces {
                let entered = scan.enter(pid, inode, &thread);
                scan.note(pid, entered);
            }
        }
        if candidates.is_some_and(|it| !it.still_cover_every_namespace()) {
            return Self::for_subjects(subjects, None);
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

    pub fn loops(&self) -> &[Loop] {
        let new = |(device, path)| Loop { device, path, places: OnceCell::new() };
        self.loops.get_or_init(|| devices::loops().into_iter().map(new).collect())
    }

    pub fn swaps(&self) -> &[Text] {
        self.swaps.get_or_init(devices::swaps)
    }

    pub fn kernel_servers(&self) -> &[Holder] {
        self.kernel_servers.get_or_init(kernel_servers::all)
    }

    /// A process and those above it, each as `name[pid]`.
    pub fn ancestry(&self, pid: Pid) -> Vec<String> {
        let read = || {
            let sight = |pid: Pid| procfs::sight(pid).ok().flatten();
            let ancestors = std::iter::successors(sight(pid), |it| sight(it.parent)).take(32);
            ancestors.map(|it| format!("{}[{}]", it.name, it.id.pid)).collect()
        };
        self.ancestries.borrow_mut().entry(pid).or_insert_with(read).clone()
    }

    fn knows(&self, inode: u64) -> bool {
        inode == self.own.inode || self.namespaces.contains_key(&inode)
    }

    /// One that cannot be entered is no gap: the exclusive open sees every mount.
    fn visit(&mut self, inode: u64, anchor: Anchor, file: &Path) {
        if !self.knows(inode)
            && let Ok(mounts) = namespaces::mounts(file)
        {
            self.namespaces.insert(inode, Namespace::new(inode, anchor, mounts));
        }
    }

    fn note(&mut self, pid: Pid, result: io::Result<()>) {
        if let Err(error) = result
            && !procfs::has_vanished(&error)
        {
            self.gap.get_or_insert_with(|| format!("cannot inspect process {pid}: {error}"));
        }
    }

    fn enter(&mut self, pid: Pid, inode: u64, thread: &Path) -> io::Result<()> {
        let file = thread.join("ns/mnt");
        // It may have moved or exited since. Its table is then not that namespace's.
        if self.knows(inode) || !fs::metadata(&file).is_ok_and(|it| it.ino() == inode) {
            return Ok(());
        }
        // A process shows only the mounts below its own root, which a visit does not suffer from.
        self.visit(inode, Anchor::Process(pid, file.clone()), &file);
        if !self.knows(inode) {
            let (anchor, mounts) =
                (Anchor::Process(pid, file), mountinfo::read(thread.join("mountinfo"))?);
            self.namespaces.insert(inode, Namespace::new(inode, anchor, mounts));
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
