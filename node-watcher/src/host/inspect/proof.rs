//! The only place where a `gone` verdict comes from.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use nix::fcntl::OFlag;

use super::holders::holders;
use super::scan::Scan;
use crate::host::devices;
use crate::host::ebpf::OpenerCounter;
use crate::model::storage::{BlockDevice, StorageKind};
use crate::model::task::Subject;
use crate::model::verdict::{Proof, Verdict};
use crate::text::one_line;

/// Judges a volume that is not in the host's mount table.
pub fn prove(subject: &Subject, counter: Option<OpenerCounter>) -> Verdict {
    let verdict = match subject.storage.kind {
        StorageKind::Block | StorageKind::Raw => prove_devices(subject, counter),
        StorageKind::Network => by_superblock(subject, Proof::SuperblockEnded),
        StorageKind::Fuse => by_superblock(subject, Proof::SuperblockEnded).map(|it| match it {
            Verdict::Gone { .. } => {
                Verdict::unknowable("it is unmounted, but its FUSE server may still be writing")
            }
            other => other,
        }),
    };
    verdict.unwrap_or_else(|error| Verdict::unknown(one_line(error)))
}

fn held(subject: &Subject) -> Verdict {
    // That it is in use is certain already. The scan only explains.
    Verdict::Held { holders: Scan::run().map(|scan| holders(subject, &scan)).unwrap_or_default() }
}

fn by_superblock(subject: &Subject, proof: Proof) -> io::Result<Verdict> {
    // A block device can get a new superblock, in some other namespace, after the one that ended.
    let renewable = subject.storage.kind == StorageKind::Block && subject.storage.witness.is_some();
    if subject.superblock_ended && !renewable {
        return Ok(Verdict::Gone { proof });
    }
    let Some(witness) = &subject.storage.witness else {
        return Ok(match subject.watched {
            true => held(subject),
            false => Verdict::unknowable("no probe was there to see its superblock end"),
        });
    };
    // Without sysfs, every witness would look as if it had ended.
    std::fs::metadata("/sys/class/bdi")?;
    Ok(if witness.as_path().try_exists()? { held(subject) } else { Verdict::Gone { proof } })
}

fn prove_devices(subject: &Subject, counter: Option<OpenerCounter>) -> io::Result<Verdict> {
    let all = &subject.storage.devices;
    if all.is_empty() {
        return Ok(Verdict::unknowable("its block devices could not be identified"));
    }
    // The claims are kept to the end, so that nothing can mount it while it is looked at.
    let mut claims = Vec::new();
    let mut counted = true;
    for device in all {
        if !devices::exists(device)? {
            continue;
        }
        let Some(claim) = claim(device)? else {
            drop(claims);
            return Ok(held(subject));
        };
        match counter.map(|counter| counter.count(claim.as_fd(), device.number)) {
            Some(Ok(1)) => {}
            Some(Ok(_)) => {
                drop((claim, claims));
                return Ok(held(subject));
            }
            Some(Err(_)) | None => counted = false,
        }
        if let (Some(disk), Some(counter)) = (devices::disk_of(device), counter) {
            counted &= disk_is_idle(&disk, counter);
        }
        claims.push(claim);
    }
    if claims.len() < all.len() && subject.storage.kind == StorageKind::Block {
        // A filesystem outlives the device that vanishes under it.
        let removed = by_superblock(subject, Proof::DeviceRemoved)?;
        if !removed.is_gone() {
            return Ok(removed);
        }
    }
    if claims.is_empty() {
        return Ok(Verdict::Gone { proof: Proof::DeviceRemoved });
    }
    if !counted {
        let scan = Scan::run()?;
        let holders = holders(subject, &scan);
        if !holders.is_empty() {
            return Ok(Verdict::Held { holders });
        }
        if let Some(gap) = scan.gap {
            return Ok(Verdict::unknown(format!("other openers cannot be ruled out: {gap}")));
        }
    }
    let proof = if counted { Proof::ExclusiveOpen } else { Proof::ExclusiveOpenAndScan };
    Ok(Verdict::Gone { proof })
}

/// A partition's count leaves out those who have its whole disk open, and the disk's count takes
/// in every open partition. So the count settles it only at two: our partition, and this open.
fn disk_is_idle(disk: &BlockDevice, counter: OpenerCounter) -> bool {
    let open =
        File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(disk.path.as_path());
    open.and_then(|file| counter.count(file.as_fd(), disk.number)).is_ok_and(|count| count == 2)
}

/// None if a filesystem, a stacked device, swap or another exclusive opener has the device.
fn claim(device: &BlockDevice) -> io::Result<Option<File>> {
    let flags = OFlag::O_EXCL | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let path = &device.path;
    let file = match File::options().read(true).custom_flags(flags.bits()).open(path.as_path()) {
        Ok(file) => file,
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(None),
        Err(error) => return Err(io::Error::other(format!("cannot open {path}: {error}"))),
    };
    // While it is open its number cannot be reused, so sysfs now speaks of this descriptor.
    let node = file.metadata()?;
    let same = node.file_type().is_block_device() && devices::number(node.rdev()) == device.number;
    if !same || !devices::exists(device)? {
        return Err(io::Error::other(format!("{path} is no longer the same device")));
    }
    Ok(Some(file))
}
