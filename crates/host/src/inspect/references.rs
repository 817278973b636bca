//! What each process has open, mapped or under its feet, read from /proc on several threads.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use facts::device::DeviceNumber;
use facts::process::Pid;
use facts::verdict::HoldKind;
use model::storage::mounts::MountId;
use rustix::fs::{AtFlags, CWD, FileType, RawDir, StatxFlags, statx};

use crate::{mountinfo, procfs};

const MOST_THREADS: usize = 4;
const CACHED: AtFlags = AtFlags::STATX_DONT_SYNC.union(AtFlags::NO_AUTOMOUNT);

/// Where a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub filesystem: DeviceNumber,
    pub mount: Option<MountId>,
    /// The device that it stands for, if it is a block device node.
    pub device: Option<DeviceNumber>,
    /// The same for a character device that may lead to a disk.
    pub generic: Option<DeviceNumber>,
}

impl Place {
    pub fn on(filesystem: DeviceNumber) -> Self {
        Self { filesystem, mount: None, device: None, generic: None }
    }
}

pub struct OpenReference {
    pub pid: Pid,
    pub how: HoldKind,
    pub place: Place,
    /// The link in /proc that names the file.
    pub link: PathBuf,
}

pub struct OpenReferences {
    pub pid: Pid,
    /// One for each place.
    pub found_references: Vec<OpenReference>,
    /// The descriptors that stand for namespaces.
    pub handles: Vec<PathBuf>,
    /// The mount namespaces that it is in, each with the directory in /proc of a thread there.
    pub namespaces: Vec<(u64, PathBuf)>,
    /// Why these may not be all.
    pub gap: Option<io::Error>,
    seen: BTreeSet<Place>,
}

/// The filesystems of the device nodes, and of the files that stand for namespaces.
#[derive(Clone, Copy)]
struct Special {
    nodes: DeviceNumber,
    namespaces: DeviceNumber,
}

/// Uses cached attributes only: the file may be on a server that no longer answers.
pub fn locate(path: &Path) -> io::Result<Place> {
    locate_in(CWD, path)
}

