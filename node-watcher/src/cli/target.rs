//! Works out what an operator means by a device, a tag, a mount point or a volume id.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use facts::device::BlockDevice;
use facts::text::Text;
use facts::verdict::Verdict;
use facts::volume::{StorageKind, VolumeReport};
use host::disks::layers;
use host::worker::{Job, run_blocking};
use host::{devices, mounts};
use model::storage::mounts::{MountTable, Storage};

use super::client::Client;

const TAGS: [&str; 4] = ["UUID=", "LABEL=", "PARTUUID=", "PARTLABEL="];

#[derive(Default)]
pub struct Target {
    /// The mount point, if it was given as one.
    pub point: Option<Text>,
    /// What it is made of, where that can be seen without a daemon.
    pub storage: Option<Storage>,
    /// Where it, or a part of it, is mounted now.
    pub mounted_at: Vec<Text>,
    /// The daemon's volumes that it is, was, or contains.
    pub volumes: Vec<VolumeReport>,
}

impl Target {
    /// `seen` is what it was made of a moment ago, for a mount point that has been unmounted since.
    pub fn resolve(name: &Text, client: &Client, seen: Option<&Storage>) -> Result<Self> {
        let known = client.status().map(|status| status.volumes).unwrap_or_default();
        if let Some(volume) = known.iter().find(|volume| volume.id.0 == *name) {
            let mounted = volume.verdict == Verdict::Mounted;
            let mounted_at = if mounted { volume.mount_points.clone() } else { Vec::new() };
            return Ok(Self { mounted_at, volumes: vec![volume.clone()], ..Self::default() });
        }
        // Each time that it was attached is a volume of its own here, and all have to be gone.
        let claimed =
            known.iter().filter(|volume| volume.claims.iter().any(|it| it.is_called(name)));
        let volumes: Vec<VolumeReport> = claimed.cloned().collect();
        if !volumes.is_empty() {
            let mounted = volumes.iter().filter(|volume| volume.verdict == Verdict::Mounted);
            let mounted_at = mounted.flat_map(|volume| volume.mount_points.clone()).collect();
            return Ok(Self { mounted_at, volumes, ..Self::default() });
        }
        // The caller's own table counts too: it may be a container's.
        let own = mounts::read(Path::new(mounts::OWN_TABLE)).context("reading the mount table")?;
        let tables = [mounts::read(Path::new("/proc/1/mountinfo")).unwrap_or_default(), own];
        if TAGS.iter().any(|tag| name.as_bytes().starts_with(tag.as_bytes())) {
            // Clones share a tag, and so do a btrfs's devices. It is free only if they all are.
            let found: Vec<BlockDevice> = run_blocking(Job::Find(name.clone()))?;
            let Some(first) = found.first().cloned() else {
                // Its mapping may have been closed.
                let uuid = name.as_bytes().strip_prefix(b"UUID=").map(Text::new);
                let is_it = |it: &VolumeReport| {
                    uuid.is_some() && it.uuid == uuid && it.verdict != Verdict::Mounted
                };
                let volumes: Vec<VolumeReport> = known.into_iter().filter(is_it).collect();
                ensure!(!volumes.is_empty(), "no device that can be read has that tag");
                return Ok(Self { volumes, ..Self::default() });
            };
            return Ok(Self::of(
                Storage { devices: found, ..Storage::raw(first) },
                &known,
                &tables,
            ));
        }

        // The path as given is tried first, because following it could hang on a dead mount.
        let given: Text =
            std::path::absolute(name.as_path())?.components().collect::<PathBuf>().into();
        if let Some(target) = Self::mount_point(&given, &known, &tables) {
            return Ok(target);
        }
        let resolved = run_blocking::<Text>(Job::Resolve(given.clone()));
        let path = resolved.as_ref().unwrap_or(&given);
        if let Some(target) = Self::mount_point(path, &known, &tables) {
            return Ok(target);
        }
        if let Some(device) =
            devices::by_node(path.as_path()).or_else(|| devices::by_mapper_path(path))
        {
            return Ok(Self::of(Storage::raw(device), &known, &tables));
        }
        let was_there = |it: &VolumeReport| {
            let devices = it.devices.iter().map(|device| &device.path);
            it.mount_points
                .iter()
                .chain(&it.former_mount_points)
                .chain(devices)
                .chain(&it.aliases)
                .any(|it| it == path)
        };
        let volumes: Vec<VolumeReport> = known.iter().filter(|it| was_there(it)).cloned().collect();
        if !volumes.is_empty() {
            return Ok(Self { point: Some(path.clone()), volumes, ..Self::default() });
        }
        if let Some(storage) = seen {
            return Ok(Self::of(storage.clone(), &known, &tables));
        }
        ensure!(
            resolved.is_err(),
            "nothing is mounted there, and no earlier mount there is on record; name the device instead"
        );
        bail!(
            "it is no volume id, and as a path: {}",
            resolved.err().map(facts::text::one_line).unwrap_or_default()
        )
    }

    fn mount_point(path: &Text, known: &[VolumeReport], tables: &[MountTable]) -> Option<Self> {
        let mount = tables.iter().flat_map(|table| &table.mounts).rfind(|it| it.point == *path)?;
        let storage = mounts::identify(mount);
        // Only the daemon knows the id of a volume whose device has vanished.
        let same = |it: &&VolumeReport| match &storage {
            Some(storage) if storage.devices.is_empty() && storage.kind == StorageKind::Block => {
                it.verdict == Verdict::Mounted
                    && it.source == mount.source
                    && it.mount_points.contains(path)
            }
            storage => storage.as_ref().is_some_and(|storage| storage.id == it.id),
        };
        let volumes = known.iter().filter(same).cloned().collect();
        Some(Self { point: Some(path.clone()), storage, mounted_at: vec![path.clone()], volumes })
    }

    fn of(storage: Storage, known: &[VolumeReport], tables: &[MountTable]) -> Self {
        let own: Vec<BlockDevice> = storage.devices.iter().map(devices::or_its_map).collect();
        let parts = layers::closure(&own, devices::partitions);
        let overlaps = |others: &[BlockDevice]| others.iter().any(|device| parts.contains(device));
        let mut mounted_at = Vec::new();
        for table in tables {
            for found in
                table.storage.iter().filter(|it| it.id == storage.id || overlaps(&it.devices))
            {
                let mounts =
                    table.mounts.iter().filter(|mount| Some(mount.filesystem) == found.filesystem);
                mounted_at.extend(mounts.map(|mount| mount.point.clone()));
            }
        }
        mounted_at.sort();
        mounted_at.dedup();
        // A path that has no multipath map any more is a device of the volume that stands for its disk.
        let is_in = |it: &&VolumeReport| {
            overlaps(&it.devices) || it.devices.iter().any(|on| storage.devices.contains(on))
        };
        let volumes = known.iter().filter(is_in).cloned().collect();
        Self { point: None, storage: Some(storage), mounted_at, volumes }
    }

    /// The daemon's volumes whose verdicts are the target's. A partition's is not its disk's.
    pub fn covering_volumes(&self) -> Vec<&VolumeReport> {
        let devices = self.storage.iter().flat_map(|storage| &storage.devices);
        let covers = |volume: &&VolumeReport| devices.clone().all(|it| volume.devices.contains(it));
        self.volumes.iter().filter(covers).collect()
    }
}

pub fn parser() -> impl TypedValueParser<Value = Text> {
    OsStringValueParser::new().try_map(|given: OsString| match given.is_empty() {
        true => Err("it is empty"),
        false => Ok(Text::new(given.as_encoded_bytes())),
    })
}
