//! The daemon's connection to Kubernetes, and what it remembers between requests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use facts::log::files;
use fleet::fence::messages::Request;
use tokio::sync::{Mutex, watch};

use crate::client::Session;
use crate::config::KubernetesConfig;
use crate::placement::Volumes;
use crate::session::Known;

pub struct Kubernetes {
    pub(crate) config: KubernetesConfig,
    pub(crate) boot_id: String,
    pub(crate) session: Mutex<Option<Session>>,
    pub(crate) known: Mutex<Known>,
    pub(crate) known_file: PathBuf,
    /// The PersistentVolumes of each pod, by its uid.
    pub(crate) volumes: Mutex<BTreeMap<String, Volumes>>,
    /// The newest fact that has had its Event. None until the first has been published.
    pub(crate) announced: Mutex<Option<u64>>,
    /// Held while a readiness gate is shut.
    pub(crate) shutting: Mutex<()>,
    /// Held while the requests for surges are changed.
    pub(crate) surge_requests: Mutex<()>,
    /// The controller's request to this node, while it has no answer.
    pub(crate) fence_request: watch::Sender<Option<Request>>,
}

impl Kubernetes {
    pub fn new(config: KubernetesConfig, state_dir: &Path, boot_id: &str) -> Self {
        let known_file = state_dir.join("kubelet.json");
        Self {
            config,
            boot_id: boot_id.to_owned(),
            session: Mutex::default(),
            // All of it is found again once kubelet runs.
            known: Mutex::new(files::load(&known_file).ok().flatten().unwrap_or_default()),
            known_file,
            volumes: Mutex::default(),
            announced: Mutex::default(),
            shutting: Mutex::default(),
            surge_requests: Mutex::default(),
            fence_request: watch::Sender::default(),
        }
    }
}
