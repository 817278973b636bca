//! Kubernetes, with no more rights than kubelet has.

mod attachments;
pub mod client;
mod cordon;
pub mod events;
mod evict;
pub mod mail;
mod pods;
mod publish;
mod replacements;
mod selector;
#[cfg(test)]
mod tests;
mod traffic;
mod trial;
pub mod watch;

use tokio::sync::Mutex;

use crate::config::KubernetesConfig;
pub use attachments::{attachment_name, claim_of};
use client::Session;
pub use cordon::{is_cordoned_by_others, is_schedulable, unready};
pub use pods::{belongs_to_node, controller, has_condition, is_finished};
pub use publish::{FACT, ROTATIONS};
pub use selector::Selector;

/// Our name in a Node's managed fields and in Events.
pub const MANAGER: &str = "node-watcher";

pub struct Kubernetes {
    config: KubernetesConfig,
    boot_id: String,
    session: Mutex<Option<Session>>,
    /// The newest fact that has had its Event. None until the first has been published.
    announced: Mutex<Option<u64>>,
    /// Held while a readiness gate is shut.
    shutting: Mutex<()>,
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