fn locate_in(dir: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Place> {
    locate_with(dir, name, AtFlags::empty())
}

pub fn locate_with(
    dir: impl AsFd,
    name: impl rustix::path::Arg,
    flags: AtFlags,
) -> io::Result<Place> {
    let file = statx(dir, name, flags | CACHED, StatxFlags::empty())?;
    let kind = FileType::from_raw_mode(file.stx_mode.into());
    let node = DeviceNumber { major: file.stx_rdev_major, minor: file.stx_rdev_minor };
    let has_mount = file.stx_mask & StatxFlags::MNT_ID.bits() != 0;
    Ok(Place {
        filesystem: DeviceNumber { major: file.stx_dev_major, minor: file.stx_dev_minor },
        mount: has_mount.then_some(MountId(file.stx_mnt_id)),
        device: (kind == FileType::BlockDevice).then_some(node),
        generic: (kind == FileType::CharacterDevice && !is_common_device(node)).then_some(node),
    })
}

/// Nearly every process has /dev/null or a terminal open, and neither leads to a disk.
pub fn is_common_device(character_device: DeviceNumber) -> bool {
    matches!(character_device.major, 0..=10 | 136..=143)
}

/// The block devices that a process has descriptors of, each once.
pub fn open_devices(pid: Pid) -> Vec<DeviceNumber> {
    let links = crate::devices::entries(&procfs::dir(pid).join("fd"));
    let found: BTreeSet<DeviceNumber> = links.filter_map(|it| locate(&it).ok()?.device).collect();
    found.into_iter().collect()
}

/// Of each process but this one, in order of pid.
pub fn of(mut pids: Vec<Pid>) -> io::Result<Vec<OpenReferences>> {
    let special = Special {
        nodes: locate(Path::new("/dev"))?.filesystem,
        namespaces: locate(Path::new("/proc/self/ns/mnt"))?.filesystem,
    };
    pids.retain(|pid| *pid != Pid(std::process::id()));
    let next = AtomicUsize::new(0);
    let work = || -> Vec<OpenReferences> {
        let taken = std::iter::from_fn(|| pids.get(next.fetch_add(1, Ordering::Relaxed)));
        taken.map(|pid| OpenReferences::of(*pid, special)).collect()
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    std::thread::scope(|scope| {
        // A thread that cannot be had leaves its share to the others.
        let spawn = |_: usize| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        let mut all = work();
        for helper in helpers {
            all.extend(helper.join().map_err(|_| io::Error::other("a scan panicked"))?);
        }
        all.sort_by_key(|references| references.pid);
        Ok(all)
    })
}

impl OpenReferences {
    fn of(pid: Pid, special: Special) -> Self {
        let (found_references, handles, namespaces, seen) = Default::default();
        let mut references = Self { pid, found_references, handles, namespaces, gap: None, seen };
        if let Err(error) = references.read(special) {
            references.note(error);
        }
        references
    }

    fn note(&mut self, error: io::Error) {
        if !procfs::has_vanished(&error) {
            self.gap.get_or_insert(error);
        }
    }

    fn read(&mut self, special: Special) -> io::Result<()> {
        let mut threads = procfs::pids(&procfs::dir(self.pid).join("task"))?;
        // A leader that has exited shows nothing, though its threads still hold everything.
        let lives = |thread: &Pid| {
            !fs::read_link(procfs::dir(*thread).join("cwd"))
                .is_err_and(|it| procfs::has_vanished(&it))
        };
        let first = if threads.len() == 1 { Some(0) } else { threads.iter().position(lives) };
        let Some(first) = first else { return Ok(()) };
        let dir = procfs::dir(threads.remove(first));
        let process = File::open(&dir)?;
        for (how, name) in [
            (HoldKind::WorkingDirectory, "cwd"),
            (HoldKind::RootDirectory, "root"),
            (HoldKind::Executable, "exe"),
        ] {
            self.note_reference(how, locate_in(&process, name), || dir.join(name), special);
        }
        self.descriptors(&dir.join("fd"), special)?;
        // A thread can have a working directory and a namespace of its own.
        let task = |thread: &Pid| procfs::dir(self.pid).join(format!("task/{thread}"));
        let others: Vec<PathBuf> = threads.iter().map(task).collect();
        for link in others.iter().map(|other| other.join("cwd")) {
            self.note_reference(HoldKind::WorkingDirectory, locate(&link), || link, special);
        }
        self.mappings(&dir, special)?;
        for thread in [dir].into_iter().chain(others) {
            if let Ok(file) = statx(CWD, thread.join("ns/mnt"), CACHED, StatxFlags::INO)
                && self.namespaces.iter().all(|(known, _)| *known != file.stx_ino)
            {
                self.namespaces.push((file.stx_ino, thread));
            }
        }
        Ok(())
    }

    fn descriptors(&mut self, dir: &Path, special: Special) -> io::Result<()> {
        let (descriptors, mut buffer) = (File::open(dir)?, [MaybeUninit::uninit(); 16 << 10]);
        let mut entries = RawDir::new(&descriptors, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            if !name.to_bytes().starts_with(b".") {
                let link = || dir.join(OsStr::from_bytes(name.to_bytes()));
                self.note_reference(
                    HoldKind::OpenFile,
                    locate_in(&descriptors, name),
                    link,
                    special,
                );
            }
        }
        Ok(())
    }

    fn mappings(&mut self, dir: &Path, special: Special) -> io::Result<()> {
        let mut nodes = BTreeSet::new();
        for (filesystem, inode, start, end) in
            mountinfo::lines(&fs::read(dir.join("maps"))?).filter_map(mapping)
        {
            let link = || dir.join(format!("map_files/{start:x}-{end:x}"));
            let mut place = Place::on(filesystem);
            // A mapping outlives the descriptor of a raw device too.
            if filesystem == special.nodes && nodes.insert(inode) {
                place = locate(&link()).unwrap_or(place);
            }
            if !self.seen.iter().any(|it| Place { mount: place.mount, ..*it } == place) {
                self.note_reference(HoldKind::Mapping, Ok(place), link, special);
            }
        }
        Ok(())
    }

    fn note_reference(
        &mut self,
        how: HoldKind,
        place: io::Result<Place>,
        link: impl FnOnce() -> PathBuf,
        special: Special,
    ) {
        match place {
            Ok(place) if place.filesystem == special.namespaces => self.handles.push(link()),
            Ok(place) if self.seen.insert(place) => {
                self.found_references.push(OpenReference {
                    pid: self.pid,
                    how,
                    place,
                    link: link(),
                });
            }
            Ok(_) => {}
            Err(error) => self.note(error),
        }
    }
}

/// The filesystem, inode and addresses of a mapped file.
fn mapping(line: &[u8]) -> Option<(DeviceNumber, u64, u64, u64)> {
    let mut fields = line.split(|byte| *byte == b' ').map(str::from_utf8);
    let (start, end) = fields.next()?.ok()?.split_once('-')?;
    let (major, minor) = fields.nth(2)?.ok()?.split_once(':')?;
    let inode: u64 = fields.next()?.ok()?.parse().ok().filter(|inode| *inode != 0)?;
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let filesystem = DeviceNumber { major: hex(major)? as u32, minor: hex(minor)? as u32 };
    Some((filesystem, inode, hex(start)?, hex(end)?))
}
