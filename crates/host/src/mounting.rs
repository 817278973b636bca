//! Unmounting, and mounting again. Both can block in the kernel, so they run only in a worker.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use facts::device::BlockDevice;
use facts::text::{Text, one_line};
use facts::volume::StorageKind;
use model::provider::ProviderKind;
use model::storage::inspection::Unmounted;
use model::storage::mounts::{Mount, Storage};
use model::storage::stall::Stall;
use model::storage::unmount_order::UnmountStep;
use nix::fcntl::OFlag;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::AtFlags;

use crate::disks::identity;
use crate::ebpf::KernelReader;
use crate::inspect::{locate_with, tagged};
use crate::pinned::Pinned;
use crate::writeback::Unmounting;
use crate::{devices, mountinfo, mounts};

/// Takes the mounts down in order. Never lazily and never by force: either would hide a holder.
pub fn unmount(steps: &[UnmountStep], reader: Option<KernelReader>) -> Unmounted {
    let own = steps.iter().rev().find(|step| step.storage.is_some() && is_on_top(&step.mount));
    // Opening a FUSE mount needs its server's leave.
    let own =
        own.filter(|step| step.storage.as_ref().is_some_and(|it| it.kind != StorageKind::Fuse));
    let root = own.and_then(|step| Some((open_root(&step.mount)?, &step.mount)));
    // Its superblock would outlive the unmount, with no path left to thaw it by.
    if let Some((_, mount)) = root.as_ref().filter(|(root, _)| is_frozen(root, reader)) {
        return Unmounted {
            error: Some(Stall::Frozen(mount.point.clone()).to_string()),
            ..Unmounted::default()
        };
    }
    let unmounting = root.map(|(root, mount)| Unmounting::begin(root, mount));
    let error = take_down(steps).err().map(one_line);
    Unmounted { writeback: unmounting.map(|it| it.end(reader)).unwrap_or_default(), error }
}

/// None if another mount covers it, or if it is a file, which may be a pipe.
pub fn open_root(mount: &Mount) -> Option<File> {
    let top = pin_top(mount)?;
    File::options().read(true).custom_flags(OFlag::O_DIRECTORY.bits()).open(top.path()).ok()
}

pub fn is_frozen(root: &File, reader: Option<KernelReader>) -> bool {
    reader.is_some_and(|it| it.superblock(root.as_fd()).is_ok_and(|state| state.is_frozen))
}

fn take_down(steps: &[UnmountStep]) -> Result<()> {
    // Under an rbind of /dev, say, unmounting the copy of /dev/pts would propagate to the real one.
    for UnmountStep { mount: copy, .. } in steps.iter().filter(|step| step.storage.is_none()) {
        if steps.iter().any(|step| step.mount.parent == copy.id)
            && let Some(top) = pin_top(copy)
        {
            let none: Option<&str> = None;
            mount(none, &top.path(), none, MsFlags::MS_SLAVE, none)
                .with_context(|| format!("isolating {}", copy.point))?;
        }
    }
    let mut result = Ok(());
    for UnmountStep { mount, .. } in steps {
        // One busy mount is no reason to leave the others, and may be covered by one of them.
        result = result.and(unmount_one(mount).with_context(|| mount.point.to_string()));
    }
    result
}

fn unmount_one(mount: &Mount) -> Result<()> {
    // The mount itself cannot be pinned, which would make it busy. Its directory can, and a mount
    // point cannot be renamed.
    let point = mount.point.as_path();
    let parent = point.parent().and_then(|parent| Pinned::open(parent).ok());
    if let Some(path) =
        parent.as_ref().zip(point.file_name()).map(|(parent, name)| parent.path().join(name))
        && leads_to(&path, AtFlags::SYMLINK_NOFOLLOW, mount)
    {
        return umount2(&path, MntFlags::UMOUNT_NOFOLLOW)
            .map_err(|errno| anyhow::anyhow!(errno.desc().to_lowercase()));
    }
    // It has gone along with a peer, or someone else has unmounted it.
    let table = mountinfo::read(mounts::OWN_TABLE)?;
    let same = |other: &Mount| (other.id, other.filesystem) == (mount.id, mount.filesystem);
    ensure!(!table.iter().any(same), "another mount covers it, or it has been moved");
    Ok(())
}

fn is_on_top(mount: &Mount) -> bool {
    pin_top(mount).is_some()
}

