//! The `[kubernetes]` section of the configuration.

use fleet::selector::Selector;
use serde::Serialize;
use std::path::PathBuf;
use support::value;

/// docs/configuration.md describes each key.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct KubernetesConfig {
    #[config(deserialize_with = value::path)]
    pub kubeconfig: Option<PathBuf>,
    #[config(deserialize_with = value::name)]
    pub node_name: Option<String>,
    #[config(default = "/var/lib/kubelet", deserialize_with = value::path)]
    pub root_dir: PathBuf,
    #[config(default = [], deserialize_with = value::list)]
    pub skip: Vec<Selector>,
    #[config(default = [], deserialize_with = value::list)]
    pub stop_last: Vec<Selector>,
    #[config(default = false, deserialize_with = value::flag)]
    pub delete_emptydir_data: bool,
    #[config(default = true, deserialize_with = value::flag)]
    pub wait_for_detach: bool,
    #[config(default = true, deserialize_with = value::flag)]
    pub wait_for_replacements: bool,
    #[config(default = true, deserialize_with = value::flag)]
    pub exclude_from_load_balancers: bool,
}
