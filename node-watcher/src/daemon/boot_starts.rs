//! The containers that the next boot has to start.
//!
//! After a plain shutdown, Docker starts a container whose policy is `unless-stopped`. After our
//! stop it would not, so the daemon does.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use facts::log::files;
use facts::process::{Pid, ProcessId};
use facts::text::{Text, one_line};
use host::containers;
use model::unit::{Container, Runtime};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

const FILE: &str = "containers.json";
const PAUSE: Duration = Duration::from_secs(3);
/// A runtime that has not come up after this many pauses is left for the next boot.
const ATTEMPTS: u32 = 300;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    stopped: Vec<Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    boot_id: String,
    runtime: Runtime,
    uid: u32,
    namespace: Text,
    id: Text,
    name: Text,
}

pub struct BootStarts {
    file: PathBuf,
    boot_id: String,
    stored: Mutex<Stored>,
}

impl Entry {
    fn container(&self) -> Container {
        let Self { runtime, uid, namespace, id, name, .. } = self.clone();
        let init = ProcessId { pid: Pid(0), started: 0 };
        Container { runtime, uid, namespace, id, name, init, run_by: None, starts_at_boot: true }
    }
}

impl BootStarts {
    /// Begins to start those that an earlier boot has left. A file that cannot be read is moved aside.
    pub fn open(state_dir: &Path, boot_id: String) -> Arc<Self> {
        let file = state_dir.join(FILE);
        let stored: Option<Stored> = files::load(&file).unwrap_or_else(|error| {
            tracing::warn!(
                "Containers that the last boot stopped stay stopped: {}",
                one_line(error)
            );
            std::fs::rename(&file, file.with_extension("unreadable")).ok().and(None)
        });
        let stored = stored.unwrap_or_default();
        let left: Vec<Container> = stored
            .stopped
            .iter()
            .filter(|it| it.boot_id != boot_id)
            .map(Entry::container)
            .collect();
        let this = Arc::new(Self { file, boot_id, stored: Mutex::new(stored) });
        for container in left {
            tokio::spawn(this.clone().start(container));
        }
        this
    }

    /// Comes before the stop.
    pub async fn add(&self, container: &Container) {
        let Container { runtime, uid, namespace, id, name, starts_at_boot, .. } = container.clone();
        let entry = Entry { boot_id: self.boot_id.clone(), runtime, uid, namespace, id, name };
        let mut stored = self.stored.lock().await;
        if starts_at_boot && !stored.stopped.contains(&entry) {
            stored.stopped.retain(|it| it.id != entry.id);
            stored.stopped.push(entry);
            self.store(stored.clone()).await;
        }
    }

    pub async fn remove(&self, container: &Container) {
        let mut stored = self.stored.lock().await;
        if stored.stopped.extract_if(.., |it| it.id == container.id).count() > 0 {
            self.store(stored.clone()).await;
        }
    }

    async fn start(self: Arc<Self>, container: Container) {
        let mut failure = format!("{} is not running", container.runtime);
        for _ in 0..ATTEMPTS {
            if containers::has_running_runtime(&container) {
                match containers::start(&container).await {
                    Ok(()) => {
                        tracing::info!(
                            "Started the {container}, which a drain had stopped before this boot"
                        );
                        return self.remove(&container).await;
                    }
                    Err(error) => failure = one_line(error),
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
        tracing::warn!(
            "Cannot start the {container}, which a drain had stopped before this boot: {failure}"
        );
    }

    /// A disk that is full or stuck must not keep a container from being stopped.
    async fn store(&self, stored: Stored) {
        let file = self.file.clone();
        let written = tokio::task::spawn_blocking(move || files::store(&file, stored));
        if let Ok(Ok(Err(error))) = tokio::time::timeout(PAUSE, written).await {
            tracing::warn!(
                "The next boot may not start the containers that are stopped: {}",
                one_line(error)
            );
        }
    }
}
