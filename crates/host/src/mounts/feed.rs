//! Follows the table mount by mount, from the kernel's events.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};

use facts::device::DeviceNumber;
use model::storage::mounts::Mount;
use model::time::BootTime;
use tokio::io::Interest;

use super::Change;
use super::syscalls::{self, ATTACHED, DETACHED, UniqueId};
use crate::readiness::Readiness;
use crate::{clock, mountinfo};

/// More events than the kernel queues, so that only a storm that outruns us can reach it.
const MOST_READS: usize = 256;

pub struct Feed {
    events: File,
    pub waker: Readiness,
    mounts: BTreeMap<UniqueId, Mount>,
    by_filesystem: BTreeSet<(DeviceNumber, UniqueId)>,
    /// A moment at which the table was as it is here. None while events are waiting.
    pub true_at: Option<BootTime>,
    /// Since this was last cleared, a mount has come and gone too fast to be looked at.
    pub has_missed: bool,
    /// Only a new list can tell how the table is.
    is_lost: bool,
    /// The bytes of text in `mounts`.
    size: u64,
}

impl Feed {
    pub fn new() -> io::Result<Self> {
        let events = syscalls::subscribe()?;
        let waker = Readiness::new(&events, Interest::READABLE)?;
        let (mounts, by_filesystem) = Default::default();
        let mut feed = Self {
            events,
            waker,
            mounts,
            by_filesystem,
            true_at: None,
            has_missed: false,
            is_lost: false,
            size: 0,
        };
        for id in syscalls::list()? {
            feed.attach(id, &mut Vec::new())?;
        }
        feed.has_missed = false;
        Ok(feed)
    }

    pub fn catch_up(&mut self) -> io::Result<Vec<Change>> {
        let (mut changes, mut buffer) = (Vec::new(), [0; 4096]);
        let mut listings = 0..3;
        self.true_at = None;
        for _ in 0..MOST_READS {
            let now = clock::now();
            let length = match self.events.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    if self.is_lost && listings.next().is_some() {
                        self.is_lost = false;
                        self.list_again(&mut changes)?;
                        continue;
                    }
                    self.true_at = (!self.is_lost).then_some(now);
                    break;
                }
                length => length?,
            };
            for event in events(&buffer[..length]) {
                match event {
                    (ATTACHED, Some(id)) => self.attach(id, &mut changes)?,
                    (DETACHED, Some(id)) => changes.extend(self.put(id, None).map(Change::Removed)),
                    // The queue has overflowed, or a mount has moved and its children with it.
                    _ => self.is_lost = true,
                }
            }
        }
        Ok(changes)
    }

    pub fn has(&self, filesystem: DeviceNumber) -> bool {
        let first = self.by_filesystem.range((filesystem, UniqueId(0))..).next();
        first.is_some_and(|(of, _)| *of == filesystem)
    }

    /// Each filesystem's in the order that they were mounted.
    pub fn mounts_of(&self, filesystems: &BTreeSet<DeviceNumber>) -> Vec<Mount> {
        let ids = |of: &DeviceNumber| {
            self.by_filesystem.range((*of, UniqueId(0))..=(*of, UniqueId(u64::MAX)))
        };
        // No event tells that a directory above a mount has been renamed.
        let current = |(_, id): &(DeviceNumber, UniqueId)| {
            syscalls::stat(*id).ok().flatten().or_else(|| self.mounts.get(id).cloned())
        };
        filesystems.iter().flat_map(ids).filter_map(current).collect()
    }

    fn attach(&mut self, id: UniqueId, changes: &mut Vec<Change>) -> io::Result<()> {
        let now = syscalls::stat(id)?;
        self.has_missed |= now.is_none();
        let before = self.put(id, now.clone());
        if self.size > mountinfo::LARGEST_TABLE {
            return Err(mountinfo::too_large());
        }
        if before.as_ref().map(|it| &it.point) != now.as_ref().map(|it| &it.point) {
            changes.extend(before.map(Change::Removed).into_iter().chain(now.map(Change::Added)));
        }
        Ok(())
    }

    fn list_again(&mut self, changes: &mut Vec<Change>) -> io::Result<()> {
        let known = self.mounts.keys().copied();
        let ids: BTreeSet<UniqueId> = known.chain(syscalls::list()?).collect();
        self.has_missed = true;
        ids.into_iter().try_for_each(|id| self.attach(id, changes))
    }

    /// Returns what was there.
    fn put(&mut self, id: UniqueId, mount: Option<Mount>) -> Option<Mount> {
        let before = self.mounts.remove(&id);
        let size = |it: &Mount| {
            [&it.point, &it.root, &it.source, &it.filesystem_options]
                .map(|it| it.as_bytes().len() as u64)
                .iter()
                .sum()
        };
        self.size = self.size + mount.as_ref().map_or(0, size) - before.as_ref().map_or(0, size);
        if let Some(before) = &before {
            self.by_filesystem.remove(&(before.filesystem, id));
        }
        if let Some(mount) = mount {
            self.by_filesystem.insert((mount.filesystem, id));
            self.mounts.insert(id, mount);
        }
        before
    }
}

/// Each is a `fanotify_event_metadata`, and but for an overflow, a `fanotify_event_info_mnt`.
fn events(mut bytes: &[u8]) -> impl Iterator<Item = (u64, Option<UniqueId>)> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(*bytes.first_chunk()?);
        let event;
        (event, bytes) = bytes.split_at_checked(length as usize)?;
        let word = |at: usize| Some(u64::from_ne_bytes(*event.get(at..)?.first_chunk()?));
        Some((word(8)?, word(32).map(UniqueId)))
    })
}
