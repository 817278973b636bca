//! Accounts for every opener of every way to a volume, by the kernel's own counts.
//!
//! A scan of /proc can miss a holder, so no proof rests on one. docs/holders.md states what the
//! counts are assumed to mean.

use std::cell::OnceCell;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use facts::device::{BlockDevice, DeviceNumber};
use facts::disk::Disk;
use facts::text::Text;

use crate::disks::layers::{self, Loops};
use crate::disks::{generic, identity};
use crate::ebpf::KernelReader;
use crate::{devices, procfs};

pub const NO_PROBE: &str = "without the opener probe, other openers cannot be ruled out";

/// These keep the members of a mapping open to watch them, and write no data.
pub const MONITORS: [&str; 2] = ["multipathd", "mdmon"];

/// The counts are read one after the other, so they have to add up this many times in a row.
const PASSES: u32 = 3;

/// The devices through which someone could reach a volume.
pub struct Ways {
    /// Nothing but the proof or its fence may have these open.
    pub own: Vec<BlockDevice>,
    /// These may be open for the layers above them: what the volume lies on, and the same parts
    /// of its disks by their other paths.
    pub lower: Vec<BlockDevice>,
    /// Those of them that are reached by another path than the volume's.
    twins: Vec<BlockDevice>,
}

impl Ways {
    pub fn to(own: Vec<BlockDevice>, disks: &[Disk]) -> Self {
        let mut lower = layers::downwards(&own);
        let on_disk =
            |it: &&BlockDevice| disks.iter().any(|disk| disk.paths.len() > 1 && disk.has(it));
        let instances = |it: &BlockDevice| identity::instances(&identity::describe(it), disks);
        let mut twins: Vec<BlockDevice> = Vec::new();
        for twin in lower.iter().filter(on_disk).flat_map(instances) {
            if !lower.contains(&twin) && !twins.contains(&twin) {
                twins.push(twin);
            }
        }
        lower.retain(|device| !own.contains(device));
        lower.extend(twins.iter().cloned());
        Self { own, lower, twins }
    }

    pub fn all(&self) -> impl Iterator<Item = &BlockDevice> {
        self.own.iter().chain(&self.lower)
    }

    pub fn generic_nodes(&self) -> Vec<generic::GenericNode> {
        self.all().flat_map(generic::nodes).collect()
    }

    /// A node that has an opener that cannot be accounted for, and has not lost it within
    /// `timeout`. `ours` has a device for each open by the proof or by a fence.
    pub fn find_opener(
        &self,
        ours: &[DeviceNumber],
        reader: KernelReader,
        timeout: Duration,
    ) -> Result<Option<Text>> {
        if let Some(export) = self.all().find_map(generic::passthrough_export) {
            return Ok(Some(export));
        }
        // Only a lower device can have a loop device on it that is accounted for.
        let has_loop = !self.lower.is_empty()
            && self.all().any(|it| it.path.as_str().starts_with("/dev/loop"));
        let loops = if has_loop { Loops::read() } else { Loops::default() };
        let nodes = self.generic_nodes();
        let count = Count { ways: self, ours, reader, loops, monitored: OnceCell::new() };
        let (give_up, mut clean) = (Instant::now() + timeout, 0);
        while clean < PASSES {
            match count.pass(&nodes)? {
                None => clean += 1,
                Some(node) if Instant::now() >= give_up => return Ok(Some(node)),
                Some(_) => {
                    clean = 0;
                    std::thread::sleep(Duration::from_millis(5));
                }
            }
        }
        Ok(None)
    }
}

/// Fails unless each member of a stack is open only for the layers above it.
pub fn ensure_idle(members: &[BlockDevice], reader: Option<KernelReader>) -> Result<()> {
    let lower = members.iter().filter(|it| identity::is_present(it)).cloned().collect();
    let ways = Ways { own: Vec::new(), lower, twins: Vec::new() };
    let opened = ways.find_opener(&[], reader.context(NO_PROBE)?, Duration::from_secs(1))?;
    ensure!(opened.is_none(), "{} is in use, so nothing was closed", opened.unwrap_or_default());
    Ok(())
}

struct Count<'a> {
    ways: &'a Ways,
    ours: &'a [DeviceNumber],
    reader: KernelReader,
    loops: Loops,
    /// What the monitors have open. It is read only if a count is too high without it.
    monitored: OnceCell<Vec<DeviceNumber>>,
}

impl Count<'_> {
    fn pass(&self, nodes: &[generic::GenericNode]) -> Result<Option<Text>> {
        for device in self.ways.all() {
            if !self.adds_up(device)? {
                return Ok(Some(device.path.clone()));
            }
        }
        for node in nodes {
            let openers = self.reader.character_openers(&node.path, node.number);
            if openers.with_context(|| format!("counting the openers of {}", node.path))? > 0 {
                return Ok(Some(node.path.clone()));
            }
        }
        Ok(None)
    }

    fn adds_up(&self, device: &BlockDevice) -> Result<bool> {
        let is_lower = !self.ways.own.contains(device);
        let partitions = if is_lower { devices::partitions(device) } else { Vec::new() };
        let shares = || -> Result<Vec<u32>> {
            partitions
                .iter()
                .map(|it| Ok(self.reader.share_of_partition(self.openers(it)?)))
                .collect()
        };
        // A partition that is opened or closed meanwhile could otherwise hide an opener of its disk.
        let (before, openers, after) = (shares()?, self.openers(device)?, shares()?);
        let ours = self.ours.iter().filter(|it| **it == device.number).count();
        let layers = if is_lower { self.layers_on(device) } else { 0 };
        let known = (ours + layers) as u32 + before.iter().sum::<u32>();
        let is_monitored = || self.monitored.get_or_init(monitored).contains(&device.number);
        Ok(before == after && (openers == known || openers == known + 1 && is_monitored()))
    }

    /// Each mapping has the device open once. A bcache cache is open once for all that it serves,
    /// and DRBD opens a device again if its metadata is there too.
    fn layers_on(&self, device: &BlockDevice) -> usize {
        let mut stacked = devices::stacked_on(device);
        if self.ways.twins.contains(device) {
            // What is mapped from another path may be these very bytes.
            stacked.retain(|it| self.ways.all().any(|way| way == it));
        }
        let is_cache = devices::sysfs(device.number).join("bcache/set").exists();
        let has_metadata = |it: &&BlockDevice| {
            it.path.as_str().starts_with("/dev/drbd") && devices::stacked_under(it).len() == 1
        };
        let mappings = stacked.len() + stacked.iter().filter(has_metadata).count();
        let is_way = |it: &&BlockDevice| self.ways.all().any(|way| way == *it);
        let (ours, others): (Vec<_>, Vec<_>) = self.loops.on(device).partition(is_way);
        let is_apart = |other: &&&BlockDevice| {
            !ours.is_empty() && !ours.iter().any(|own| layers::loops_overlap(own, other))
        };
        (if is_cache { 1 } else { mappings }) + ours.len() + others.iter().filter(is_apart).count()
    }

    fn openers(&self, device: &BlockDevice) -> Result<u32> {
        self.reader
            .openers(device)
            .with_context(|| format!("counting the openers of {}", device.path))
    }
}

fn monitored() -> Vec<DeviceNumber> {
    let pids = procfs::pids(Path::new("/proc")).unwrap_or_default();
    let monitors = pids.into_iter().filter(|pid| procfs::is_roots_and_named(*pid, &MONITORS));
    monitors.flat_map(super::references::open_devices).collect()
}
