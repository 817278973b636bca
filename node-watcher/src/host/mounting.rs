//! Unmounting, and mounting again. Both can block in the kernel, so they run only in a worker.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::OFlag;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::AtFlags;

use super::inspect::locate;
use super::{devices, mountinfo, mounts};
use crate::model::storage::{Mount, StorageKind};
use crate::model::task::Unmounted;
use crate::model::teardown::Step;
use crate::model::verdict::Writeback;
use crate::text::{Text, one_line};

/// Takes the mounts down in order. Never lazily and never by force: either would hide a holder.
pub fn unmount(steps: &[Step]) -> Unmounted {
    // An unmount that fails to write back still succeeds. Only a sync tells.
    let own = steps.iter().rev().find(|step| step.storage.is_some() && is_on_top(&step.mount));
    // Opening a FUSE mount needs its server's leave, and a file that is bound may be a pipe.
    let directory = |step: &Step| {
        File::options()
            .read(true)
            .custom_flags(OFlag::O_DIRECTORY.bits())
            .open(step.mount.point.as_path())
            .ok()
    };
    let synced = own
        .filter(|step| step.storage.as_ref().is_some_and(|it| it.kind != StorageKind::Fuse))
        .and_then(directory)
        .map(nix::unistd::syncfs);
    let writeback = match synced {
        Some(Ok(())) => Writeback::Succeeded,
        Some(Err(_)) => Writeback::Failed,
        None => Writeback::Unknown,
    };
    Unmounted { writeback, error: take_down(steps).err().map(one_line) }
}

fn take_down(steps: &[Step]) -> Result<()> {
    // Under an rbind of /dev, say, unmounting the copy of /dev/pts would propagate to the real one.
    for Step { mount: copy, .. } in steps.iter().filter(|step| step.storage.is_none()) {
        if steps.iter().any(|step| step.mount.parent == copy.id) && is_on_top(copy) {
            let none: Option<&str> = None;
            mount(none, copy.point.as_path(), none, MsFlags::MS_SLAVE, none)
                .with_context(|| format!("isolating {}", copy.point))?;
        }
    }
    let mut result = Ok(());
    for Step { mount, .. } in steps {
        // One busy mount is no reason to leave the others, and may be covered by one of them.
        result = result.and(unmount_one(mount).with_context(|| mount.point.to_string()));
    }
    result
}

fn unmount_one(mount: &Mount) -> Result<()> {
    if is_on_top(mount) {
        return umount2(mount.point.as_path(), MntFlags::UMOUNT_NOFOLLOW)
            .map_err(|errno| anyhow::anyhow!(errno.desc().to_lowercase()));
    }
    // It has gone along with a peer, or someone else has unmounted it.
    let table = mountinfo::read(mounts::OWN_TABLE)?;
    let same = |other: &Mount| (other.id, other.filesystem) == (mount.id, mount.filesystem);
    ensure!(!table.iter().any(same), "another mount covers it");
    Ok(())
}

/// Whether the path still leads to this very mount. Mount ids are reused, hence the second test.
fn is_on_top(mount: &Mount) -> bool {
    locate(mount.point.as_path(), AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|place| {
        // btrfs and overlayfs report other device numbers for files than for mounts.
        let anonymous = mount.filesystem.major == 0;
        place.mount == Some(mount.id) && (anonymous || place.filesystem == mount.filesystem)
    })
}

/// Puts a mount back as it was, unless it is there already.
pub fn remount(step: &Step) -> Result<()> {
    let Step { mount: wanted, storage } = step;
    let table = mountinfo::read(mounts::OWN_TABLE)?;
    let same_filesystem = |other: &&Mount| match (storage, wanted.filesystem.major) {
        (Some(storage), _) if !storage.devices.is_empty() => {
            mounts::identify(other).is_some_and(|found| found.id == storage.id)
        }
        (_, 0) => (&other.fstype, &other.source) == (&wanted.fstype, &wanted.source),
        _ => other.filesystem == wanted.filesystem,
    };
    let relatives: Vec<&Mount> = table.iter().filter(same_filesystem).collect();
    // It may be on another device now, if an operator has mounted a replacement.
    if table.iter().any(|it| (&it.point, &it.fstype) == (&wanted.point, &wanted.fstype)) {
        return Ok(());
    }
    for device in storage.iter().flat_map(|storage| &storage.devices) {
        ensure!(devices::exists(device)?, "{} is not the device that it was", device.path);
    }

    // Two tmpfs with one name are still two filesystems.
    let shares = |it: &&&Mount| storage.is_some() || it.filesystem == wanted.filesystem;
    let within = |it: &&Mount| {
        let below = wanted.root.as_path().strip_prefix(it.root.as_path()).ok()?;
        Some(it.point.as_path().join(below))
    };
    let origin = relatives.iter().filter(shares).filter(|it| is_on_top(it)).find_map(within);
    let mut command = Command::new("mount");
    command.stdin(Stdio::null()).arg("-o");
    if let Some(origin) = origin {
        command.arg(format!("bind,{}", wanted.options.as_str())).arg("--source").arg(origin);
    } else if wanted.root.as_path() == Path::new("/") || wanted.fstype.as_str() == "btrfs" {
        // The mount's own flags come last, so that its "ro" beats the filesystem's "rw".
        let options = [wanted.filesystem_options.as_bytes(), wanted.options.as_bytes()].join(&b',');
        command.arg(OsStr::from_bytes(&options)).arg("-t").arg(wanted.fstype.as_path());
        command.arg("--source").arg(wanted.source.as_path());
    } else {
        bail!("it was a bind of {} on {}, which is not mounted", wanted.root, wanted.source);
    }
    let done =
        command.arg("--target").arg(wanted.point.as_path()).output().context("running mount")?;
    ensure!(done.status.success(), "{}", Text::new(done.stderr.trim_ascii()));
    Ok(())
}
