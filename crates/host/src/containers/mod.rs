//! Stops and starts containers through their runtimes, so that their stop signals, timeouts and
//! restart policies count.

mod containerd;
mod docker;
mod podman;
pub(crate) mod services;

use std::time::Duration;

use anyhow::{Context, Result};
use facts::text::Text;
use model::unit::{Container, Runtime};

const TIMEOUT: Duration = Duration::from_secs(20);

/// What a runtime says of a container.
#[derive(Debug, Default)]
pub struct Details {
    pub name: Text,
    pub image: Text,
    pub is_running: bool,
    pub was_killed: bool,
    pub removes_itself: bool,
    /// Its runtime would start it at the next boot, unless it had been told to stop it.
    pub starts_at_boot: bool,
    /// Of its Compose project: the directory and the files.
    pub project: Vec<Text>,
}

/// None if the runtime does not know it.
pub async fn inspect(container: &Container) -> Result<Option<Details>> {
    let details = async {
        match container.runtime {
            Runtime::Docker => docker::inspect(container).await,
            Runtime::Podman => podman::inspect(container).await,
            Runtime::Containerd => containerd::inspect(container).await,
        }
    };
    tokio::time::timeout(TIMEOUT, details)
        .await
        .ok()
        .with_context(|| format!("{} does not answer", container.runtime))?
}

/// Returns when it has stopped, with whether that took SIGKILL.
pub async fn stop(container: &Container) -> Result<bool> {
    if !inspect(container).await?.is_some_and(|it| it.is_running) {
        return Ok(false);
    }
    match container.runtime {
        Runtime::Docker => docker::order(container, "stop").await?,
        Runtime::Podman => podman::order(container, "stop").await?,
        Runtime::Containerd => return containerd::stop(container).await,
    }
    Ok(inspect(container).await.is_ok_and(|it| it.is_some_and(|it| it.was_killed)))
}

/// One that somebody has removed meanwhile is theirs to bring back.
pub async fn start(container: &Container) -> Result<()> {
    if inspect(container).await?.is_none_or(|it| it.is_running) {
        return Ok(());
    }
    match container.runtime {
        Runtime::Docker => docker::order(container, "start").await,
        Runtime::Podman => podman::order(container, "start").await,
        Runtime::Containerd => containerd::start(container).await,
    }
}

/// The system's unit of its runtime, if that has one.
pub fn runtime_unit(container: &Container) -> Option<Text> {
    match container.runtime {
        Runtime::Docker if container.uid == 0 => Some("docker.service".into()),
        Runtime::Containerd => Some("containerd.service".into()),
        Runtime::Docker | Runtime::Podman => None,
    }
}

/// Whether asking would not be what starts its runtime.
pub fn has_running_runtime(container: &Container) -> bool {
    container.runtime != Runtime::Docker || docker::socket(container).with_extension("pid").exists()
}
