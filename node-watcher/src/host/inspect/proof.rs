//! The only place where a `gone` verdict comes from.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use anyhow::{Result, ensure};
use nix::fcntl::OFlag;

use super::holders::{self, holders, suspects};
use super::scan::Scan;
use super::{fuse, identity};
use crate::host::ebpf::OpenerCounter;
use crate::host::{devices, fence};
use crate::model::process::{Pid, ProcessId};
use crate::model::storage::{BlockDevice, DeviceNumber, Mount, StorageKind};
use crate::model::task::{Judgement, Subject};
use crate::model::verdict::{Grip, Proof, Verdict};
use crate::text::one_line;

struct Inquiry<'a> {
    subject: &'a Subject,
    counter: Option<OpenerCounter>,
    /// Kept to the end, so that nothing can mount the volume while it is looked at.
    claims: Vec<File>,
    /// The fence of each claimed device that has one.
    fences: Vec<ProcessId>,
    /// One that was made to look for a fence serves to name the holders too. It proves nothing.
    scan: Option<Scan>,
}

/// Judges a volume that is not in the host's mount table, and fences it if asked to.
pub fn prove(subject: &Subject, counter: Option<OpenerCounter>, fence: bool) -> Judgement {
    let mut inquiry =
        Inquiry { subject, counter, claims: Vec::new(), fences: Vec::new(), scan: None };
    let mut storage = identity::learn(subject);
    let mut verdict = inquiry.judge().unwrap_or_else(|error| Verdict::unknown(one_line(error)));
    let mut damaged = false;
    let whole = |first: &ProcessId| {
        inquiry.fences.iter().filter(|it| *it == first).count() == inquiry.claims.len()
    };
    let mut standing = inquiry.fences.first().copied().filter(whole);
    if verdict.is_gone() && !inquiry.claims.is_empty() {
        if let Some(superblock) = identity::superblock(&inquiry.claims[0]) {
            storage.uuid = Some(superblock.uuid);
            damaged = superblock.damaged && storage.kind == StorageKind::Block;
        }
        if fence && standing.is_none() && !inquiry.fences.is_empty() {
            verdict = Verdict::unknown("only a part of it is fenced; unfence that part first");
        } else if fence && standing.is_none() {
            match fence::raise(&inquiry.claims, &storage.devices) {
                Ok(process) => standing = Some(process),
                Err(error) => {
                    verdict = Verdict::unknown(format!("cannot fence it: {}", one_line(error)))
                }
            }
        }
    }
    let held = matches!(verdict, Verdict::Held { .. });
    let lives = held && storage.witness.as_ref().is_none_or(|witness| witness.as_path().exists());
    Judgement { verdict, fence: standing, storage: Some(storage), damaged, lives }
}

