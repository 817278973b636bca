//! Runs what can block in the kernel in a child process, under a deadline.
//!
//! A thread that is stuck in the kernel would keep the daemon from exiting, and so from being
//! replaced. A child can be abandoned. It is this same program, and inherits no descriptors.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use facts::disk::Disk;
use facts::process::ProcessId;
use facts::text::{Text, one_line};
use model::provider::ProviderKind;
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, MountCopy, Storage};
use model::storage::stack::{Mapping, Stack};
use model::storage::unmount_order::UnmountStep;
use model::task::Epoch;
use model::time::spoken;
use model::traffic::DoneEndpoint;
use model::unit::Export;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::disks::{mappings, stack, uuids};
use crate::ebpf::KernelReader;
use crate::{connections, copies, fence, inspect, kubelet, mounting, network, nfs_exports};

/// Stuck workers count against this until the kernel lets them go.
const MOST_WORKERS: usize = 32;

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
    RemountRun(Vec<UnmountStep>),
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
    fn timeout(&self) -> Duration {
        Duration::from_secs(match self {
            // Writing back a large cache takes minutes, and killing the worker does not end it.
            Self::Unmount(..)
            | Self::UnmountCopies(_)
            | Self::Remount(..)
            | Self::RemountRun(_) => 300,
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

    fn perform(self) -> Result<Value> {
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
            Self::Identify(subject) => to_value(inspect::learn(&subject))?,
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
            Self::RemountRun(steps) => to_value(mounting::remount_run(&steps)?)?,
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

/// The worker's side: one job from standard input, its result to standard output.
pub fn serve() -> Result<()> {
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?;
    // Started as /proc/self/exe, it would show in `ps` as "exe".
    nix::sys::prctl::set_name(c"node-watcher")?;
    let mut job = Vec::new();
    std::io::stdin().read_to_end(&mut job)?;
    let result = serde_json::from_slice::<Job>(&job)?.perform().map_err(one_line);
    Ok(std::io::stdout().write_all(&serde_json::to_vec(&result)?)?)
}

/// For a verb, which has no event loop.
pub fn run_blocking<T: DeserializeOwned>(job: Job) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(Workers::default().run(job))
}

#[derive(Clone)]
pub struct Workers {
    places: Arc<Semaphore>,
    /// How many have been started.
    started: Arc<AtomicU64>,
}

impl Default for Workers {
    fn default() -> Self {
        Self { places: Arc::new(Semaphore::new(MOST_WORKERS)), started: Arc::default() }
    }
}

impl Workers {
    pub async fn run<T: DeserializeOwned>(&self, job: Job) -> Result<T> {
        let timeout = job.timeout();
        let late = || anyhow!("the kernel gave no answer in {}", spoken(timeout));
        let permit = self.place(timeout).await.ok_or_else(late)?;
        tokio::time::timeout(timeout, Self::ask(&job, permit)).await.map_err(|_| late())?
    }

    /// A long queue that moves is no fault. None means that no worker has ended for `timeout`.
    async fn place(&self, timeout: Duration) -> Option<OwnedSemaphorePermit> {
        let mut permit = std::pin::pin!(self.places.clone().acquire_owned());
        loop {
            let before = self.started.load(Ordering::Relaxed);
            match tokio::time::timeout(timeout, &mut permit).await {
                Ok(permit) => {
                    self.started.fetch_add(1, Ordering::Relaxed);
                    return permit.ok();
                }
                Err(_) if self.started.load(Ordering::Relaxed) == before => return None,
                Err(_) => {}
            }
        }
    }

    async fn ask<T: DeserializeOwned>(job: &Job, permit: OwnedSemaphorePermit) -> Result<T> {
        // This path leads to the running program even after an upgrade has replaced the file.
        let mut child = Command::new("/proc/self/exe")
            .arg0("node-watcher")
            .arg("worker")
            .current_dir("/")
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context("starting a worker")?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let _running = Running(Some((child, permit)));
        let (mut input, mut output) = pipes.context("a worker has no pipes")?;
        input.write_all(&serde_json::to_vec(job)?).await?;
        drop(input);
        let mut answer = Vec::new();
        output.read_to_end(&mut answer).await?;
        ensure!(!answer.is_empty(), "a worker died without an answer");
        serde_json::from_slice::<Result<T, String>>(&answer)?.map_err(anyhow::Error::msg)
    }
}

/// Kills a worker that is no longer waited for, and keeps its place taken until it has exited.
struct Running(Option<(Child, OwnedSemaphorePermit)>);

impl Drop for Running {
    fn drop(&mut self) {
        let Some((mut child, permit)) = self.0.take() else { return };
        let _ = child.start_kill();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                let _ = child.wait().await;
                drop(permit);
            });
        }
    }
}
