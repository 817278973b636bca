//! The `[nomad]` section of the configuration.

use crate::address::Address;
use serde::Serialize;
use std::path::PathBuf;
use support::value;

/// What is unset is taken from the environment, as Nomad's command line takes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, confique::Config)]
pub struct NomadConfig {
    #[config(deserialize_with = value::parsed)]
    pub address: Option<Address>,
    #[config(deserialize_with = value::path)]
    pub token_file: Option<PathBuf>,
    #[config(deserialize_with = value::path)]
    pub ca_file: Option<PathBuf>,
    #[config(deserialize_with = value::path)]
    pub cert_file: Option<PathBuf>,
    #[config(deserialize_with = value::path)]
    pub key_file: Option<PathBuf>,
    #[config(deserialize_with = value::name)]
    pub tls_server_name: Option<String>,
    #[config(deserialize_with = value::name)]
    pub region: Option<String>,
    #[config(deserialize_with = value::name)]
    pub namespace: Option<String>,
    #[config(deserialize_with = value::path)]
    pub data_dir: Option<PathBuf>,
    #[config(default = [], deserialize_with = value::list)]
    pub servers: Vec<Address>,
    #[config(default = [], deserialize_with = value::names)]
    pub stop_last: Vec<String>,
    #[config(default = false, deserialize_with = value::flag)]
    pub surge: bool,
}
