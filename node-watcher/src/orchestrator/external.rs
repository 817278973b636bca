//! Tells an outside orchestrator that a drain has begun or been undone. It answers later, with
//! `node-watcher confirm`.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{Signal, killpg};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::config::Hook;
use crate::model::drain::Trigger;
use crate::model::time::{seconds, spoken};
use crate::model::volume::VolumeReport;
use crate::text::Text;
use crate::webhook::Webhook;

pub struct External {
    pub hook: Hook,
    pub node: Text,
    pub boot_id: String,
}

#[derive(Serialize)]
struct Notice<'a> {
    event: &'static str,
    node: &'a Text,
    boot_id: &'a str,
    #[serde(flatten)]
    drain: Option<Details>,
}

#[derive(Serialize)]
struct Details {
    #[serde(flatten)]
    trigger: Trigger,
    seconds_left: f64,
    volumes: Vec<VolumeReport>,
}

impl External {
    pub async fn drain(
        &self,
        trigger: Trigger,
        left: Duration,
        volumes: Vec<VolumeReport>,
    ) -> Result<()> {
        self.tell("drain", Some(Details { trigger, seconds_left: seconds(left), volumes })).await
    }

    pub async fn resume(&self) -> Result<()> {
        self.tell("resume", None).await
    }

    async fn tell(&self, event: &'static str, drain: Option<Details>) -> Result<()> {
        let notice = Notice { event, node: &self.node, boot_id: &self.boot_id, drain };
        let body = serde_json::to_string(&notice)? + "\n";
        if let Some(url) = self.hook.webhook.clone() {
            Webhook { url, timeout: self.hook.timeout, ca_file: None }.post(body.clone()).await?;
        }
        if let Some((program, arguments)) = self.hook.command.split_first() {
            let ran = self.run(program, arguments, &notice, &body).await;
            ran.with_context(|| format!("command {}", Text::new(program)))?;
        }
        Ok(())
    }

    async fn run(
        &self,
        program: &str,
        arguments: &[String],
        notice: &Notice<'_>,
        body: &str,
    ) -> Result<()> {
        let mut command = Command::new(program);
        command.args(arguments).current_dir("/").stdin(Stdio::piped()).process_group(0);
        for ours in ["NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "LISTEN_FDS", "LISTEN_PID"] {
            command.env_remove(ours);
        }
        command
            .env("NODE_WATCHER_EVENT", notice.event)
            .env("NODE_WATCHER_NODE", self.node.as_path());
        let mut patience = self.hook.timeout;
        if let Some(Details { trigger, seconds_left, .. }) = notice.drain {
            command.env("NODE_WATCHER_TRIGGER", trigger.to_string());
            command.env("NODE_WATCHER_SECONDS_LEFT", (seconds_left as u64).to_string());
            // The command may be the whole drain, ending in `confirm`. Only the deadline ends it.
            patience = patience.max(Duration::from_secs_f64(seconds_left));
        }
        let mut child = command.spawn()?;
        let mut group = Group(child.id());
        let mut input = child.stdin.take().context("no standard input")?;
        let finished = async {
            // It need not read the notice.
            let _ = input.write_all(body.as_bytes()).await;
            drop(input);
            child.wait().await
        };
        let status = tokio::time::timeout(patience, finished).await;
        let status = status.map_err(|_| anyhow!("still running after {}", spoken(patience)))??;
        group.0 = None;
        ensure!(status.success(), "{status}");
        Ok(())
    }
}

/// Ends a command, with its children, that is no longer waited for.
struct Group(Option<u32>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = killpg(nix::unistd::Pid::from_raw(leader as i32), Signal::SIGTERM);
        }
    }
}
