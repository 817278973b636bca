//! The only place where a `gone` verdict comes from.

use std::io;
use std::time::Duration;

use anyhow::Result;
use facts::device::{BlockDevice, DeviceNumber};
use facts::disk::Disk;
use facts::process::{Pid, ProcessId};
use facts::text::one_line;
use facts::verdict::{HoldKind, Holder, Proof, Verdict};
use facts::volume::StorageKind;
use model::storage::inspection::{Judgement, Subject};
use model::storage::mounts::{Mount, Storage};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::claims::{Claims, Fence};
use super::openers::{NO_PROBE, Ways};
use super::scan::Scan;
use super::{footprint, fuse, holders, identity};
use crate::disks::identity::present_paths;
use crate::disks::{index, uuids};
use crate::ebpf::KernelReader;
use crate::{devices, fence};

/// How long an opener gets to go away, as udev's do: usually, and where it would make the daemon
/// take an authorising fact back.
const OPENER_TIMEOUT: (Duration, Duration) =
    (Duration::from_millis(30), Duration::from_millis(1500));

struct Prover<'a> {
    subject: &'a Subject,
    reader: Option<KernelReader>,
    claims: Claims,
    /// The volume's fence, if it misses one of its devices.
    partial_fence: Option<ProcessId>,
    lacks_holders: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Proved {
    pub judgement: Judgement,
    /// It is held, and a scan has yet to say by whom.
    pub lacks_holders: bool,
    /// A fence that has all of its devices is then no holder.
    pub has_own_fence: bool,
}

/// Judges a volume that is not in the host's mount table, and fences it if asked to.
pub fn prove(subject: &Subject, reader: Option<KernelReader>, fence: bool) -> Proved {
    // A detach may rest on this proof.
    if fence || subject.fence.is_some() {
        index::distrust_earlier();
    }
    let subject = &Subject { storage: identity::learn(subject), ..subject.clone() };
    let mut prover = Prover {
        subject,
        reader,
        claims: Claims::default(),
        partial_fence: None,
        lacks_holders: false,
    };
    let mut storage = subject.storage.clone();
    let mut judgement: Judgement = prover.judge().unwrap_or_else(unknown).into();
    judgement.fence = prover.claims.existing_fence().or(prover.partial_fence);
    judgement.is_fence_partial = prover.partial_fence.is_some();
    if judgement.verdict.is_gone()
        && let Err(error) = prover.conclude(&mut judgement, &mut storage, fence)
    {
        judgement.verdict = unknown(error);
    }
    let held = matches!(judgement.verdict, Verdict::Held { .. });
    let lives = held && storage.witness.as_ref().is_none_or(|witness| witness.as_path().exists());
    Proved {
        judgement: Judgement { storage: Some(storage), lives, ..judgement },
        lacks_holders: held && prover.lacks_holders,
        has_own_fence: prover.claims.existing_fence().is_some(),
    }
}

/// Whether nothing is left of a volume: no device, and no filesystem. It opens nothing, and no fact
/// rests on it.
pub fn is_removed(subject: &Subject) -> bool {
    let Storage { devices, witness, servers, .. } = &subject.storage;
    let has_ended = match witness {
        Some(witness) => subject.superblock_ended || !witness.as_path().exists(),
        None => subject.superblock_ended || subject.storage.kind == StorageKind::Raw,
    };
    has_ended
        && devices.iter().all(|it| devices::exists(it).is_ok_and(|exists| !exists))
        && present_paths(&subject.storage.disks).is_empty()
        && (servers.is_empty() || fuse::survivors(servers).is_ok_and(|it| it.is_empty()))
}

/// A device that refuses to be opened will go on refusing.
fn unknown(error: anyhow::Error) -> Verdict {
    let cause = error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
    let lasting = matches!(
        cause.map(Errno::from_raw),
        Some(Errno::EACCES | Errno::EPERM | Errno::EIO | Errno::ENOMEDIUM)
    );
    Verdict::Unknown { reason: one_line(error), lasting }
}

