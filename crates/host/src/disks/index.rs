//! Which devices have which serial, WWID or UUID. The daemon's workers share one listing, so that
//! a drain of many volumes does not read every disk once for each of them.
//!
//! An index only says which devices to read. It is used again only while the kernel and udev show
//! no change to any device, because a stale one could hide a second path to a disk.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use facts::device::DeviceNumber;
use facts::text::Text;
use model::time::BootTime;
use serde::{Deserialize, Serialize};

use crate::clock;

const VERSION: u32 = 1;
/// A disk's identity can change without any event, as in a SCSI rescan.
const LONGEST_USE: Duration = Duration::from_secs(1);
/// The worker that is listing may be stuck on a disk that has since been removed.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Two changes to a directory within one tick of the kernel's clock can have the same time.
const CLOCK_TICK: Duration = Duration::from_millis(20);

static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
static EARLIEST: AtomicU64 = AtomicU64::new(0);

/// Until this is called, the process makes a listing of its own each time.
pub fn share_in(directory: PathBuf) {
    let _ = DIRECTORY.set(directory);
}

/// From here on, this process uses no listing that began before now.
pub fn distrust_earlier() {
    EARLIEST.store(clock::now().0, Ordering::Relaxed);
}

/// The checksum of a name, and the major and minor number of a device that has it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Index(Vec<(u32, u32, u32)>);

impl Index {
    /// `list` gives each name with its device. `file` tells one kind of index from another.
    pub fn current(file: &str, list: impl Fn() -> Vec<(Text, DeviceNumber)>) -> Self {
        let list = || Self::of(&list());
        let earliest = BootTime(EARLIEST.load(Ordering::Relaxed));
        let shared = |dir: &PathBuf| shared(&dir.join(file), earliest, Generation::now, list).ok();
        DIRECTORY.get().and_then(shared).unwrap_or_else(list)
    }

    fn of(names: &[(Text, DeviceNumber)]) -> Self {
        Self(names.iter().map(|(name, it)| (checksum(name), it.major, it.minor)).collect())
    }

    /// The devices given, those with one of the names, and all that share a name with any of these.
    /// Two names can have one checksum, so there may be too many.
    pub fn related<'a>(
        &self,
        names: impl IntoIterator<Item = &'a Text>,
        mut devices: BTreeSet<DeviceNumber>,
    ) -> BTreeSet<DeviceNumber> {
        let mut names: BTreeSet<u32> = names.into_iter().map(checksum).collect();
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for &(name, major, minor) in &self.0 {
                let device = DeviceNumber { major, minor };
                if names.contains(&name) || devices.contains(&device) {
                    has_grown |= names.insert(name) | devices.insert(device);
                }
            }
        }
        devices
    }
}

fn checksum(name: &Text) -> u32 {
    crc32fast::hash(name.as_bytes())
}

/// It differs after any device has been added, removed or changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Generation {
    uevents: u64,
    /// A hash of their names and inodes. A new disk can be opened before its uevent is sent.
    disks: u64,
    /// udev writes its record of a device some time after the uevent.
    udev: Option<SystemTime>,
}

impl Generation {
    /// None if a later change might not show in it.
    fn now() -> Option<Self> {
        Self::read(Path::new("/"))
    }

    fn read(root: &Path) -> Option<Self> {
        let uevents = fs::read_to_string(root.join("sys/kernel/uevent_seqnum")).ok()?;
        let mut disks = DefaultHasher::new();
        for entry in fs::read_dir(root.join("sys/block")).ok()? {
            let entry = entry.ok()?;
            (entry.file_name(), entry.ino()).hash(&mut disks);
        }
        let now = SystemTime::now();
        let udev = match fs::metadata(root.join("run/udev/data")).and_then(|it| it.modified()) {
            Ok(changed) if changed + CLOCK_TICK < now => Some(changed),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            _ => return None,
        };
        Some(Self { uevents: uevents.trim().parse().ok()?, disks: disks.finish(), udev })
    }
}

#[derive(Serialize, Deserialize)]
struct Listing {
    version: u32,
    began: BootTime,
    /// From before the first device was read.
    generation: Option<Generation>,
    index: Index,
}

/// The index in the file if it is up to date. Otherwise one worker lists, and the others wait for it.
fn shared(
    path: &Path,
    earliest: BootTime,
    generation: impl Fn() -> Option<Generation>,
    list: impl Fn() -> Index,
) -> io::Result<Index> {
    let (asked, wanted) = (clock::now(), generation());
    let stored = || {
        let listing: Listing = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let is_unchanged = wanted.is_some()
            && listing.generation == wanted
            && listing.began > earliest
            && asked.since(listing.began) < LONGEST_USE;
        let is_ours = listing.version == VERSION && listing.began <= clock::now();
        (is_ours && (is_unchanged || listing.began > asked)).then_some(listing.index)
    };
    if let Some(index) = stored() {
        return Ok(index);
    }
    let lock = File::create(path.with_extension("lock"))?;
    while let Err(error) = lock.try_lock() {
        if !matches!(error, TryLockError::WouldBlock) || clock::now().since(asked) > LONGEST_WAIT {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    if let Some(index) = stored() {
        return Ok(index);
    }
    let (began, generation) = (clock::now(), generation());
    let listing = Listing { version: VERSION, began, generation, index: list() };
    let unfinished = path.with_extension("new");
    fs::write(&unfinished, serde_json::to_vec(&listing)?)?;
    fs::rename(unfinished, path)?;
    Ok(listing.index)
}

#[cfg(test)]
mod tests;
