//! The `[controller]` section of the configuration.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserializer, Serialize};
use support::value::{self, Listen};

use crate::fence::config::FenceConfig;

/// docs/configuration.md describes each key.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct ControllerConfig {
    #[config(default = "127.0.0.1:9918", deserialize_with = value::parsed)]
    pub listen: Listen,
    #[config(default = "off", deserialize_with = value::parsed)]
    pub webhook_listen: Listen,
    #[config(deserialize_with = value::name)]
    pub namespace: Option<String>,
    #[config(deserialize_with = value::path)]
    pub keys_file: Option<PathBuf>,
    #[config(default = true, deserialize_with = value::flag)]
    pub trust_on_first_use: bool,
    #[config(default = [], deserialize_with = value::command)]
    pub power_command: Vec<String>,
    #[config(default = "10m", deserialize_with = value::duration)]
    #[serde(with = "value::as_text")]
    pub return_timeout: Duration,
    #[config(default = 3, deserialize_with = node_count)]
    pub max_dead_nodes: usize,
    #[config(default = true, deserialize_with = value::flag)]
    pub reboots: bool,
    #[config(nested)]
    pub fence: FenceConfig,
}

fn node_count<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    value::count(from, 0, 100_000)
}
