//! With a real Kubernetes.

pub mod any_stop;
pub mod command;
pub mod controller;
pub mod dead_node;
pub mod failover;
pub mod failover_refused;
pub mod helm;
pub mod holds;
pub mod layouts;
pub mod leak;
pub mod obstacles;
pub mod patch_cycle;
pub mod poweroff;
pub mod roll;
mod solo;
pub mod surge;
pub mod traffic;
mod workloads;

use anyhow::Result;
use serde_json::Value;

use super::items;
use crate::disk::Disk;
use crate::guest::Guest;
use crate::kubernetes::{KUBELET, Kubernetes};
use crate::release::Version;
use crate::site::Site;

fn guest(site: &Site, name: &str) -> Result<Guest> {
    guest_of(site, Version::Current, name)
}

fn guest_of(site: &Site, version: Version, name: &str) -> Result<Guest> {
    version.guest(site, name, &[KUBELET.find(&site.lab.cache)?])
}

/// Starts the StatefulSet `db` on the guest `one`, with `two`, if there is one, cordoned.
pub fn start_db(cluster: &Kubernetes, has_two: bool) -> Result<Disk> {
    let disk = cluster.site.disk("disk-db")?;
    if has_two {
        cluster.until_ready("csi", "two", 1)?;
        cluster.sh("kubectl cordon two")?;
    }
    cluster.apply("tests/kubernetes/db.yaml")?;
    cluster.until_ready("db", "one", 1)?;
    Ok(disk)
}

fn has_taint(node: &Value, name: &str) -> bool {
    items(&node["spec"]["taints"])
        .iter()
        .any(|it| it["key"].as_str().is_some_and(|key| key.ends_with(name)))
}

fn fact(node: &Value) -> Value {
    let text = node["metadata"]["annotations"]["node-watcher/fact"].as_str().unwrap_or_default();
    serde_json::from_str(text).unwrap_or_default()
}