impl Inquiry<'_> {
    fn judge(&mut self) -> Result<Verdict> {
        if self.subject.papers.iter().any(|file| file.as_path().exists()) {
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

    /// That it is in use is certain already. The scan only explains.
    fn held(&mut self) -> Verdict {
        self.claims.clear();
        let explain = |scan: Scan| {
            Some(holders(self.subject, &scan))
                .filter(|it| !it.is_empty())
                .unwrap_or_else(|| suspects(self.subject, &scan))
        };
        let scan = self.scan.take().map_or_else(Scan::run, Ok);
        Verdict::Held { holders: scan.map(explain).unwrap_or_default() }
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
            || scan.touches.iter().any(|touch| is_dead(touch.place.filesystem));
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
        if storage.servers.is_empty() || !crate::host::procfs::sees_every_process() {
            return Ok(Verdict::unknowable(
                "its FUSE server is not known, and may still be writing",
            ));
        }
        let alive = fuse::survivors(&storage.servers)?;
        let holder = |pid: &Pid| {
            holders::process(*pid, Grip::FuseServer, storage.source.clone(), &Scan::default())
        };
        Ok(if alive.is_empty() {
            gone
        } else {
            Verdict::Held { holders: alive.iter().filter_map(holder).collect() }
        })
    }

    fn by_devices(&mut self) -> Result<Verdict> {
        let storage = &self.subject.storage;
        if storage.devices.is_empty() {
            return Ok(Verdict::unknowable("its block devices could not be identified"));
        }
        let mut present = Vec::new();
        for device in &storage.devices {
            if devices::exists(device)? {
                present.push(devices::or_its_map(device));
            }
        }
        if present.len() < storage.devices.len() {
            // Whatever had a device open outlives its removal, and so does a filesystem.
            let removed = match storage.kind {
                StorageKind::Block => self.by_superblock(Proof::DeviceRemoved)?,
                _ => self.by_remains()?,
            };
            if !removed.is_gone() || present.is_empty() {
                return Ok(removed);
            }
        }
        present.dedup();
        let mut counted = true;
        for device in &present {
            let Some((claim, ours)) = self.claim(device)? else { return Ok(self.held()) };
            match self.counter.map(|counter| counter.count(claim.as_fd(), device.number)) {
                Some(Ok(count)) if count == ours => {}
                Some(Ok(_)) => {
                    drop(claim);
                    return Ok(self.held());
                }
                Some(Err(_)) | None => counted = false,
            }
            let mut ways_round = devices::disk_of(device).into_iter().chain(devices::paths(device));
            counted &= ways_round.all(|other| self.is_otherwise_idle(&other));
            self.claims.push(claim);
        }
        if counted {
            return Ok(Verdict::Gone { proof: Proof::ExclusiveOpen });
        }
        let scan = Scan::run()?;
        let mut holders = holders(self.subject, &scan);
        // Nothing can be mounted on it, so an overlay that names its old path is on something else.
        holders.retain(|holder| !matches!(holder.how, Grip::Fence | Grip::Overlay));
        Ok(match scan.gap {
            _ if !holders.is_empty() => Verdict::Held { holders },
            Some(gap) => Verdict::unknown(format!("other openers cannot be ruled out: {gap}")),
            None => Verdict::Gone { proof: Proof::ExclusiveOpenAndScan },
        })
    }

    /// The device, claimed by us or by our fence, and how many of its openers are ours. None if a
    /// filesystem, a stacked device, swap or another exclusive opener has it.
    fn claim(&mut self, device: &BlockDevice) -> Result<Option<(File, u32)>> {
        if let Some(file) = open(device, OFlag::O_EXCL)? {
            return Ok(Some((file, 1)));
        }
        let disk = devices::disk_of(device).map(|disk| disk.number);
        let scan = self.scan.insert(Scan::run()?);
        let fences = scan.touches.iter().filter_map(|it| Some((it.place.device?, it.pid)));
        let mut fences = fences.filter(|(held, _)| *held == device.number || Some(*held) == disk);
        let Some((held, fence)) =
            fences.find_map(|(held, pid)| Some((held, fence::identify(pid)?)))
        else {
            return Ok(None);
        };
        self.fences.push(fence);
        Ok(open(device, OFlag::empty())?.map(|file| (file, 1 + u32::from(held == device.number))))
    }

    /// A partition's count leaves out those who have its whole disk open, and a multipath map's
    /// those who have a path open. Each of these is open once for the device, and once by us.
    fn is_otherwise_idle(&self, other: &BlockDevice) -> bool {
        let file = open(other, OFlag::empty()).ok().flatten();
        let count = file.zip(self.counter).map(|(file, it)| it.count(file.as_fd(), other.number));
        matches!(count, Some(Ok(2)))
    }
}

/// None if the device is busy.
fn open(device: &BlockDevice, flags: OFlag) -> Result<Option<File>> {
    let flags = flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let path = &device.path;
    let file = match File::options().read(true).custom_flags(flags.bits()).open(path.as_path()) {
        Ok(file) => file,
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(None),
        Err(error) => anyhow::bail!("cannot open {path}: {error}"),
    };
    // While it is open its number cannot be reused, so sysfs now speaks of this descriptor.
    let node = file.metadata()?;
    let same = node.file_type().is_block_device() && devices::number(node.rdev()) == device.number;
    ensure!(same && devices::exists(device)?, "{path} is no longer the same device");
    Ok(Some(file))
}
