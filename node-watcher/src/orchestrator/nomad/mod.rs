//! Nomad, through the local agent's HTTP API.
//!
//! The node is made ineligible and each allocation is stopped in its turn. Nomad's own drain is not
//! used: it stops the next allocation even after an unhealthy replacement, and stops a plugin that
//! is a service before the volumes are unmounted.

pub mod access;
pub mod api;
mod eligibility;
mod endpoint;
mod evict;
mod forecast;
mod identity;
mod leave;
pub mod mail;
pub mod records;
pub mod succession;
#[cfg(test)]
mod tests;
mod tls;
mod trial;
mod turns;
mod variables;
pub mod view;
pub mod watch;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use tokio::sync::Mutex;

use crate::config::NomadConfig;
use api::Api;
use eligibility::Marks;
pub use endpoint::Address;
use identity::Identity;

pub struct Nomad {
    config: NomadConfig,
    marks: Marks,
    /// As it was last found out. It has to outlast the agent.
    identity: Mutex<Option<Identity>>,
    /// Allocations are stopped one request at a time, so that each check sees the last one's effect.
    evicting: Mutex<()>,
    /// By allocation.
    turns: Mutex<BTreeMap<String, turns::Turn>>,
}

impl Nomad {
    pub fn new(config: NomadConfig, state_dir: &Path, boot_id: &str) -> Self {
        let marks = Marks::open(state_dir, boot_id);
        Self {
            config,
            marks,
            identity: Mutex::default(),
            evicting: Mutex::default(),
            turns: Mutex::default(),
        }
    }

    /// The token and the certificates are read each time, so that they can be replaced.
    async fn open(&self) -> Result<(Api, Identity)> {
        let api = Api::open(&self.config).await?;
        let known = self.identity.lock().await.clone();
        let identity = match known {
            Some(identity) => identity,
            None => self.identify(&api).await?,
        };
        Ok((api, identity))
    }
}
