//! The daemon's connection to Kubernetes, and what it remembers between requests.

use crate::client::Session;
use crate::config::KubernetesConfig;
use tokio::sync::Mutex;

pub struct Kubernetes {
    pub(crate) config: KubernetesConfig,
    pub(crate) boot_id: String,
    pub(crate) session: Mutex<Option<Session>>,
    /// The newest fact that has had its Event. None until the first has been published.
    pub(crate) announced: Mutex<Option<u64>>,
    /// Held while a readiness gate is shut.
    pub(crate) shutting: Mutex<()>,
}

impl Kubernetes {
    pub fn new(config: KubernetesConfig, boot_id: &str) -> Self {
        Self {
            config,
            boot_id: boot_id.to_owned(),
            session: Mutex::default(),
            announced: Mutex::default(),
            shutting: Mutex::default(),
        }
    }
}
