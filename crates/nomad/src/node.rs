//! The daemon's connection to Nomad, and what it remembers between requests.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use model::cluster::Data;
use serde_json::Value;
use tokio::sync::{Mutex, watch};

use crate::api::{Api, Route};
use crate::config::NomadConfig;
use crate::eligibility::Marks;
use crate::identity::{Identity, work_out};

pub struct Nomad {
    pub(crate) config: NomadConfig,
    pub(crate) marks: Marks,
    pub(crate) boot_id: String,
    /// The agent may be dead, so the controller may have a request.
    pub(crate) watch_has_failed: watch::Sender<bool>,
    /// As it was last found out. It has to outlast the agent.
    pub(crate) identity: Mutex<Option<Identity>>,
    /// Allocations are stopped one request at a time, so that each check sees the last one's effect.
    pub(crate) evicting: Mutex<()>,
    /// By allocation.
    pub(crate) group_locks: Mutex<BTreeMap<String, GroupLock>>,
    /// What became of each allocation's disk. It is checked once, as soon as its copy has ended.
    pub(crate) copies: Mutex<BTreeMap<String, Data>>,
}

impl Nomad {
    pub(crate) async fn identify(&self, api: &Api) -> Result<Identity> {
        let agent = api.get::<Value>(Route::to(&["agent", "self"])).await;
        let (is_local, data_dir) = (api.endpoint.address.is_local(), self.config.data_dir.clone());
        let found =
            tokio::task::spawn_blocking(move || work_out(agent, is_local, data_dir)).await??;
        let mut known = self.identity.lock().await;
        // What is on disk says nothing of the servers.
        if let Some(known) =
            known.as_ref().filter(|it| it.node == found.node && found.servers.is_empty())
        {
            return Ok(known.clone());
        }
        *known = Some(found.clone());
        Ok(found)
    }

    pub fn new(config: NomadConfig, state_dir: &Path, boot_id: &str) -> Self {
        let marks = Marks::open(state_dir, boot_id);
        Self {
            config,
            marks,
            boot_id: boot_id.to_owned(),
            watch_has_failed: watch::Sender::default(),
            identity: Mutex::default(),
            evicting: Mutex::default(),
            group_locks: Mutex::default(),
            copies: Mutex::default(),
        }
    }

    /// The token and the certificates are read each time, so that they can be replaced.
    pub(crate) async fn open(&self) -> Result<(Api, Identity)> {
        let api = Api::open(&self.config).await?;
        let known = self.identity.lock().await.clone();
        let identity = match known {
            Some(identity) => identity,
            None => self.identify(&api).await?,
        };
        Ok((api, identity))
    }
}

/// A lock that expires by itself unless it is renewed.
#[derive(Clone)]
pub struct GroupLock {
    pub(crate) variable: Route,
    pub(crate) lock: Value,
}
