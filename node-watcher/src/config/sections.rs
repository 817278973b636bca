//! The sections of the configuration, with each key's type and default. docs/configuration.md
//! describes the keys, and the manual page and the example file are made from that.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use cloud::config::CloudConfig;
use facts::text::Text;
use fleet::config::ControllerConfig;
use kubernetes::config::KubernetesConfig;
use model::roll::Action;
use model::settings::{Leftovers, Mode, OnReboot, OrchestratorKind};
use model::traffic::TrafficPolicy;
use nomad::config::NomadConfig;
use serde::Serialize;
use support::value::{self, Listen};

use super::values::Proxy;
use super::values::{self, UnitName, Url};
use super::window::Window;

/// The default of `daemon.socket`, for when the configuration cannot be read.
pub const DEFAULT_SOCKET: &str = "/run/node-watcher/control.sock";

#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct Sections {
    #[config(nested)]
    pub daemon: DaemonConfig,
    #[config(nested)]
    pub orchestrator: OrchestratorConfig,
    #[config(nested)]
    pub shutdown: ShutdownConfig,
    #[config(nested)]
    pub volumes: VolumesConfig,
    #[config(nested)]
    pub standalone: StandaloneConfig,
    #[config(nested)]
    pub external: ExternalConfig,
    #[config(nested)]
    pub nomad: NomadConfig,
    #[config(nested)]
    pub kubernetes: KubernetesConfig,
    #[config(nested)]
    pub traffic: TrafficConfig,
    #[config(nested)]
    pub roll: RollConfig,
    #[config(nested)]
    pub controller: ControllerConfig,
    #[config(nested)]
    pub cloud: CloudConfig,
    #[config(nested)]
    pub hooks: HooksConfig,
    #[config(nested)]
    pub facts: FactsConfig,
}

/// Where the daemon keeps its files, and where it listens.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct DaemonConfig {
    #[config(default = "/var/lib/node-watcher", deserialize_with = value::path)]
    pub state_dir: PathBuf,
    #[config(default = "/run/node-watcher/control.sock", deserialize_with = values::socket)]
    pub socket: PathBuf,
    #[config(default = "127.0.0.1:9917", deserialize_with = value::parsed)]
    pub listen: Listen,
    #[config(default = true, deserialize_with = value::flag)]
    pub ebpf: bool,
}

/// Who stops this node's workloads.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct OrchestratorConfig {
    /// None if nobody has chosen, which matters where a cluster's agent runs.
    #[config(deserialize_with = value::word)]
    pub kind: Option<OrchestratorKind>,
    #[config(deserialize_with = value::parsed)]
    pub unit: Option<UnitName>,
    #[config(default = "2m", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub placement_timeout: Duration,
}

/// How long a shutdown is held, and what a drain may do.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct ShutdownConfig {
    #[config(default = "5m", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub deadline: Duration,
    #[config(default = "90s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub reserve: Duration,
    #[config(default = "drain", deserialize_with = value::word)]
    pub on_reboot: OnReboot,
    #[config(default = false, deserialize_with = value::flag)]
    pub leave_on_poweroff: bool,
    #[config(default = "enforce", deserialize_with = value::word)]
    pub mode: Mode,
    #[config(default = "kill", deserialize_with = value::word)]
    pub leftovers: Leftovers,
    #[config(default = "5s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub leftover_grace: Duration,
    #[config(default = [], deserialize_with = value::list)]
    pub protect: Vec<String>,
}

/// Which volumes a drain frees.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct VolumesConfig {
    #[config(default = [], deserialize_with = value::paths)]
    pub include: Vec<PathBuf>,
    #[config(default = [], deserialize_with = value::paths)]
    pub exclude: Vec<PathBuf>,
}

/// Which units a drain stops.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct StandaloneConfig {
    #[config(default = [], deserialize_with = value::list)]
    pub units: Vec<UnitName>,
}

/// How an outside orchestrator is told of a drain.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct ExternalConfig {
    #[config(default = [], deserialize_with = value::command)]
    pub command: Vec<String>,
    #[config(deserialize_with = value::parsed)]
    pub webhook: Option<Url>,
    #[config(default = "30s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub timeout: Duration,
}

/// The load balancers that workloads are withdrawn from.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct TrafficConfig {
    #[config(default = [], deserialize_with = value::list)]
    #[serde(serialize_with = "values::show_proxies")]
    pub haproxy: Vec<Proxy>,
    #[config(default = [], deserialize_with = value::command)]
    pub command: Vec<String>,
    #[config(default = "30s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub timeout: Duration,
    #[config(default = "3s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub quiet: Duration,
    #[config(default = {}, deserialize_with = values::unit_policies)]
    #[serde(serialize_with = "values::show_unit_policies")]
    pub units: BTreeMap<Text, TrafficPolicy>,
}

/// This node's part in rolls.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct RollConfig {
    #[config(default = [], deserialize_with = value::words)]
    pub obey: Vec<Action>,
    #[config(default = false, deserialize_with = value::flag)]
    pub reboot_when_required: bool,
    #[config(default = "/run/reboot-required", deserialize_with = value::path)]
    pub sentinel: PathBuf,
    #[config(deserialize_with = value::parsed)]
    pub window: Option<Window>,
}

/// An autoscaler's commands.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct HooksConfig {
    #[config(default = [], deserialize_with = value::command)]
    pub notice: Vec<String>,
    #[config(default = "5s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub notice_interval: Duration,
    #[config(default = "25s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub notice_deadline: Duration,
    #[config(default = [], deserialize_with = value::command)]
    pub on_drained: Vec<String>,
}

/// Where facts are sent, and how many are kept.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct FactsConfig {
    #[config(deserialize_with = values::secure_url)]
    pub webhook: Option<Url>,
    #[config(deserialize_with = value::path)]
    pub ca_file: Option<PathBuf>,
    #[config(default = 2000, deserialize_with = values::fact_count)]
    pub keep: usize,
}