fn pin_top(mount: &Mount) -> Option<Pinned> {
    Pinned::open(mount.point.as_path())
        .ok()
        .filter(|it| leads_to(&it.path(), AtFlags::empty(), mount))
}

/// Whether the path leads to this very mount. Mount ids are reused, hence the second test.
pub fn leads_to(path: &Path, flags: AtFlags, mount: &Mount) -> bool {
    locate_with(rustix::fs::CWD, path, flags).is_ok_and(|place| {
        // btrfs and overlayfs report other device numbers for files than for mounts.
        let anonymous = mount.filesystem.major == 0;
        place.mount == Some(mount.id) && (anonymous || place.filesystem == mount.filesystem)
    })
}

/// Puts back mounts of one volume that waits for no provider, up to the first that fails. Returns how many
/// are in place.
pub fn remount_run(steps: &[UnmountStep], providers: &[ProviderKind]) -> Result<usize> {
    let mut table = mountinfo::read(mounts::OWN_TABLE)?;
    // The first mount of the volume, from which the others are bound.
    let mut origin: Option<Mount> = None;
    for (done, step) in steps.iter().enumerate() {
        let wanted = &step.mount;
        let below = origin.as_ref().filter(|it| is_on_top(it)).and_then(|it| {
            Some(
                it.point
                    .as_path()
                    .join(wanted.root.as_path().strip_prefix(it.root.as_path()).ok()?),
            )
        });
        // A mount that is there already may have come by propagation, and only the table tells.
        let result = match below.filter(|_| is_bare(wanted.point.as_path())) {
            Some(below) => Pinned::open(&below)
                .and_then(|from| Ok((from, Pinned::open(wanted.point.as_path())?)))
                .map_err(Into::into)
                .and_then(|(from, to)| bind(&from, &to, wanted)),
            None => remount(step, providers),
        };
        if result.is_err() {
            return Ok(done);
        }
        // One that was there before may be an operator's replacement, on another device.
        if origin.is_none() && !table.iter().any(|it| it.point == wanted.point) {
            table = mountinfo::read(mounts::OWN_TABLE)?;
            origin = table
                .iter()
                .rfind(|it| (&it.point, &it.root) == (&wanted.point, &wanted.root))
                .cloned();
        }
    }
    Ok(steps.len())
}

/// Whether nothing is mounted at the path.
fn is_bare(point: &Path) -> bool {
    let mount_of =
        |path: &Path| locate_with(rustix::fs::CWD, path, AtFlags::SYMLINK_NOFOLLOW).ok()?.mount;
    mount_of(point).is_some_and(|own| point.parent().and_then(mount_of) == Some(own))
}

