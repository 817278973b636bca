//! The configuration: /etc/node-watcher/config.toml, then config.d/*.toml in order of name.

mod files;
mod keys;
pub mod manual;
#[cfg(test)]
mod tests;
mod values;
mod window;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use keys::KEYS;

use crate::model::roll::Action;
use crate::model::settings::{Leftovers, Mode, OnReboot, OrchestratorKind};
use crate::model::traffic::Terms;
use crate::orchestrator::kubernetes::Selector;
use crate::orchestrator::nomad::Address;
use crate::text::Text;
use crate::traffic::Proxy;

pub const DEFAULT_FILE: &str = "/etc/node-watcher/config.toml";
pub const DEFAULT_SOCKET: &str = "/run/node-watcher/control.sock";

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub listen: Option<SocketAddr>,
    pub ebpf: bool,
    /// None if nobody has chosen, which matters where a cluster's agent runs.
    pub orchestrator: Option<OrchestratorKind>,
    pub deadline: Duration,
    pub mode: Mode,
    pub include: Vec<Text>,
    pub exclude: Vec<Text>,
    pub units: Vec<Text>,
    pub leftovers: Leftovers,
    pub leftover_grace: Duration,
    pub protect: Vec<Text>,
    pub reserve: Duration,
    pub placement_timeout: Duration,
    pub on_reboot: OnReboot,
    pub leave_on_poweroff: bool,
    pub agent_unit: Option<Text>,
    pub hook: Hook,
    pub hooks: Hooks,
    pub nomad: NomadConfig,
    pub kubernetes: KubernetesConfig,
    pub controller: ControllerConfig,
    pub traffic: TrafficConfig,
    pub roll: RollConfig,
    pub fact_webhook: Option<ureq::http::Uri>,
    pub fact_ca_file: Option<PathBuf>,
    pub keep_facts: usize,
    /// The file of `--config`.
    pub named: Option<PathBuf>,
    pub files: Vec<PathBuf>,
    /// Where each key that is not at its default was last set.
    pub origins: BTreeMap<&'static str, Origin>,
}

/// How the external orchestrator is told.
#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub command: Vec<String>,
    pub webhook: Option<ureq::http::Uri>,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hooks {
    pub notice: Vec<String>,
    pub notice_interval: Duration,
    pub notice_deadline: Duration,
    pub on_drained: Vec<String>,
}

