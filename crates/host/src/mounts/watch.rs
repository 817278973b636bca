//! Tells the model of the filesystems whose mounts have changed, and of the whole table on demand.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use facts::device::DeviceNumber;
use model::Model;
use model::storage::mounts::{Mount, MountTable};
use model::time::BootTime;
use tokio::io::Interest;

use super::feed::Feed;
use super::listing::Listing;
use super::{Change, OWN_TABLE, has_changed, kind_of, table_of};
use crate::readiness::Readiness;
use crate::{clock, devices, mountinfo};

/// A table that is too large takes seconds to refuse, so it is not read again for this long.
const REFUSAL: Duration = Duration::from_secs(30);

/// What the model has to know after a look.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    /// Which volumes are mounted, and where those are that a drain might free.
    Verdicts,
    /// Also each place that the system's own filesystems are bound to.
    Volumes,
    /// Every mount, as mountinfo has it. Nothing is unmounted on less.
    Everything,
}

#[derive(Default)]
pub struct Look {
    pub changes: Vec<Change>,
    pub table: Option<MountTable>,
}

pub struct MountWatch {
    /// Polling the table consumes its change mark, so waking and asking each have their own file.
    waker: Readiness,
    mark: File,
    /// Without it, the listing serves.
    feed: Option<Feed>,
    listing: Listing,
    /// Filesystems of which the model may have an old picture; and those where that can wait.
    changed: BTreeSet<DeviceNumber>,
    overlooked: BTreeSet<DeviceNumber>,
    /// The table has changed since the model last had all of it.
    is_behind: bool,
    needs_everything: bool,
    gave_everything: bool,
    /// The devices whose nodes are bound somewhere. Each is one volume with the filesystem on it.
    bound: BTreeSet<DeviceNumber>,
    /// The `diskseq` of each device that is mounted or bound.
    instances: BTreeMap<DeviceNumber, Option<u64>>,
    refused_until: Option<BootTime>,
}