/// Puts a mount back as it was, unless it is there already. `providers` are its volume's.
pub fn remount(step: &UnmountStep, providers: &[ProviderKind]) -> Result<()> {
    let UnmountStep { mount: wanted, storage } = step;
    if providers.iter().any(|it| matches!(it, ProviderKind::Automount | ProviderKind::Autofs)) {
        // It mounts on access. If that fails, or this is a further bind, the rest has its turn.
        let _ = wanted.point.as_path().read_dir();
    }
    let table = mountinfo::read(mounts::OWN_TABLE)?;
    // It may be on another device now, if an operator has mounted a replacement.
    if table.iter().any(|it| (&it.point, &it.fstype) == (&wanted.point, &wanted.fstype)) {
        return Ok(());
    }
    // A mapping that was closed and opened again is a new device, perhaps under another name.
    let image = providers.iter().find_map(|it| match it {
        ProviderKind::Image { file, options: Some(options) } => Some((file, options)),
        _ => None,
    });
    let mut own: Vec<BlockDevice> = Vec::new();
    for (device, storage) in storage.iter().flat_map(|it| it.devices.iter().map(move |on| (on, it)))
    {
        if let Some((file, _)) = image {
            own.extend(
                devices::loops().into_iter().find(|(_, backing)| backing == file).map(|it| it.0),
            );
            continue;
        }
        let now = identity::successor(device, &storage.disks)
            .or_else(|| reconnected(device, storage, providers));
        own.push(now.with_context(|| format!("{} is not the device that it was", device.path))?);
    }
    let is_named = || devices::by_node(wanted.source.as_path()).is_some_and(|it| own.contains(&it));
    let source = own.first().filter(|_| !is_named()).map_or(&wanted.source, |it| &it.path);
    let is_on_own = |other: &Mount| {
        // Only btrfs has another number than its device.
        (other.filesystem.major == 0 || own.iter().any(|it| it.number == other.filesystem))
            && mounts::identify(other)
                .is_some_and(|found| found.devices.iter().any(|it| own.contains(it)))
    };
    let same_filesystem = |other: &&Mount| match wanted.filesystem.major {
        _ if !own.is_empty() => is_on_own(other),
        0 => (&other.fstype, &other.source) == (&wanted.fstype, &wanted.source),
        _ => other.filesystem == wanted.filesystem,
    };
    let relatives: Vec<&Mount> = table.iter().filter(same_filesystem).collect();

    // Two tmpfs with one name are still two filesystems.
    let shares = |it: &&&Mount| storage.is_some() || it.filesystem == wanted.filesystem;
    let within = |it: &&Mount| {
        let below = wanted.root.as_path().strip_prefix(it.root.as_path()).ok()?;
        Some(it.point.as_path().join(below))
    };
    let origin = relatives.iter().filter(shares).filter(|it| is_on_top(it)).find_map(within);
    let target = Pinned::open(wanted.point.as_path())?;
    if let Some(origin) = origin {
        return bind(&Pinned::open(&origin)?, &target, wanted);
    }
    let is_whole = wanted.root.as_path() == Path::new("/") || wanted.fstype.as_str() == "btrfs";
    ensure!(
        is_whole,
        "it was a bind of {} on {}, which is not mounted",
        wanted.root,
        wanted.source
    );
    let is_fuse = storage.as_ref().is_some_and(|it| it.kind == StorageKind::Fuse)
        || wanted.fstype.as_str() == "fuseblk";
    ensure!(!is_fuse, "its FUSE server has not mounted it, and only that can");
    ensure!(!wanted.needs_secret(), "its credentials are not known; mount it by hand");
    let image = image.filter(|_| own.is_empty());
    let source = image.map_or(source, |(file, _)| file);
    // The mount's own flags come last, so that its "ro" beats the filesystem's "rw".
    let options =
        [&wanted.filesystem_options, &wanted.options].into_iter().chain(image.map(|it| it.1));
    let options = options.map(Text::as_bytes).collect::<Vec<&[u8]>>().join(&b',');
    // From util-linux 2.39 on, a link at the very end of the target is not followed.
    let inside = target.path().join(".");
    let mut command = Command::new("mount");
    // The table has the options as the kernel takes them, and mount.cifs would ask for a password.
    command.args(matches!(wanted.fstype.as_str(), "cifs" | "smb3").then_some("--internal-only"));
    command.stdin(Stdio::null()).args(["--no-canonicalize", "-o"]).arg(OsStr::from_bytes(&options));
    command.arg("-t").arg(wanted.fstype.as_path()).arg("--source").arg(source.as_path());
    let done = command.arg("--target").arg(inside).output().context("running mount")?;
    ensure!(done.status.success(), "{}", Text::new(done.stderr.trim_ascii()));
    Ok(())
}

/// A client that has connected again makes a new device under the old name.
fn reconnected(
    device: &BlockDevice,
    storage: &Storage,
    providers: &[ProviderKind],
) -> Option<BlockDevice> {
    let uuid = storage.uuid.as_ref().filter(|_| providers.contains(&ProviderKind::Client))?;
    let found = tagged(&Text::new([b"UUID=", uuid.as_bytes()].concat())).ok()?;
    found.into_iter().find(|it| it.path == device.path)
}

fn bind(origin: &Pinned, target: &Pinned, wanted: &Mount) -> Result<()> {
    let none: Option<&str> = None;
    mount(Some(&origin.path()), &target.path(), none, MsFlags::MS_BIND, none)?;
    let top = Pinned::open(wanted.point.as_path())?;
    let file = |it: &Pinned| it.path().metadata().map(|it| (it.dev(), it.ino()));
    ensure!(file(&top)? == file(origin)?, "it has been moved meanwhile");
    let flag = |option: &str| match option {
        "ro" => MsFlags::MS_RDONLY,
        "nosuid" => MsFlags::MS_NOSUID,
        "nodev" => MsFlags::MS_NODEV,
        "noexec" => MsFlags::MS_NOEXEC,
        "noatime" => MsFlags::MS_NOATIME,
        "nodiratime" => MsFlags::MS_NODIRATIME,
        "relatime" => MsFlags::MS_RELATIME,
        "nosymfollow" => MsFlags::from_bits_retain(256),
        _ => MsFlags::empty(),
    };
    let flags: MsFlags = wanted.options.as_str().split(',').map(flag).collect();
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | flags;
    // Left as it is, the next attempt would take it for done, and it may be writable.
    let take_back = |_: &nix::Error| umount2(&top.path(), MntFlags::MNT_DETACH).unwrap_or(());
    Ok(mount(none, &top.path(), none, flags, none).inspect_err(take_back)?)
}

