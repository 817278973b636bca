//! containerd, through `ctr`. It has no stop of its own: its clients keep a container's signal,
//! timeout and restart policy in labels.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use model::unit::Container;
use serde::Deserialize;
use tokio::process::Command;

use super::Details;
use crate::{signals, tool};

const RESTART_STATUS: &str = "containerd.io/restart.status";
/// Docker's and nerdctl's.
const USUAL_TIMEOUT: u64 = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    image: String,
    labels: Option<BTreeMap<String, String>>,
}

impl Info {
    fn label(&self, name: &str) -> Option<&str> {
        self.labels.as_ref()?.get(name).map(String::as_str)
    }
}

pub async fn inspect(container: &Container) -> Result<Option<Details>> {
    let id = container.id.as_str();
    if !ctr(container, &["containers", "list", "--quiet"]).await?.lines().any(|it| it == id) {
        return Ok(None);
    }
    let (info, tasks) = tokio::try_join!(info(container), ctr(container, &["tasks", "list"]))?;
    let is_its = |line: &str| matches!(line.split_whitespace().collect::<Vec<&str>>()[..], [task, _, state] if task == id && state != "STOPPED");
    Ok(Some(Details {
        name: info.label("nerdctl/name").unwrap_or(id).into(),
        image: info.image.as_str().into(),
        is_running: tasks.lines().any(is_its),
        removes_itself: info.label("nerdctl/auto-remove") == Some("true"),
        starts_at_boot: info.label(RESTART_STATUS) == Some("running"),
        ..Details::default()
    }))
}

/// Returns whether it took SIGKILL.
pub async fn stop(container: &Container) -> Result<bool> {
    let (id, info) = (container.id.as_str(), info(container).await?);
    let signal = info.label("io.containerd.image.config.stop-signal").unwrap_or("SIGTERM");
    let timeout =
        info.label("nerdctl/stop-timeout").and_then(|it| it.parse().ok()).unwrap_or(USUAL_TIMEOUT);
    ctr(container, &["tasks", "kill", &format!("--signal={signal}"), id]).await?;
    let is_late =
        tokio::time::timeout(Duration::from_secs(timeout), signals::exited(container.init))
            .await
            .is_err();
    if is_late {
        ctr(container, &["tasks", "kill", "--all", "--signal=SIGKILL", id]).await?;
    }
    // Only now, because the restart monitor kills a task that this label calls stopped.
    if info.label(RESTART_STATUS).is_some() {
        ctr(container, &["containers", "label", id, &format!("{RESTART_STATUS}=stopped")]).await?;
    }
    Ok(is_late)
}

pub async fn start(container: &Container) -> Result<()> {
    let (id, info) = (container.id.as_str(), info(container).await?);
    // There is no stopped task after a boot, or if its client has deleted it.
    let _ = ctr(container, &["tasks", "delete", id]).await;
    let log = info.label("containerd.io/restart.loguri").or(info.label("nerdctl/log-uri"));
    let log = log.map_or("--null-io".to_owned(), |uri| format!("--log-uri={uri}"));
    ctr(container, &["tasks", "start", "--detach", &log, id]).await?;
    if info.label(RESTART_STATUS).is_some() {
        ctr(container, &["containers", "label", id, &format!("{RESTART_STATUS}=running")]).await?;
    }
    Ok(())
}

async fn info(container: &Container) -> Result<Info> {
    Ok(serde_json::from_str(
        &ctr(container, &["containers", "info", container.id.as_str()]).await?,
    )?)
}

async fn ctr(container: &Container, arguments: &[&str]) -> Result<String> {
    tool::output(
        Command::new("ctr").arg("--namespace").arg(container.namespace.as_path()).args(arguments),
    )
    .await
}
