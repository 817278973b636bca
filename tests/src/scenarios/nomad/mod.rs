//! With a real Nomad.

pub mod any_stop;
pub mod command;
pub mod csi;
pub mod dead_node;
pub mod failover;
pub mod in_place;
pub mod moves;
pub mod poweroff;
pub mod restart;
pub mod roll;
mod solo;
pub mod surge;
pub mod surge_counts;
pub mod traffic;

use anyhow::Result;
use serde_json::Value;

use crate::guest::Guest;
use crate::nomad::TOOL;
use crate::release::Version;
use crate::site::Site;

fn guest(site: &Site, name: &str) -> Result<Guest> {
    guest_of(site, Version::Current, name)
}

pub fn guest_of(site: &Site, version: Version, name: &str) -> Result<Guest> {
    version.guest(site, name, &[TOOL.find(&site.lab.cache)?])
}

fn id(allocation: &Value) -> &str {
    allocation["ID"].as_str().unwrap_or_default()
}

/// Waits until the daemon has read Nomad and delivered its facts, with nothing to complain of.
pub fn until_well(guest: &mut Guest) -> Result<Value> {
    guest.until_status("the daemon to be well", |status| {
        status["problems"] == serde_json::json!([])
            && status["last_delivered"] == status["last_fact"]
    })
}
