//! `bypass`: the exit that works when the daemon does not.

use std::time::Duration;

use anyhow::{Context, Result};
use facts::text::Text;
use host::systemd::{Systemd, system_bus};
use model::Command;
use nix::sys::signal::Signal;

use super::client::Client;
use super::output::Output;
use crate::config::{Config, DEFAULT_SOCKET};
use crate::daemon::protocol::{Question, Reply, Request};
use crate::daemon::runtime::RuntimeDir;

const TIMEOUT: Duration = Duration::from_secs(3);
const UNIT: &str = "node-watcher.service";

pub fn run(client: &Client, config: &Config, reason: String, out: Output) -> Result<()> {
    // Every later daemon of this boot reads the mark before it takes or keeps a lock.
    let marked = RuntimeDir::open(config.runtime_dir()).and_then(|dir| dir.set_bypass(&reason));
    let request = Request::Ask(Question::Command(Command::Bypass { reason }));
    if let Ok(Reply::Done(message)) =
        client.send(&request, Some(TIMEOUT)).and_then(|mut it| it.receive())
    {
        marked.context("the hold is disarmed, but a restart of the daemon would arm it again")?;
        return out.done(&message);
    }
    marked?;

    let was_running = client.kill_daemon().context("killing the daemon")?;
    if config.daemon.socket.as_os_str() == DEFAULT_SOCKET {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        if let Err(error) = runtime.block_on(empty_fd_store()) {
            eprintln!(
                "node-watcher: cannot restart {UNIT}, which may still have the lock: {error:#}"
            );
        }
    }
    let how = if was_running { "did not answer, and was killed" } else { "is not running" };
    out.done(&format!("The hold is disarmed for this boot. The daemon {how}"))
}

/// systemd keeps its copy of the lock through any crash or restart, but not through a stop.
async fn empty_fd_store() -> Result<()> {
    let (systemd, unit) = (Systemd::new(&system_bus().await?).await?, Text::from(UNIT));
    // Once systemd is shutting down the lock holds nothing, and the stop unit reads the mark.
    if systemd.shutdown_job().await?.is_none() && systemd.is_active(&unit).await? {
        // A daemon that wedges as it starts would sit out the stop's timeout.
        systemd.0.stop_unit(UNIT, "replace").await?;
        let _ = systemd.signal(&unit, "all", Signal::SIGKILL).await;
        systemd.stop(&unit).await?;
        // systemd refuses this once it is shutting down, which is as it should be.
        let _ = systemd.0.start_unit(UNIT, "fail").await;
    }
    Ok(())
}