#[cfg(test)]
mod tests {
    use nix::sched::{CloneFlags, unshare};

    use super::*;

    /// In a mount namespace of its own, `user/disk` and `other/disk` are each a tmpfs.
    fn two_mounts() -> (tempfile::TempDir, UnmountStep) {
        unshare(CloneFlags::CLONE_NEWNS)
            .expect("THIS TEST CANNOT RUN without root; use `cargo xtask test`");
        let dir = tempfile::tempdir().unwrap();
        sh(
            &dir,
            "mount --make-rprivate /; for it in user other; do mkdir -p $it/disk; mount -t tmpfs $it $it/disk; done",
        );
        let table = mountinfo::read(mounts::OWN_TABLE).unwrap();
        let mount = table
            .into_iter()
            .find(|it| it.point.as_path() == dir.path().join("user/disk"))
            .unwrap();
        (dir, UnmountStep { mount, storage: None })
    }

    fn sh(dir: &tempfile::TempDir, script: &str) {
        assert!(
            Command::new("sh").args(["-ec", script]).current_dir(dir).status().unwrap().success(),
            "{script}"
        );
    }

    #[test]
    fn a_link_that_keeps_being_swapped_in_never_redirects_an_unmount() {
        let (dir, step) = two_mounts();
        sh(&dir, "ln -s other link");
        let busy = File::open(step.mount.point.as_path()).unwrap();
        let [user, link] = ["user", "link"].map(|it| dir.path().join(it));
        std::thread::scope(|scope| {
            let unmounting = scope.spawn(|| (0..5000).for_each(|_| drop(unmount_one(&step.mount))));
            while !unmounting.is_finished() {
                let (here, swap) = (rustix::fs::CWD, rustix::fs::RenameFlags::EXCHANGE);
                rustix::fs::renameat_with(here, &user, here, &link, swap).unwrap();
            }
        });
        drop(busy);
        sh(&dir, "umount other/disk; umount user/disk || umount link/disk");
    }

    #[test]
    fn a_run_puts_binds_back_with_their_flags_and_stops_at_the_first_that_fails() {
        let (dir, first) = two_mounts();
        sh(&dir, "mkdir a b c; for it in a b c; do mount --bind -o ro user/disk $it; done");
        let table = mountinfo::read(mounts::OWN_TABLE).unwrap();
        let own = table.into_iter().filter(|it| it.filesystem == first.mount.filesystem);
        let steps: Vec<UnmountStep> =
            own.map(|mount| UnmountStep { mount, storage: None }).collect();
        sh(&dir, "umount a b c user/disk; rmdir c");
        assert_eq!(remount_run(&steps, &[]).unwrap(), 3);
        sh(
            &dir,
            "touch user/disk/file; test -e b/file; test ! -w b; umount a b user/disk other/disk",
        );
    }

    #[test]
    fn a_mount_is_not_put_back_from_a_device_that_has_gone() {
        let (dir, step) = two_mounts();
        sh(&dir, "umount user/disk other/disk");
        let number = facts::device::DeviceNumber { major: 4095, minor: 1 };
        let device = BlockDevice { path: "/dev/removed".into(), number, ..BlockDevice::default() };
        let step = UnmountStep { storage: Some(Storage::raw(device)), ..step };
        let error = remount(&step, &[]).unwrap_err().to_string();
        assert_eq!(error, "/dev/removed is not the device that it was");
    }

    #[test]
    fn a_mount_is_not_put_back_through_a_link() {
        let (dir, step) = two_mounts();
        sh(&dir, "umount user/disk other/disk; rmdir user/disk; ln -s ../other/disk user/disk");
        assert!(remount(&step, &[]).unwrap_err().to_string().contains("symbolic link"));
        sh(&dir, "rm user/disk; mkdir user/disk");
        remount(&step, &[]).unwrap();
        sh(&dir, "! mountpoint -q other/disk && umount user/disk");
    }
}
