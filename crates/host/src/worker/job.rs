//! What a worker can be asked to do, and how long each may take.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use facts::disk::Disk;
use facts::process::ProcessId;
use facts::text::Text;
use model::provider::ProviderKind;
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, MountCopy, Storage};
use model::storage::stack::{Mapping, Stack};
use model::storage::unmount_order::UnmountStep;
use model::task::Epoch;
use model::traffic::DoneEndpoint;
use model::unit::Export;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use crate::disks::{mappings, stack, uuids};
use crate::ebpf::KernelReader;
use crate::{connections, copies, fence, inspect, kubelet, mounting, network, nfs_exports};

#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    Survey(Vec<Subject>, Option<KernelReader>),
    /// Of volumes that a proof has found held.
    Holders(Vec<Subject>, Option<KernelReader>),
    FindRemoved(Vec<(Subject, Epoch)>),
    Identify(Box<Subject>),
    Audit(Box<Subject>),
    Claims(BTreeSet<Text>),
    DetachLoop(Text, Box<Storage>),
    Prove {
        subject: Box<Subject>,
        reader: Option<KernelReader>,
        fence: bool,
    },
    Unfence(ProcessId),
    ListDisks,
    Stacks(Vec<Storage>),
    CloseMappings {
        stack: Stack,
        reader: Option<KernelReader>,
        stop_phase: bool,
    },
    OpenMappings(Vec<Mapping>, Vec<Disk>),
    /// Which of these storage servers cannot be reached.
    Reach(Vec<IpAddr>),
    /// The allocation of each container that is one of Nomad's tasks.
    TaskContainers,
    /// Where these processes listen.
    Endpoints(Vec<ProcessId>),
    Connections(Vec<ProcessId>, Option<DoneEndpoint>),
    /// The devices that have a tag such as `UUID=...`.
    Find(Text),
    Unmount(Vec<UnmountStep>, Option<KernelReader>),
    Remount(Box<UnmountStep>, Vec<ProviderKind>),
    /// As many of them in turn as can be done. Returns how many that was.
    RemountRun(Vec<UnmountStep>, Vec<ProviderKind>),
    FindCopies(Box<Subject>),
    UnmountCopies(Vec<MountCopy>),
    RestoreCopy(Box<MountCopy>),
    Diagnose(Vec<Subject>, Vec<Mount>, Option<KernelReader>),
    WithdrawExports(Vec<Export>),
    RestoreExports(Vec<Export>),
    /// A path with its symbolic links resolved.
    Resolve(Text),
    /// A notice for the console and for everyone logged in.
    Wall(String),
}

impl Job {
    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(match self {
            // Writing back a large cache takes minutes, and killing the worker does not end it.
            Self::Unmount(..)
            | Self::UnmountCopies(_)
            | Self::Remount(..)
            | Self::RemountRun(..) => 300,
            Self::FindCopies(_) | Self::RestoreCopy(_) | Self::Diagnose(..) => 30,
            Self::WithdrawExports(_) | Self::RestoreExports(_) => 60,
            Self::CloseMappings { .. } | Self::OpenMappings(..) => 120,
            Self::ListDisks | Self::Stacks(_) => 30,
            Self::Holders(..) | Self::FindRemoved(_) => 30,
            Self::Survey(..) | Self::Identify(_) | Self::Audit(_) | Self::Prove { .. } => 30,
            Self::Unfence(_) | Self::Reach(_) | Self::Find(_) => 30,
            Self::Claims(_) | Self::DetachLoop(..) => 30,
            Self::TaskContainers | Self::Endpoints(_) | Self::Connections(..) => 30,
            Self::Resolve(_) | Self::Wall(_) => 5,
        })
    }

    /// Whether it is done once for each volume, and leaves nothing behind in its worker. A fence is
    /// its worker's child until that has exited.
    pub(super) fn spares_its_worker(&self) -> bool {
        matches!(
            self,
            Self::Identify(_)
                | Self::Stacks(_)
                | Self::Unmount(..)
                | Self::Prove { fence: false, .. }
        )
    }

    pub(super) fn perform(self) -> Result<Value> {
        Ok(match self {
            Self::Survey(subjects, reader) => to_value(inspect::survey(&subjects, reader)?)?,
            Self::Holders(subjects, reader) => {
                to_value(inspect::holders_of_held(&subjects, reader)?)?
            }
            Self::FindRemoved(mut volumes) => {
                volumes.retain(|(subject, _)| inspect::is_removed(subject));
                to_value(Vec::from_iter(
                    volumes.into_iter().map(|(it, epoch)| (it.storage.id, epoch)),
                ))?
            }
            Self::Identify(subject) => to_value(inspect::identify(&subject)?)?,
            Self::Claims(csi_metadata) => to_value(kubelet::claims(&csi_metadata)?)?,
            Self::DetachLoop(path, on) => to_value(kubelet::detach_loop(&path, &on)?)?,
            Self::Audit(subject) => to_value(inspect::audit(&subject)?)?,
            Self::Prove { subject, reader, fence } => {
                to_value(inspect::prove(&subject, reader, fence))?
            }
            Self::Unfence(process) => to_value(fence::lower(process)?)?,
            Self::Reach(peers) => to_value(network::unreachable(&peers)?)?,
            Self::TaskContainers => to_value(inspect::task_containers()?)?,
            Self::Endpoints(processes) => to_value(connections::endpoints(&processes)?)?,
            Self::Connections(processes, done_endpoint) => {
                to_value(connections::sample(&processes, done_endpoint.as_ref())?)?
            }
            Self::Find(tag) => to_value(inspect::tagged(&tag)?)?,
            Self::ListDisks => to_value(uuids::attached())?,
            Self::Stacks(volumes) => to_value(stack::stacks(&volumes))?,
            Self::CloseMappings { stack, reader, stop_phase } => {
                to_value(mappings::close(&stack, reader, stop_phase))?
            }
            Self::OpenMappings(closed, disks) => to_value(mappings::open(&closed, &disks)?)?,
            Self::Unmount(steps, reader) => to_value(mounting::unmount(&steps, reader))?,
            Self::Remount(step, providers) => to_value(mounting::remount(&step, &providers)?)?,
            Self::RemountRun(steps, providers) => {
                to_value(mounting::remount_run(&steps, &providers)?)?
            }
            Self::FindCopies(subject) => to_value(inspect::copies(&subject)?)?,
            Self::UnmountCopies(found) => to_value(copies::unmount(&found))?,
            Self::RestoreCopy(copy) => to_value(copies::restore(&copy)?)?,
            Self::Diagnose(subjects, unmounted, reader) => {
                to_value(inspect::diagnose(&subjects, unmounted, reader)?)?
            }
            Self::WithdrawExports(exports) => to_value(nfs_exports::withdraw(&exports)?)?,
            Self::RestoreExports(exports) => to_value(nfs_exports::restore(&exports)?)?,
            Self::Resolve(path) => to_value(Text::from(Path::canonicalize(path.as_path())?))?,
            Self::Wall(notice) => to_value(crate::wall::broadcast(&notice)?)?,
        })
    }
}
