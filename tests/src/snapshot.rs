//! A booted guest, saved in the cache, from which a lone scenario starts in seconds.
//!
//! A snapshot is named by a hash of all that went into it, the program under test included, so it
//! cannot be stale. The first scenario after a change pays for one boot.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::guest::Blueprint;
use crate::image::Debian;
use crate::shell::output;

const STATE: &str = "state";
/// This many snapshots stay in the cache, and so does any that was used within [`IN_USE`].
const KEPT: usize = 3;
const IN_USE: Duration = Duration::from_secs(30 * 60);

pub struct Snapshot {
    dir: PathBuf,
}

impl Snapshot {
    pub fn cached(cache: &Path, blueprint: &Blueprint) -> Result<Self> {
        let all = std::path::absolute(cache.join("snapshots"))?;
        let dir = all.join(key(blueprint)?);
        fs::create_dir_all(&all)?;
        let _lock = crate::CACHE.lock();
        if !dir.exists() {
            let partial = dir.with_extension(std::process::id().to_string());
            take(blueprint, &partial)
                .with_context(|| format!("booting a guest in {}", partial.display()))?;
            // The rename fails if another run has saved the same snapshot meanwhile.
            if fs::rename(&partial, &dir).is_err() {
                fs::remove_dir_all(&partial)?;
            }
            prune(&all)?;
        }
        Ok(Self { dir })
    }

    pub fn state(&self) -> PathBuf {
        self.dir.join(STATE)
    }

    /// Gives a guest's directory the disks and the logs as they were when the snapshot was taken.
    pub fn copy_to(&self, dir: &Path) -> Result<()> {
        File::open(&self.dir)?.set_modified(SystemTime::now())?;
        output(
            Command::new("qemu-img")
                .args(["create", "-f", "qcow2", "-F", "raw", "-b"])
                .args([self.dir.join("root.img"), dir.join("root.img")]),
        )?;
        let files = ["data.img", "journal.json", "console.log"].map(|file| self.dir.join(file));
        output(Command::new("cp").arg("--sparse=always").args(files).arg(dir)).map(drop)
    }
}

fn take(blueprint: &Blueprint, dir: &Path) -> Result<()> {
    let mut guest = blueprint.boot(dir)?;
    guest.sh(warm_up(blueprint.image.debian))?;
    guest.qemu.save(STATE)
}

/// What the guest runs before it is saved, so that no scenario has to wait for it.
fn warm_up(debian: Debian) -> &'static str {
    match debian {
        Debian::Twelve | Debian::Arm64 => {
            "systemctl is-system-running --wait || true; udevadm settle; sync"
        }
        Debian::Thirteen | Debian::ThirteenWithWorkloads => {
            "modprobe -a loop fuse xfs btrfs vfat nls_cp437 nls_ascii nls_utf8 dm-crypt xts \
                 dm-thin-pool dm-multipath dm-service-time raid1 bcache virtio_scsi sd_mod sg \
                 nvme nvme-tcp nvmet-tcp
             # Under emulation each rule slows every event. Those of sg3 only warn here, and the
             # others are not about storage.
             cd /usr/lib/udev/rules.d
             for rules in *sg3* 50-firmware* 60-{autosuspend,cdrom,dmi,drm,evdev,fido,infiniband}* \
                 60-{input,sensor,serial,persistent-{alsa,input,storage-mtd,storage-tape,v4l}}* \
                 70-{camera,joystick,memory,mouse,power,touchpad,uaccess}* {65,71,73,75,78,81}-* \
                 80-{debian,net}* 90-iocost*; do ln -s /dev/null /etc/udev/rules.d/$rules; done
             udevadm control --reload --children-max 2
             systemctl mask mdmonitor mdcheck_{start,continue}.timer mdmonitor-oneshot.timer
             systemctl is-system-running --wait || true; udevadm settle; sync"
        }
    }
}

fn key(blueprint: &Blueprint) -> Result<String> {
    let mut hash = Sha256::new();
    hash.update(output(Command::new("qemu-system-x86_64").arg("--version"))?);
    // The kernel's path, which is among the arguments, has the hash of the image's recipe in it.
    hash.update(blueprint.machine.hardware().join(" "));
    hash.update(blueprint.units.join(" "));
    hash.update(warm_up(blueprint.image.debian));
    // The lab's own unoptimised hash would take seconds over the program.
    let sums = output(Command::new("sha256sum").args(blueprint.files.iter().map(|it| &it.from)))?;
    for (line, file) in sums.lines().zip(&blueprint.files) {
        hash.update(format!("{line:.64} {}", file.to));
    }
    Ok(format!("{:.16x}", hash.finalize()))
}

fn prune(all: &Path) -> Result<()> {
    let age = |entry: fs::DirEntry| {
        Some((entry.metadata().ok()?.modified().ok()?.elapsed().ok()?, entry.path()))
    };
    let mut snapshots: Vec<_> = fs::read_dir(all)?.flatten().filter_map(age).collect();
    snapshots.sort();
    for (_, dir) in snapshots.iter().skip(KEPT).filter(|(age, _)| *age > IN_USE) {
        fs::remove_dir_all(dir).with_context(|| format!("removing {}", dir.display()))?;
    }
    Ok(())
}