impl MountWatch {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            waker: Readiness::new(File::open(OWN_TABLE)?, Interest::PRIORITY)?,
            mark: File::open(OWN_TABLE)?,
            feed: Feed::new().ok(),
            listing: Listing::new()?,
            changed: BTreeSet::new(),
            overlooked: BTreeSet::new(),
            is_behind: true,
            needs_everything: true,
            gave_everything: false,
            bound: BTreeSet::new(),
            instances: BTreeMap::new(),
            refused_until: None,
        })
    }

    /// Returns when the table may have changed.
    pub async fn changed(&self) {
        match &self.feed {
            // The table's mark comes before the event, and for a remount it comes alone.
            Some(feed) => tokio::select! {
                () = feed.waker.wait() => {}
                () = self.waker.wait() => {}
            },
            None => self.waker.wait().await,
        }
    }

    /// Has the next look give the whole table, changed or not.
    pub fn forget(&mut self) {
        self.needs_everything = true;
    }

    pub fn look(&mut self, detail: Detail, model: &Model) -> io::Result<Look> {
        if self.refused_until.is_some_and(|it| clock::now() < it) {
            return Err(mountinfo::too_large());
        }
        let look = self.try_look(detail, model);
        let is_too_large = look.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::FileTooLarge);
        self.refused_until = is_too_large.then(|| clock::now() + REFUSAL);
        self.needs_everything |= look.is_err();
        look
    }

    fn try_look(&mut self, detail: Detail, model: &Model) -> io::Result<Look> {
        self.is_behind |= has_changed(&self.mark)?;
        self.needs_everything |= detail == Detail::Everything && self.is_behind;
        let mut changes = Vec::new();
        let was_read = self.catch_up(&mut changes, model)?;
        if detail > Detail::Verdicts {
            self.changed.append(&mut self.overlooked);
        }
        // An event can follow the reading that has shown its change already.
        let has_news = was_read || !self.changed.is_empty();
        self.needs_everything |= detail == Detail::Everything && has_news;
        self.gave_everything = self.needs_everything;
        let table = if self.needs_everything {
            self.everything(&mut changes, model)?
        } else if has_news {
            self.what_changed()?
        } else {
            return Ok(Look { changes, table: None });
        };
        self.note_given(&table);
        Ok(Look { changes, table: Some(table) })
    }

    /// Returns whether the table had to be read, which does not show what came and went before.
    fn catch_up(&mut self, changes: &mut Vec<Change>, model: &Model) -> io::Result<bool> {
        if let Some(feed) = &mut self.feed {
            if let Ok(found) = feed.catch_up() {
                // The last whole reading may have shown the model the mount that was missed.
                let has_missed = std::mem::take(&mut feed.has_missed);
                self.needs_everything |=
                    has_missed && self.gave_everything || feed.true_at.is_none();
                let mounted = model.mounted_storage().filter(|_| has_missed);
                self.changed
                    .extend(mounted.filter_map(|it| it.filesystem).filter(|it| !feed.has(*it)));
                found.iter().for_each(|change| self.weigh(change.mount(), model));
                changes.extend(found);
                return Ok(false);
            }
            (self.feed, self.needs_everything) = (None, true);
        }
        if !self.listing.is_old()? {
            return Ok(false);
        }
        let found = self.listing.read()?;
        found.iter().for_each(|change| self.weigh(change.mount(), model));
        // Another disk may have been mounted in the place of one, with the very same line.
        let swapped = self.instances.iter().filter(|(at, was)| devices::diskseq(**at) != **was);
        self.changed.extend(swapped.map(|(number, _)| *number));
        let btrfs = model.mounted_storage().filter(|it| it.fstype == Some("btrfs".into()));
        self.changed.extend(btrfs.filter_map(|it| it.filesystem));
        self.needs_everything |= !self.changed.is_disjoint(&self.bound);
        if !self.listing.is_torn {
            changes.extend(without_remounts(found));
        }
        Ok(true)
    }

    fn weigh(&mut self, mount: &Mount, model: &Model) {
        if mount.fstype.as_str() == "devtmpfs" || self.bound.contains(&mount.filesystem) {
            self.needs_everything = true;
        } else if model.can_overlook(mount) {
            self.overlooked.insert(mount.filesystem);
        } else if kind_of(mount).is_some() || model.has_volume_on(mount.filesystem) {
            self.changed.insert(mount.filesystem);
        }
    }

    fn everything(&mut self, changes: &mut Vec<Change>, model: &Model) -> io::Result<MountTable> {
        if self.feed.is_some() {
            return super::read(Path::new(OWN_TABLE));
        }
        // From the listing's own reading, or a change between the two could be lost to both.
        let mut tries = 0..2;
        loop {
            let mut table = table_of(self.listing.mounts(None)?);
            table.complete = !self.listing.is_old()?;
            if table.complete || tries.next().is_none() {
                return Ok(table);
            }
            self.catch_up(changes, model)?;
        }
    }

    fn what_changed(&mut self) -> io::Result<MountTable> {
        let scope = Some(self.changed.clone());
        let Some(feed) = &self.feed else {
            let table = table_of(self.listing.mounts(scope.as_ref())?);
            return Ok(MountTable { complete: !self.listing.is_old()?, scope, ..table });
        };
        let table = table_of(feed.mounts_of(&self.changed));
        let read_at = feed.true_at.unwrap_or(table.read_at);
        Ok(MountTable { complete: feed.true_at.is_some(), scope, read_at, ..table })
    }

    fn note_given(&mut self, table: &MountTable) {
        self.is_behind |= table.scope.is_some();
        if table.complete {
            self.instances.retain(|number, _| !table.covers(Some(*number)));
            self.changed.clear();
        }
        let block =
            table.storage.iter().filter_map(|it| Some((it.filesystem?, it.devices.first()?)));
        let block = block.filter(|(filesystem, device)| *filesystem == device.number);
        self.instances.extend(block.map(|(filesystem, device)| (filesystem, device.diskseq)));
        if table.complete && table.scope.is_none() {
            (self.needs_everything, self.is_behind) = (false, false);
            self.overlooked.clear();
            let bound = table.bound.iter().flat_map(|(_, raw)| &raw.devices);
            self.instances.extend(bound.clone().map(|device| (device.number, device.diskseq)));
            self.bound = bound.map(|device| device.number).collect();
        }
    }
}

/// A line that has only changed its options is no mount that came or went.
fn without_remounts(mut changes: Vec<Change>) -> Vec<Change> {
    let place = |change: &Change| {
        let mount = change.mount();
        (mount.id, mount.filesystem, mount.point.clone())
    };
    let mut seen = BTreeSet::new();
    let twice: BTreeSet<_> =
        changes.iter().map(place).filter(|it| !seen.insert(it.clone())).collect();
    changes.retain(|change| !twice.contains(&place(change)));
    changes
}
