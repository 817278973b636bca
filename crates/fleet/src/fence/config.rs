//! The `[controller.fence]` section of the configuration.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserializer, Serialize};
use support::value;

/// What is known of an agent from its source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgentKind {
    Ipmi,
    Redfish,
    /// It finds the machine by `plug`, which may be an instance's id or a UUID.
    ByPlug,
    /// It may ignore `plug`.
    Other,
}

impl AgentKind {
    /// A BMC reports a chassis's power, which no saved or paused machine can be mistaken for.
    pub fn is_bmc(self) -> bool {
        matches!(self, Self::Ipmi | Self::Redfish)
    }
}

/// docs/configuration.md describes each key.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct FenceConfig {
    #[config(deserialize_with = value::name)]
    pub agent: Option<String>,
    #[config(default = "/etc/node-watcher-fence/devices.toml", deserialize_with = value::path)]
    pub devices_file: PathBuf,
    #[config(default = "30s", deserialize_with = silence)]
    #[serde(with = "value::as_text")]
    pub silence: Duration,
    #[config(default = "20s", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub status_timeout: Duration,
    #[config(default = "2m", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub off_timeout: Duration,
    #[config(default = "2m", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub evacuation_timeout: Duration,
    #[config(default = false, deserialize_with = value::flag)]
    pub power_on: bool,
    #[config(default = true, deserialize_with = value::flag)]
    pub check_identity: bool,
    #[config(default = false, deserialize_with = value::flag)]
    pub trust_off: bool,
    #[config(default = "1h", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub check_interval: Duration,
    #[config(default = 25, deserialize_with = percent)]
    pub max_silent_percent: usize,
    #[config(default = 1, deserialize_with = fence_count)]
    pub max_concurrent: usize,
    #[config(default = 3, deserialize_with = fence_count)]
    pub max_per_hour: usize,
}

impl FenceConfig {
    /// The agent's name, without its directory.
    pub fn agent_name(&self) -> &str {
        self.agent.as_deref().and_then(|it| it.rsplit('/').next()).unwrap_or_default()
    }

    /// Whether the agent's "off" needs no confirmation by the power command.
    pub fn is_off_trusted(&self) -> bool {
        self.trust_off || self.agent_kind().is_bmc()
    }

    pub(super) fn agent_kind(&self) -> AgentKind {
        match self.agent_name().strip_prefix("fence_").unwrap_or_default() {
            "ipmilan" | "ipmilanplus" | "idrac" | "ilo3" | "ilo4" | "ilo5" | "imm" => {
                AgentKind::Ipmi
            }
            "redfish" => AgentKind::Redfish,
            "virsh" | "aws" | "gce" | "openstack" | "azure_arm" | "vmware_soap" => {
                AgentKind::ByPlug
            }
            _ => AgentKind::Other,
        }
    }
}

fn silence<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let silence = value::duration(from)?;
    if silence < Duration::from_secs(10) {
        return Err(serde::de::Error::custom("must be at least 10s"));
    }
    Ok(silence)
}

fn percent<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    value::count(from, 0, 49)
}

/// An hour's fences have to fit into one Nomad Variable.
fn fence_count<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    value::count(from, 1, 30)
}
