//! The daemon's connection to Nomad, and what it remembers between requests.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use tokio::sync::Mutex;

use crate::api::Api;
use crate::config::NomadConfig;
use crate::eligibility::Marks;
use crate::group_lock::GroupLock;
use crate::identity::Identity;

pub struct Nomad {
    pub(crate) config: NomadConfig,
    pub(crate) marks: Marks,
    /// As it was last found out. It has to outlast the agent.
    pub(crate) identity: Mutex<Option<Identity>>,
    /// Allocations are stopped one request at a time, so that each check sees the last one's effect.
    pub(crate) evicting: Mutex<()>,
    /// By allocation.
    pub(crate) group_locks: Mutex<BTreeMap<String, GroupLock>>,
}

impl Nomad {
    pub fn new(config: NomadConfig, state_dir: &Path, boot_id: &str) -> Self {
        let marks = Marks::open(state_dir, boot_id);
        Self {
            config,
            marks,
            identity: Mutex::default(),
            evicting: Mutex::default(),
            group_locks: Mutex::default(),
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
