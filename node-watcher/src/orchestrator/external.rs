//! Tells an outside orchestrator that a drain has begun or been undone. It answers later, with
//! `node-watcher confirm`.

use std::time::Duration;

use anyhow::Result;
use facts::drain::{DrainMode, Trigger};
use facts::text::Text;
use facts::volume::VolumeReport;
use model::time::seconds;
use serde::Serialize;
use support::hook::Call;

use crate::config::ExternalConfig;
use crate::webhook::Webhook;

pub struct External {
    pub config: ExternalConfig,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "manner")]
    drain_mode: Option<DrainMode>,
    seconds_left: f64,
    volumes: Vec<VolumeReport>,
}

impl External {
    pub async fn drain(
        &self,
        trigger: Trigger,
        drain_mode: Option<DrainMode>,
        left: Duration,
        volumes: Vec<VolumeReport>,
    ) -> Result<()> {
        self.tell(
            "drain",
            Some(Details { trigger, drain_mode, seconds_left: seconds(left), volumes }),
        )
        .await
    }

    pub async fn resume(&self) -> Result<()> {
        self.tell("resume", None).await
    }

    async fn tell(&self, event: &'static str, drain: Option<Details>) -> Result<()> {
        let notice = Notice { event, node: &self.node, boot_id: &self.boot_id, drain };
        let body = serde_json::to_string(&notice)? + "\n";
        if let Some(url) = self.config.webhook.clone() {
            Webhook { url: url.0, timeout: self.config.timeout, ca_file: None }
                .post(body.clone())
                .await?;
        }
        if self.config.command.is_empty() {
            return Ok(());
        }
        let mut variables = vec![("EVENT", event.into()), ("NODE", self.node.as_path().into())];
        let mut timeout = self.config.timeout;
        if let Some(Details { trigger, seconds_left, .. }) = notice.drain {
            variables.push(("TRIGGER", trigger.to_string().into()));
            variables.push(("SECONDS_LEFT", (seconds_left as u64).to_string().into()));
            // The command may be the whole drain, ending in `confirm`. Only the deadline ends it.
            timeout = timeout.max(Duration::from_secs_f64(seconds_left));
        }
        Call {
            command: &self.config.command,
            variables,
            input: body,
            timeout: Some(timeout),
            quiet: false,
        }
        .run()
        .await
    }
}
