//! The order in which a volume's mounts come down.

use std::collections::BTreeMap;

use facts::device::DeviceNumber;
use facts::text::Text;
use facts::volume::{Role, VolumeId};
use serde::{Deserialize, Serialize};

use super::inventory::Volumes;
use super::mounts::{Mount, MountId, Storage};
use super::overlays::Overlays;
use super::volume::Volume;

/// A mount to take down, with enough about it to put it back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnmountStep {
    pub mount: Mount,
    /// The volume that it is a mount of. None for anything else that is mounted inside one.
    pub storage: Option<Storage>,
}

#[derive(Debug, Default)]
pub(crate) struct UnmountOrder {
    /// What can be unmounted now, innermost first.
    pub steps: Vec<UnmountStep>,
    /// Every mount that is the volume's or rides on it, ready or not.
    pub mounts: Vec<MountId>,
    /// Other managed volumes inside it. Each goes when its own workloads have stopped.
    pub inner: Vec<Text>,
    pub inner_volumes: Vec<VolumeId>,
    /// Volumes inside it that a drain must leave alone.
    pub staying: Vec<Text>,
}

/// The mount table as a tree.
pub(crate) struct MountTree<'a> {
    children: BTreeMap<MountId, Vec<&'a Mount>>,
    mounts: BTreeMap<DeviceNumber, Vec<&'a Mount>>,
    volumes: BTreeMap<DeviceNumber, (&'a Volume, Role)>,
    overlays: Overlays,
    all: &'a [Mount],
}

impl<'a> MountTree<'a> {
    pub fn new(volumes: &'a Volumes, role: impl Fn(&Volume) -> Role) -> Self {
        let mounted = volumes.iter().filter(|volume| volume.is_mounted());
        let mut tree = Self {
            children: BTreeMap::new(),
            overlays: Overlays::of(volumes.mounts.iter()),
            mounts: BTreeMap::new(),
            all: &volumes.mounts,
            volumes: mounted
                .filter_map(|it| Some((it.storage.filesystem?, (it, role(it)))))
                .collect(),
        };
        for mount in &volumes.mounts {
            tree.mounts.entry(mount.filesystem).or_default().push(mount);
            if mount.parent != mount.id {
                tree.children.entry(mount.parent).or_default().push(mount);
            }
        }
        tree
    }

    pub fn unmount_order(&self, volume: &Volume) -> UnmountOrder {
        let mut plan = UnmountOrder::default();
        let filesystem = volume.storage.filesystem.filter(|_| volume.is_mounted());
        let own = filesystem.and_then(|filesystem| self.mounts.get(&filesystem));
        // Each mount is visited once, and is ready when all that is mounted on it is.
        let mut ready: BTreeMap<MountId, bool> = BTreeMap::new();
        let mut stack: Vec<(&Mount, bool)> =
            own.into_iter().flatten().map(|mount| (*mount, false)).collect();
        if volume.is_mounted() && filesystem.is_none() {
            let nodes = self.all.iter().filter(|mount| volume.points.contains(&mount.point));
            plan.steps = nodes.map(|it| UnmountStep { mount: it.clone(), storage: None }).collect();
            return plan;
        }
        // An overlay keeps its layers alive wherever it is mounted.
        let points = if volume.is_mounted() { &volume.points[..] } else { &[] };
        let overlays = self.overlays.below(points).into_iter().map(|at| &self.all[at]);
        stack.extend(overlays.filter(|it| it.point.as_bytes() != b"/").map(|mount| (mount, false)));
        while let Some((mount, entered)) = stack.pop() {
            let children = self.children.get(&mount.id).map_or(&[][..], Vec::as_slice);
            let is_own = Some(mount.filesystem) == filesystem;
            if entered {
                plan.mounts.push(mount.id);
                if children.iter().all(|child| ready.get(&child.id) == Some(&true)) {
                    ready.insert(mount.id, true);
                    let storage = is_own.then(|| volume.storage.clone());
                    plan.steps.push(UnmountStep { mount: mount.clone(), storage });
                }
                continue;
            }
            if ready.contains_key(&mount.id) {
                continue;
            }
            ready.insert(mount.id, false);
            match self.volumes.get(&mount.filesystem).filter(|_| !is_own) {
                Some((other, Role::Managed)) => {
                    plan.inner.push(mount.point.clone());
                    plan.inner_volumes.push(other.storage.id.clone());
                }
                // A bind of a filesystem that stays mounted elsewhere can go like a tmpfs.
                Some((other, _)) if *other.name() == mount.point => {
                    plan.staying.push(mount.point.clone());
                }
                _ => {
                    stack.push((mount, true));
                    stack.extend(children.iter().map(|child| (*child, false)));
                }
            }
        }
        plan
    }
}
