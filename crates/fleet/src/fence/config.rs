//! The `[controller.fence]` section of the configuration.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserializer, Serialize};
use support::value;

/// The agents that report a chassis's power, which no saved or paused machine can be mistaken for.
/// `trust_off` adds to these. All but the last speak IPMI.
const BMC_AGENTS: [&str; 8] = [
    "fence_ipmilan",
    "fence_ipmilanplus",
    "fence_idrac",
    "fence_ilo3",
    "fence_ilo4",
    "fence_ilo5",
    "fence_imm",
    REDFISH,
];
const REDFISH: &str = "fence_redfish";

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
        self.trust_off || BMC_AGENTS.contains(&self.agent_name())
    }

    pub(super) fn speaks_ipmi(&self) -> bool {
        BMC_AGENTS.contains(&self.agent_name()) && self.agent_name() != REDFISH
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
