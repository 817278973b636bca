//! Runs what can block in the kernel in a child process, under a deadline.
//!
//! A thread that is stuck in the kernel would keep the daemon from exiting, and so from being
//! replaced. A child can be abandoned. It is this same program, and inherits no descriptors.

mod job;

use std::io::{BufRead, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use facts::text::one_line;
use model::time::spoken;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::disks::index;

pub use job::Job;

/// The hidden verb that makes the program a worker.
pub const VERB: &str = "worker";
/// Stuck workers count against this until the kernel lets them go.
const MOST_WORKERS: usize = 32;
/// A worker waits this long for another job. Starting one costs more than most jobs do.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A job waits this long for a busy worker to come free, before one more is started.
const START_DELAY: Duration = Duration::from_millis(2);

/// The worker's side: a job on each line of standard input, and its result on a line of standard output.
pub fn serve(index_dir: Option<PathBuf>) -> Result<()> {
    index_dir.into_iter().for_each(index::share_in);
    std::env::set_current_dir("/")?;
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?;
    // Started as /proc/self/exe, it would show in `ps` as "exe".
    nix::sys::prctl::set_name(c"node-watcher")?;
    for job in std::io::stdin().lock().lines() {
        let result = serde_json::from_str::<Job>(&job?)?.perform().map_err(one_line);
        std::io::stdout().write_all((serde_json::to_string(&result)? + "\n").as_bytes())?;
    }
    Ok(())
}

/// For a verb, which has no event loop.
pub fn run_blocking<T: DeserializeOwned>(job: Job) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(Workers::default().run(job))
}

#[derive(Clone)]
pub struct Workers {
    places: Arc<Semaphore>,
    /// How many jobs have got a place.
    started: Arc<AtomicU64>,
    /// Each with the time at which it is to end.
    idle: Arc<Mutex<Vec<(Worker, Instant)>>>,
    /// Held while a job waits for a worker to come free.
    starting: Arc<Mutex<()>>,
    freed: Arc<Notify>,
    index_dir: Option<Arc<Path>>,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            places: Arc::new(Semaphore::new(MOST_WORKERS)),
            started: Arc::default(),
            idle: Arc::default(),
            starting: Arc::default(),
            freed: Arc::default(),
            index_dir: None,
        }
    }
}

impl Workers {
    /// They keep their index of disks in this directory, which is emptied first. If that fails,
    /// each of them lists the disks for itself.
    pub fn sharing(index_dir: &Path) -> Self {
        let _ = std::fs::remove_dir_all(index_dir);
        let made = std::fs::DirBuilder::new().mode(0o700).create(index_dir);
        Self { index_dir: made.ok().map(|()| index_dir.into()), ..Self::default() }
    }

    pub async fn run<T: DeserializeOwned>(&self, job: Job) -> Result<T> {
        let timeout = job.timeout();
        let late = || anyhow!("the kernel gave no answer in {}", spoken(timeout));
        let place = self.place(timeout).await.ok_or_else(late)?;
        let mut worker = self.take().await?;
        worker.place = Some(place);
        let answer =
            tokio::time::timeout(timeout, worker.ask(&job)).await.map_err(|_| late())??;
        if job.spares_its_worker() {
            self.keep(worker).await;
        }
        serde_json::from_str::<Result<T, String>>(&answer)?.map_err(anyhow::Error::msg)
    }

    /// Before an exec, after which nobody would reap them.
    pub async fn end_idle(&self) {
        self.idle.lock().await.clear();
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

    async fn take(&self) -> Result<Worker> {
        let _turn = self.starting.lock().await;
        let freed = self.freed.notified();
        let is_alone = self.places.available_permits() + 1 == MOST_WORKERS;
        if !is_alone && self.idle.lock().await.is_empty() {
            let _ = tokio::time::timeout(START_DELAY, freed).await;
        }
        let idle = self.idle.lock().await.pop();
        let start = || Worker::start(self.index_dir.as_deref());
        idle.and_then(|(worker, _)| worker.if_alive()).map_or_else(start, Ok)
    }

    async fn keep(&self, mut worker: Worker) {
        worker.place = None;
        let (idle, end) = (self.idle.clone(), Instant::now() + IDLE_TIMEOUT);
        idle.lock().await.push((worker, end));
        self.freed.notify_waiters();
        tokio::spawn(async move {
            tokio::time::sleep_until(end).await;
            idle.lock().await.retain(|(_, its_end)| *its_end > end);
        });
    }
}

/// Dropping it kills the process, whose place stays taken until it has exited.
struct Worker {
    child: Option<Child>,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    place: Option<OwnedSemaphorePermit>,
}

impl Worker {
    fn start(index_dir: Option<&Path>) -> Result<Self> {
        // This path leads to the running program even after an upgrade has replaced the file.
        let mut child = Command::new("/proc/self/exe")
            .arg0("node-watcher")
            .arg(VERB)
            .args(index_dir)
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context("starting a worker")?;
        let (input, output) =
            child.stdin.take().zip(child.stdout.take()).context("a worker has no pipes")?;
        Ok(Self { child: Some(child), input, output: BufReader::new(output), place: None })
    }

    fn if_alive(mut self) -> Option<Self> {
        matches!(self.child.as_mut()?.try_wait(), Ok(None)).then_some(self)
    }

    async fn ask(&mut self, job: &Job) -> Result<String> {
        self.input.write_all((serde_json::to_string(job)? + "\n").as_bytes()).await?;
        let mut answer = String::new();
        self.output.read_line(&mut answer).await?;
        ensure!(answer.ends_with('\n'), "a worker died without an answer");
        Ok(answer)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let (Some(mut child), place) = (self.child.take(), self.place.take()) else { return };
        let _ = child.start_kill();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                let _ = child.wait().await;
                drop(place);
            });
        }
    }
}
