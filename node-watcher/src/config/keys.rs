//! Every configuration key: how it is read, and how it is shown.

use serde_json::{Value, json};
use toml::de::DeValue;

use super::Config;
use super::values::{
    address, count, flag, list, path, secure_url, socket, span, string, unit, url, word,
};
use crate::model::settings::{Leftovers, Mode, OrchestratorKind};
use crate::text::Text;
use crate::webhook::redacted;

pub struct Key {
    pub name: &'static str,
    pub(super) set: fn(&mut Config, &DeValue<'_>) -> Result<(), String>,
    /// Null for a key that is unset and has no default.
    pub show: fn(&Config) -> Value,
}

impl Key {
    pub fn section(&self) -> &'static str {
        self.name.split_once('.').unwrap_or_default().0
    }

    pub fn field(&self) -> &'static str {
        self.name.split_once('.').unwrap_or_default().1
    }
}

fn texts(texts: &[Text]) -> Value {
    texts.iter().map(Text::as_str).collect()
}

fn paths(value: &DeValue<'_>) -> Result<Vec<Text>, String> {
    list(value, |item| path(item).map(Text::from))
}

pub const KEYS: &[Key] = &[
    Key {
        name: "daemon.state_dir",
        set: |config, value| path(value).map(|it| config.state_dir = it),
        show: |config| json!(config.state_dir),
    },
    Key {
        name: "daemon.socket",
        set: |config, value| socket(value).map(|it| config.socket = it),
        show: |config| json!(config.socket),
    },
    Key {
        name: "daemon.listen",
        set: |config, value| address(value).map(|it| config.listen = it),
        show: |config| json!(config.listen.map_or("off".to_owned(), |it| it.to_string())),
    },
    Key {
        name: "daemon.ebpf",
        set: |config, value| flag(value).map(|it| config.ebpf = it),
        show: |config| json!(config.ebpf),
    },
    Key {
        name: "orchestrator.kind",
        set: |config, value| {
            word(value, OrchestratorKind::ALL).map(|it| config.orchestrator = Some(it))
        },
        show: |config| json!(config.orchestrator),
    },
    Key {
        name: "shutdown.deadline",
        set: |config, value| span(value).map(|it| config.deadline = it),
        show: |config| json!(humantime::format_duration(config.deadline).to_string()),
    },
    Key {
        name: "shutdown.mode",
        set: |config, value| word(value, Mode::ALL).map(|it| config.mode = it),
        show: |config| json!(config.mode),
    },
    Key {
        name: "shutdown.leftovers",
        set: |config, value| word(value, Leftovers::ALL).map(|it| config.leftovers = it),
        show: |config| json!(config.leftovers),
    },
    Key {
        name: "shutdown.leftover_grace",
        set: |config, value| span(value).map(|it| config.leftover_grace = it),
        show: |config| json!(humantime::format_duration(config.leftover_grace).to_string()),
    },
    Key {
        name: "shutdown.protect",
        set: |config, value| {
            list(value, |it| string(it).map(Text::from)).map(|it| config.protect = it)
        },
        show: |config| texts(&config.protect),
    },
    Key {
        name: "volumes.include",
        set: |config, value| paths(value).map(|it| config.include = it),
        show: |config| texts(&config.include),
    },
    Key {
        name: "volumes.exclude",
        set: |config, value| paths(value).map(|it| config.exclude = it),
        show: |config| texts(&config.exclude),
    },
    Key {
        name: "standalone.units",
        set: |config, value| list(value, unit).map(|it| config.units = it),
        show: |config| texts(&config.units),
    },
    Key {
        name: "external.command",
        set: |config, value| {
            config.hook.command = list(value, |item| string(item).map(str::to_owned))?;
            match config.hook.command.first() {
                Some(program) if program.trim().is_empty() => Err("the program is empty".into()),
                _ => Ok(()),
            }
        },
        show: |config| json!(config.hook.command),
    },
    Key {
        name: "external.webhook",
        set: |config, value| url(value).map(|it| config.hook.webhook = Some(it)),
        // A webhook's path is often its secret.
        show: |config| json!(config.hook.webhook.as_ref().map(redacted)),
    },
    Key {
        name: "external.timeout",
        set: |config, value| span(value).map(|it| config.hook.timeout = it),
        show: |config| json!(humantime::format_duration(config.hook.timeout).to_string()),
    },
    Key {
        name: "facts.webhook",
        set: |config, value| secure_url(value).map(|it| config.fact_webhook = Some(it)),
        show: |config| json!(config.fact_webhook.as_ref().map(redacted)),
    },
    Key {
        name: "facts.ca_file",
        set: |config, value| path(value).map(|it| config.fact_ca_file = Some(it)),
        show: |config| json!(config.fact_ca_file),
    },
    Key {
        name: "facts.keep",
        set: |config, value| count(value, 10..=1_000_000).map(|it| config.keep_facts = it),
        show: |config| json!(config.keep_facts),
    },
];