impl Prover<'_> {
    fn judge(&mut self) -> Result<Verdict> {
        if self.subject.csi_metadata.iter().any(|file| file.as_path().exists()) {
            return Ok(Verdict::unknown("its plugin has yet to finish with it"));
        }
        match self.subject.storage.kind {
            StorageKind::Block | StorageKind::Raw => self.by_devices(),
            StorageKind::Network => self.by_superblock(Proof::SuperblockEnded),
            StorageKind::Fuse => match self.by_superblock(Proof::ServerExited)? {
                gone @ Verdict::Gone { .. } => self.by_servers(gone),
                other => Ok(other),
            },
        }
    }

    fn held(&mut self) -> Verdict {
        self.claims.files.clear();
        self.lacks_holders = true;
        Verdict::Held { holders: Vec::new() }
    }

    fn by_superblock(&mut self, proof: Proof) -> Result<Verdict> {
        let Subject { storage, superblock_ended, watched, .. } = self.subject;
        // A block device can get a new superblock, in some other namespace, after the one that ended.
        let renewable = storage.kind == StorageKind::Block && storage.witness.is_some();
        if *superblock_ended && !renewable {
            return Ok(Verdict::Gone { proof });
        }
        let Some(witness) = &storage.witness else {
            return Ok(match watched {
                true => self.held(),
                false => Verdict::unknowable("no probe was there to see its superblock end"),
            });
        };
        // Without sysfs, every witness would look as if it had ended.
        std::fs::metadata("/sys/class/bdi")?;
        Ok(if witness.as_path().try_exists()? { self.held() } else { Verdict::Gone { proof } })
    }

    /// For a removed device of which no filesystem is known: it or a partition may have had one.
    fn by_remains(&self) -> Result<Verdict> {
        let scan = Scan::run()?;
        let own = &self.subject.storage.devices;
        let is_dead = |number: DeviceNumber| number.major != 0 && !devices::sysfs(number).exists();
        let named = |mount: &Mount| {
            own.iter().any(|it| mount.source.as_bytes().starts_with(it.path.as_bytes()))
        };
        let remains = own.iter().any(devices::has_orphaned_filesystem)
            || scan.mounts().any(|mount| is_dead(mount.filesystem) && named(mount))
            || scan.found_references.iter().any(|reference| is_dead(reference.place.filesystem));
        Ok(match scan.gap {
            _ if remains => {
                Verdict::unknown("it is removed, but a filesystem that was on it may live on")
            }
            Some(gap) => {
                Verdict::unknown(format!("it is removed, and its users cannot be ruled out: {gap}"))
            }
            None => Verdict::Gone { proof: Proof::DeviceRemoved },
        })
    }

    fn by_servers(&self, gone: Verdict) -> Result<Verdict> {
        let storage = &self.subject.storage;
        if storage.servers.is_empty() || !crate::procfs::sees_every_process() {
            return Ok(Verdict::unknowable(
                "its FUSE server is not known, and may still be writing",
            ));
        }
        let alive = fuse::survivors(&storage.servers)?;
        let holder = |pid: &Pid| {
            holders::process(*pid, HoldKind::FuseServer, storage.source.clone(), &Scan::default())
        };
        Ok(if alive.is_empty() {
            gone
        } else {
            Verdict::Held { holders: alive.iter().filter_map(holder).collect() }
        })
    }

    fn by_devices(&mut self) -> Result<Verdict> {
        let Subject { storage, fence, .. } = self.subject;
        if storage.devices.is_empty() {
            return Ok(Verdict::unknowable("its block devices could not be identified"));
        }
        let mut is_removed = false;
        for device in &storage.devices {
            is_removed |= !devices::exists(device)? && !self.was_closed(device);
        }
        if is_removed {
            // Whatever had a device open outlives its removal, and so does a filesystem.
            let removed = match storage.kind {
                StorageKind::Block => self.by_superblock(Proof::DeviceRemoved)?,
                _ => self.by_remains()?,
            };
            if !removed.is_gone() {
                return Ok(removed);
            }
        }
        let own = footprint::devices_of(self.subject);
        if own.is_empty() {
            return Ok(self.without_devices());
        }
        if let Some(known) = fence.and_then(|it| Fence::of(it.pid).filter(|now| now.process == it))
        {
            // This proof may be one that nobody has asked for, and must not fail anyone's mount.
            if let Some(new) = own.iter().find(|device| !known.covers(device)) {
                self.partial_fence = Some(known.process);
                return Ok(Verdict::unknown(format!("its fence does not cover {}", new.path)));
            }
            self.claims.fences.push(known);
        }
        // While its filesystem lives, no fence can have the device, so none need be looked for.
        let lives = storage.witness.as_ref().is_some_and(|it| it.as_path().exists());
        if lives && !is_removed && own.len() == 1 && self.claims.fences.is_empty() {
            return Ok(self.held());
        }
        if !self.claims.take(&own)? {
            return Ok(self.held());
        }
        let Some(reader) = self.reader else {
            self.claims.files.clear();
            let mut holders = holders::of_held(std::slice::from_ref(self.subject), None)
                .unwrap_or_default()
                .concat();
            holders
                .retain(|it| it.how != HoldKind::Fence || self.claims.existing_fence().is_none());
            return Ok(match holders.iter().any(is_certain) {
                true => Verdict::Held { holders },
                false => Verdict::unknowable(NO_PROBE),
            });
        };
        let timeout =
            if self.claims.fences.is_empty() { OPENER_TIMEOUT.0 } else { OPENER_TIMEOUT.1 };
        let ways = Ways::to(own, &storage.disks);
        Ok(match ways.find_opener(&self.claims.ours(), reader, timeout)? {
            Some(_) => self.held(),
            None if self.claims.has_offline => Verdict::Gone { proof: Proof::SuperblockEnded },
            None => Verdict::Gone { proof: Proof::ExclusiveOpen },
        })
    }

    /// Whether a device that no longer exists can only have gone after its last close.
    fn was_closed(&self, device: &BlockDevice) -> bool {
        let is_layer = !self.subject.storage.disks.iter().any(|disk| disk.has(device));
        device.is_dm_or_md() || is_layer && device.path.as_str().starts_with("/dev/loop")
    }

    /// No device leads to the volume now. Its disks may still be there, and be fenced.
    fn without_devices(&mut self) -> Verdict {
        let disks = &self.subject.storage.disks;
        let paths = present_paths(disks);
        if paths.is_empty() && !disks.is_empty() {
            return Verdict::Gone { proof: Proof::DeviceRemoved };
        }
        let known = self.subject.fence.and_then(|it| Fence::of(it.pid));
        let fence = known.or_else(|| Fence::over(paths.first()?));
        self.claims.fences.extend(fence.filter(|it| paths.iter().all(|path| it.covers(path))));
        Verdict::Gone { proof: Proof::SuperblockEnded }
    }

    /// For a volume that is gone: flushes it, raises its fence, and says what the proof covers.
    fn conclude(
        &self,
        judgement: &mut Judgement,
        storage: &mut Storage,
        fence: bool,
    ) -> Result<()> {
        let claims = &self.claims;
        let is_raising = fence && !claims.files.is_empty() && !claims.has_offline;
        let flush = claims.flush(is_raising || judgement.fence.is_some(), self.subject.flushed)?;
        (judgement.flushed, judgement.damaged) = (flush.sectors, flush.failed);
        let first = claims.files.first().filter(|_| !self.subject.is_disks);
        if let Some(superblock) = first.and_then(uuids::superblock) {
            storage.uuid = Some(superblock.uuid);
            judgement.damaged |= superblock.damaged && storage.kind == StorageKind::Block;
        }
        if let Some(partial) = claims.fences.first().filter(|_| is_raising) {
            judgement.verdict = Verdict::unknown("only a part of it is fenced; try again");
            (judgement.fence, judgement.is_fence_partial) = (Some(partial.process), true);
        } else if is_raising && claims.claimed.iter().any(ends_at_last_close) {
            // A fence would keep it, and its file, from going. The next proof finds it removed.
            judgement.verdict = Verdict::Held { holders: Vec::new() };
        } else if is_raising {
            match fence::raise(&claims.files, &claims.claimed) {
                Ok(process) => judgement.fence = Some(process),
                Err(error) => {
                    judgement.verdict =
                        Verdict::unknowable(format!("cannot fence it: {}", one_line(error)));
                }
            }
        }
        let is_removed = judgement.verdict == Verdict::Gone { proof: Proof::DeviceRemoved };
        for disk in &mut storage.disks {
            let is_covered =
                |path: &BlockDevice| claims.claimed.contains(path) || claims.fenced.contains(path);
            let paths = present_paths(std::slice::from_ref(disk));
            disk.free = judgement.verdict.is_gone() && paths.iter().all(is_covered);
        }
        // A layered volume may come to rest on the fence of its disks.
        if is_removed || judgement.fence.is_some() || storage.is_layered() {
            storage.same_uuid = uuids::clones_of(storage);
        }
        // A disk without an identity shows that it is back only by its filesystem's UUID.
        if is_removed
            && !storage.same_uuid.is_empty()
            && !storage.disks.iter().all(Disk::has_identity)
        {
            judgement.verdict = Verdict::Gone { proof: Proof::SuperblockEnded };
        }
        Ok(())
    }
}

/// Nothing can be mounted on a claimed device, so an overlay that names its old path is on something else.
fn is_certain(holder: &Holder) -> bool {
    !holder.suspected && !matches!(holder.how, HoldKind::Fence | HoldKind::Overlay)
}

fn ends_at_last_close(device: &BlockDevice) -> bool {
    devices::attribute(&devices::sysfs(device.number), "loop/autoclear").is_some_and(|it| it == "1")
}
