//! Every configuration key: how it is read, and how it is shown.

use serde_json::{Value, json};
use toml::de::DeValue;

use super::Config;
use super::values::{
    address, command, count, flag, list, name, nomad_address, path, proxy, secure_url, selector,
    socket, span, string, terms_by_unit, unit, url, word,
};
use super::window::Window;
use crate::model::roll::Action;
use crate::model::settings::{Leftovers, Mode, OnReboot, OrchestratorKind};
use crate::model::traffic::Terms;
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

fn spelt(span: std::time::Duration) -> Value {
    humantime::format_duration(span).to_string().into()
}

fn terms(Terms { timeout, quiet, done }: &Terms) -> Value {
    let done = done.as_ref().map(|it| it.to_string().into());
    let all = [("timeout", timeout.map(spelt)), ("quiet", quiet.map(spelt)), ("done", done)];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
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
        name: "orchestrator.unit",
        set: |config, value| unit(value).map(|it| config.agent_unit = Some(it)),
        show: |config| json!(config.agent_unit.as_ref().map(Text::as_str)),
    },
    Key {
        name: "orchestrator.placement_timeout",
        set: |config, value| span(value).map(|it| config.placement_timeout = it),
        show: |config| spelt(config.placement_timeout),
    },
    Key {
        name: "shutdown.deadline",
        set: |config, value| span(value).map(|it| config.deadline = it),
        show: |config| spelt(config.deadline),
    },
    Key {
        name: "shutdown.reserve",
        set: |config, value| span(value).map(|it| config.reserve = it),
        show: |config| spelt(config.reserve),
    },
    Key {
        name: "shutdown.on_reboot",
        set: |config, value| word(value, OnReboot::ALL).map(|it| config.on_reboot = it),
        show: |config| json!(config.on_reboot),
    },
    Key {
        name: "shutdown.leave_on_poweroff",
        set: |config, value| flag(value).map(|it| config.leave_on_poweroff = it),
        show: |config| json!(config.leave_on_poweroff),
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
        show: |config| spelt(config.leftover_grace),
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
        set: |config, value| command(value).map(|it| config.hook.command = it),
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
        show: |config| spelt(config.hook.timeout),
    },
    Key {
        name: "nomad.address",
        set: |config, value| nomad_address(value).map(|it| config.nomad.address = Some(it)),
        show: |config| json!(config.nomad.address.as_ref().map(ToString::to_string)),
    },
    Key {
        name: "nomad.token_file",
        set: |config, value| path(value).map(|it| config.nomad.token_file = Some(it)),
        show: |config| json!(config.nomad.token_file),
    },
    Key {
        name: "nomad.ca_file",
        set: |config, value| path(value).map(|it| config.nomad.ca_file = Some(it)),
        show: |config| json!(config.nomad.ca_file),
    },
    Key {
        name: "nomad.cert_file",
        set: |config, value| path(value).map(|it| config.nomad.cert_file = Some(it)),
        show: |config| json!(config.nomad.cert_file),
    },
    Key {
        name: "nomad.key_file",
        set: |config, value| path(value).map(|it| config.nomad.key_file = Some(it)),
        show: |config| json!(config.nomad.key_file),
    },
    Key {
        name: "nomad.tls_server_name",
        set: |config, value| name(value).map(|it| config.nomad.tls_server_name = Some(it)),
        show: |config| json!(config.nomad.tls_server_name),
    },
    Key {
        name: "nomad.region",
        set: |config, value| name(value).map(|it| config.nomad.region = Some(it)),
        show: |config| json!(config.nomad.region),
    },
    Key {
        name: "nomad.namespace",
        set: |config, value| name(value).map(|it| config.nomad.namespace = Some(it)),
        show: |config| json!(config.nomad.namespace),
    },
    Key {
        name: "nomad.data_dir",
        set: |config, value| path(value).map(|it| config.nomad.data_dir = Some(it)),
        show: |config| json!(config.nomad.data_dir),
    },
    Key {
        name: "nomad.servers",
        set: |config, value| list(value, nomad_address).map(|it| config.nomad.servers = it),
        show: |config| config.nomad.servers.iter().map(ToString::to_string).collect(),
    },
    Key {
        name: "nomad.stop_last",
        set: |config, value| list(value, name).map(|it| config.nomad.stop_last = it),
        show: |config| json!(config.nomad.stop_last),
    },
    Key {
        name: "kubernetes.kubeconfig",
        set: |config, value| path(value).map(|it| config.kubernetes.kubeconfig = Some(it)),
        show: |config| json!(config.kubernetes.kubeconfig),
    },
    Key {
        name: "kubernetes.node_name",
        set: |config, value| name(value).map(|it| config.kubernetes.node_name = Some(it)),
        show: |config| json!(config.kubernetes.node_name),
    },
    Key {
        name: "kubernetes.root_dir",
        set: |config, value| path(value).map(|it| config.kubernetes.root_dir = it),
        show: |config| json!(config.kubernetes.root_dir),
    },
    Key {
        name: "kubernetes.skip",
        set: |config, value| list(value, selector).map(|it| config.kubernetes.skip = it),
        show: |config| config.kubernetes.skip.iter().map(ToString::to_string).collect(),
    },
    Key {
        name: "kubernetes.stop_last",
        set: |config, value| list(value, selector).map(|it| config.kubernetes.stop_last = it),
        show: |config| config.kubernetes.stop_last.iter().map(ToString::to_string).collect(),
    },
    Key {
        name: "kubernetes.delete_emptydir_data",
        set: |config, value| flag(value).map(|it| config.kubernetes.delete_emptydir_data = it),
        show: |config| json!(config.kubernetes.delete_emptydir_data),
    },
    Key {
        name: "kubernetes.wait_for_detach",
        set: |config, value| flag(value).map(|it| config.kubernetes.wait_for_detach = it),
        show: |config| json!(config.kubernetes.wait_for_detach),
    },
    Key {
        name: "kubernetes.wait_for_replacements",
        set: |config, value| flag(value).map(|it| config.kubernetes.wait_for_replacements = it),
        show: |config| json!(config.kubernetes.wait_for_replacements),
    },
    Key {
        name: "kubernetes.exclude_from_load_balancers",
        set: |config, value| {
            flag(value).map(|it| config.kubernetes.exclude_from_load_balancers = it)
        },
        show: |config| json!(config.kubernetes.exclude_from_load_balancers),
    },
    Key {
        name: "traffic.haproxy",
        set: |config, value| list(value, proxy).map(|it| config.traffic.haproxy = it),
        show: |config| config.traffic.haproxy.iter().map(ToString::to_string).collect(),
    },
    Key {
        name: "traffic.command",
        set: |config, value| command(value).map(|it| config.traffic.command = it),
        show: |config| json!(config.traffic.command),
    },
    Key {
        name: "traffic.timeout",
        set: |config, value| span(value).map(|it| config.traffic.timeout = it),
        show: |config| spelt(config.traffic.timeout),
    },
    Key {
        name: "traffic.quiet",
        set: |config, value| span(value).map(|it| config.traffic.quiet = it),
        show: |config| spelt(config.traffic.quiet),
    },
    Key {
        name: "traffic.units",
        set: |config, value| terms_by_unit(value).map(|it| config.traffic.units = it),
        show: |config| {
            config.traffic.units.iter().map(|(unit, it)| (unit.as_str(), terms(it))).collect()
        },
    },
    Key {
        name: "roll.obey",
        set: |config, value| {
            list(value, |it| word(it, Action::ALL)).map(|it| config.roll.obey = it)
        },
        show: |config| json!(config.roll.obey),
    },
    Key {
        name: "roll.reboot_when_required",
        set: |config, value| flag(value).map(|it| config.roll.reboot_when_required = it),
        show: |config| json!(config.roll.reboot_when_required),
    },
    Key {
        name: "roll.sentinel",
        set: |config, value| path(value).map(|it| config.roll.sentinel = it),
        show: |config| json!(config.roll.sentinel),
    },
    Key {
        name: "roll.window",
        set: |config, value| Window::parse(string(value)?).map(|it| config.roll.window = Some(it)),
        show: |config| json!(config.roll.window.as_ref().map(ToString::to_string)),
    },
    Key {
        name: "controller.listen",
        set: |config, value| address(value).map(|it| config.controller.listen = it),
        show: |config| {
            json!(config.controller.listen.map_or("off".to_owned(), |it| it.to_string()))
        },
    },
    Key {
        name: "controller.namespace",
        set: |config, value| name(value).map(|it| config.controller.namespace = Some(it)),
        show: |config| json!(config.controller.namespace),
    },
    Key {
        name: "controller.keys_file",
        set: |config, value| path(value).map(|it| config.controller.keys_file = Some(it)),
        show: |config| json!(config.controller.keys_file),
    },
    Key {
        name: "controller.trust_on_first_use",
        set: |config, value| flag(value).map(|it| config.controller.trust_on_first_use = it),
        show: |config| json!(config.controller.trust_on_first_use),
    },
    Key {
        name: "controller.power_command",
        set: |config, value| command(value).map(|it| config.controller.power_command = it),
        show: |config| json!(config.controller.power_command),
    },
    Key {
        name: "controller.return_timeout",
        set: |config, value| span(value).map(|it| config.controller.return_timeout = it),
        show: |config| spelt(config.controller.return_timeout),
    },
    Key {
        name: "controller.max_dead_nodes",
        set: |config, value| {
            count(value, 0..=100_000).map(|it| config.controller.max_dead_nodes = it)
        },
        show: |config| json!(config.controller.max_dead_nodes),
    },
    Key {
        name: "hooks.notice",
        set: |config, value| command(value).map(|it| config.hooks.notice = it),
        show: |config| json!(config.hooks.notice),
    },
    Key {
        name: "hooks.notice_interval",
        set: |config, value| span(value).map(|it| config.hooks.notice_interval = it),
        show: |config| spelt(config.hooks.notice_interval),
    },
    Key {
        name: "hooks.notice_deadline",
        set: |config, value| span(value).map(|it| config.hooks.notice_deadline = it),
        show: |config| spelt(config.hooks.notice_deadline),
    },
    Key {
        name: "hooks.on_drained",
        set: |config, value| command(value).map(|it| config.hooks.on_drained = it),
        show: |config| json!(config.hooks.on_drained),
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
