//! Reads what the probes send: events, the count of those lost, and log lines.

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{MapData, PerCpuArray, RingBuf};
use aya_log::EbpfLogger;
use facts::device::DeviceNumber;
use facts::process::{Pid, ProcessId};
use facts::text::Text;
use model::process::Change;
use model::time::BootTime;
use tokio::io::Interest;

use super::layout::{Event, kind};
use crate::procfs::ticks;
use crate::readiness::Readiness;

/// More than the ring holds, so that only a producer that outruns us can reach it.
const BATCH: usize = 32_768;

pub enum Signal {
    Process(ProcessId, Change),
    SuperblockEnded(DeviceNumber, BootTime),
    MountEvent { filesystem: DeviceNumber, at: BootTime, by: Pid, lazy_unmount: bool },
}

pub struct Ring {
    events: RingBuf<MapData>,
    readiness: Readiness,
    lost: PerCpuArray<MapData, u64>,
    /// The last batch ended before the ring did.
    behind: bool,
}

impl Ring {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        // aya-log writes to the `log` crate, which the tracing subscriber takes in.
        let mut logger = EbpfLogger::init(ebpf)?;
        let lines = Readiness::new(&logger, Interest::READABLE)?;
        tokio::spawn(async move {
            loop {
                lines.wait().await;
                logger.flush();
            }
        });
        let mut map = |name: &str| ebpf.take_map(name).with_context(|| format!("no map {name}"));
        let events: RingBuf<MapData> = map("EVENTS")?.try_into()?;
        let readiness = Readiness::new(&events, Interest::READABLE)?;
        Ok(Self { events, readiness, lost: map("LOST")?.try_into()?, behind: false })
    }

    pub async fn readable(&mut self) {
        if self.behind {
            return tokio::task::yield_now().await;
        }
        self.readiness.wait().await;
    }

    /// Hands over what is waiting. Returns whether that was all of it.
    pub fn drain(&mut self, mut each: impl FnMut(Signal)) -> bool {
        let ring = &mut self.events;
        self.behind = (0..BATCH).all(|_| {
            let Some(item) = ring.next() else { return false };
            if let Some(signal) = bytemuck::try_pod_read_unaligned(&item).ok().and_then(decode) {
                each(signal);
            }
            true
        });
        !self.behind
    }

    /// How many events have been lost since the probes were loaded.
    pub fn lost(&self) -> u64 {
        self.lost.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum())
    }
}

fn decode(event: Event) -> Option<Signal> {
    let name = || Text::new(event.name.split(|byte| *byte == 0).next().unwrap_or_default());
    let filesystem = DeviceNumber { major: event.subject >> 20, minor: event.subject & 0xf_ffff };
    let at = BootTime(event.time);
    let change = match event.kind {
        kind::FORK | kind::FORK_INTO_CGROUP => Change::Forked {
            parent: Pid(event.parent),
            creator: Pid(event.creator),
            name: name(),
            into_cgroup: event.kind == kind::FORK_INTO_CGROUP,
        },
        kind::EXEC => Change::Executed { name: name() },
        kind::RENAME => Change::Renamed { name: name() },
        kind::MOVE => Change::Moved,
        kind::EXIT => Change::Exited,
        kind::SUPERBLOCK_END => return Some(Signal::SuperblockEnded(filesystem, at)),
        kind::MOUNT | kind::LAZY_UNMOUNT => {
            let lazy_unmount = event.kind == kind::LAZY_UNMOUNT;
            return Some(Signal::MountEvent {
                filesystem,
                at,
                by: Pid(event.creator),
                lazy_unmount,
            });
        }
        _ => return None,
    };
    Some(Signal::Process(ProcessId { pid: Pid(event.subject), started: ticks(event.time) }, change))
}