/// What is unset is taken from the environment, as Nomad's command line takes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NomadConfig {
    pub address: Option<Address>,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub tls_server_name: Option<String>,
    pub region: Option<String>,
    pub namespace: Option<String>,
    pub data_dir: Option<PathBuf>,
    pub servers: Vec<Address>,
    pub stop_last: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KubernetesConfig {
    pub kubeconfig: Option<PathBuf>,
    pub node_name: Option<String>,
    pub root_dir: PathBuf,
    pub skip: Vec<Selector>,
    pub stop_last: Vec<Selector>,
    pub delete_emptydir_data: bool,
    pub wait_for_detach: bool,
    pub wait_for_replacements: bool,
    pub exclude_from_load_balancers: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrafficConfig {
    pub haproxy: Vec<Proxy>,
    pub command: Vec<String>,
    pub timeout: Duration,
    pub quiet: Duration,
    pub units: BTreeMap<Text, Terms>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RollConfig {
    pub obey: Vec<Action>,
    pub reboot_when_required: bool,
    pub sentinel: PathBuf,
    pub window: Option<window::Window>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ControllerConfig {
    pub listen: Option<SocketAddr>,
    pub namespace: Option<String>,
    pub keys_file: Option<PathBuf>,
    pub trust_on_first_use: bool,
    pub power_command: Vec<String>,
    pub return_timeout: Duration,
    pub max_dead_nodes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub file: PathBuf,
    pub line: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{}: {problem}", Text::from(file.as_path()))]
    File { file: PathBuf, problem: String },
    #[error("{at}: {problem}")]
    Syntax { at: Origin, problem: String },
    #[error("{at}: {key}: {problem}")]
    Key { at: Origin, key: Text, problem: String },
}

impl Default for Config {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/node-watcher".into(),
            socket: DEFAULT_SOCKET.into(),
            listen: Some(SocketAddr::from(([127, 0, 0, 1], 9917))),
            ebpf: true,
            orchestrator: None,
            deadline: Duration::from_secs(300),
            mode: Mode::Enforce,
            include: Vec::new(),
            exclude: Vec::new(),
            units: Vec::new(),
            hook: Hook { command: Vec::new(), webhook: None, timeout: Duration::from_secs(30) },
            hooks: Hooks {
                notice: Vec::new(),
                notice_interval: Duration::from_secs(5),
                notice_deadline: Duration::from_secs(25),
                on_drained: Vec::new(),
            },
            nomad: NomadConfig::default(),
            kubernetes: KubernetesConfig {
                kubeconfig: None,
                node_name: None,
                root_dir: "/var/lib/kubelet".into(),
                skip: Vec::new(),
                stop_last: Vec::new(),
                delete_emptydir_data: false,
                wait_for_detach: true,
                wait_for_replacements: true,
                exclude_from_load_balancers: true,
            },
            roll: RollConfig { sentinel: "/run/reboot-required".into(), ..RollConfig::default() },
            traffic: TrafficConfig {
                timeout: Duration::from_secs(30),
                quiet: Duration::from_secs(3),
                ..TrafficConfig::default()
            },
            controller: ControllerConfig {
                listen: Some(SocketAddr::from(([127, 0, 0, 1], 9918))),
                namespace: None,
                keys_file: None,
                trust_on_first_use: true,
                power_command: Vec::new(),
                return_timeout: Duration::from_secs(600),
                max_dead_nodes: 3,
            },
            reserve: Duration::from_secs(90),
            placement_timeout: Duration::from_secs(120),
            on_reboot: OnReboot::Drain,
            leave_on_poweroff: false,
            agent_unit: None,
            leftovers: Leftovers::Kill,
            leftover_grace: Duration::from_secs(5),
            protect: Vec::new(),
            fact_webhook: None,
            fact_ca_file: None,
            keep_facts: 2000,
            named: None,
            files: Vec::new(),
            origins: BTreeMap::new(),
        }
    }
}

impl Config {
    /// The default file may be absent; one that was named may not.
    pub fn load(named: Option<&Path>) -> Result<Self, ConfigError> {
        let mut config =
            Self { named: named.and_then(|it| std::path::absolute(it).ok()), ..Self::default() };
        for file in files::list(named)? {
            files::apply(&file, &mut config)?;
            config.files.push(file);
        }
        config.validate()?;
        Ok(config)
    }

    /// Whether they say the same, however their files are laid out.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let (named, files, origins) =
            (other.named.clone(), other.files.clone(), other.origins.clone());
        Self { named, files, origins, ..self.clone() } == *other
    }

    /// Where the socket is, and with it whatever lasts only for this boot.
    pub fn runtime_dir(&self) -> &Path {
        self.socket.parent().unwrap_or(Path::new("/"))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        let refuse = |key: &str, problem: String| match self.origins.get(key) {
            Some(at) => Err(ConfigError::Key { at: at.clone(), key: key.into(), problem }),
            None => Ok(()),
        };
        if let Some(path) = self.include.iter().find(|path| self.exclude.contains(path)) {
            refuse("volumes.exclude", format!("{path} is in volumes.include too"))?;
        }
        if self.orchestrator != Some(OrchestratorKind::External) {
            let problem = || "has no effect unless orchestrator.kind is \"external\"".to_owned();
            if !self.hook.command.is_empty() {
                refuse("external.command", problem())?;
            }
            if self.hook.webhook.is_some() {
                refuse("external.webhook", problem())?;
            }
        }
        let kind = self.orchestrator.map_or("", OrchestratorKind::word);
        for (key, (section, _)) in
            self.origins.keys().filter_map(|key| Some((key, key.split_once('.')?)))
        {
            if matches!(section, "nomad" | "kubernetes") && section != kind {
                refuse(key, format!("has no effect unless orchestrator.kind is \"{section}\""))?;
            }
        }
        if !self.controller.trust_on_first_use && self.controller.keys_file.is_none() {
            refuse(
                "controller.trust_on_first_use",
                "would leave no key to trust; set controller.keys_file".to_owned(),
            )?;
        }
        let in_cluster = self.orchestrator.is_some_and(OrchestratorKind::is_cluster);
        for (key, is_on) in [
            ("shutdown.leave_on_poweroff", self.leave_on_poweroff),
            ("roll.obey", !self.roll.obey.is_empty()),
            ("roll.reboot_when_required", self.roll.reboot_when_required),
        ] {
            if is_on && !in_cluster {
                refuse(key, "needs a cluster as orchestrator.kind".to_owned())?;
            }
        }
        if !self.roll.reboot_when_required {
            refuse(
                "roll.window",
                "has no effect unless roll.reboot_when_required is true".to_owned(),
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", Text::from(self.file.as_path()), self.line)
    }
}
