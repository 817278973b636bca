//! The `[kubernetes]` section of the configuration.

use fleet::selector::Selector;
use serde::{Serialize, Serializer};
use std::path::PathBuf;
use support::value;

/// docs/configuration.md describes each key.
#[derive(Clone, Debug, PartialEq, Serialize, confique::Config)]
pub struct KubernetesConfig {
    #[config(deserialize_with = value::path)]
    pub kubeconfig: Option<PathBuf>,
    #[config(deserialize_with = value::name)]
    pub node_name: Option<String>,
    #[config(deserialize_with = value::path)]
    #[serde(serialize_with = "or_usual_root")]
    pub root_dir: Option<PathBuf>,
    #[config(default = [], deserialize_with = value::list)]
    pub skip: Vec<Selector>,
    #[config(default = [], deserialize_with = value::list)]
    pub stop_last: Vec<Selector>,
    #[config(default = [], deserialize_with = value::list)]
    pub storage_engines: Vec<Selector>,
    /// None allows it to a roll, and to no other commanded drain.
    #[config(deserialize_with = value::flag)]
    #[serde(serialize_with = "or_false")]
    pub delete_emptydir_data: Option<bool>,
    #[config(default = true, deserialize_with = value::flag)]
    pub wait_for_detach: bool,
    #[config(default = true, deserialize_with = value::flag)]
    pub wait_for_replacements: bool,
    #[config(default = true, deserialize_with = value::flag)]
    pub exclude_from_load_balancers: bool,
    #[config(default = false, deserialize_with = value::flag)]
    pub surge: bool,
}

/// `config show` has always had a value for these two keys, and programs may count on one.
fn or_usual_root<S: Serializer>(root: &Option<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
    root.clone().unwrap_or(crate::kubelet::USUAL_ROOT.into()).serialize(to)
}

fn or_false<S: Serializer>(flag: &Option<bool>, to: S) -> Result<S::Ok, S::Error> {
    flag.unwrap_or(false).serialize(to)
}
