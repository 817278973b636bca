//! The load balancers: taking a workload out of them, and putting it back.
//!
//! The model decides when. What is in the ledger and is not wanted out is put back, so a resume, a
//! boot and a withdrawal that was thought better of are all undone in the same way.

mod command;
mod haproxy;
mod ledger;
mod remote;
mod restore;
#[cfg(test)]
mod tests;
mod withdraw;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use facts::text::Text;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::config::TrafficConfig;
use ledger::Ledger;

pub struct Balancers {
    config: TrafficConfig,
    /// Held while a proxy is changed, so that each look sees the last change.
    ledger: Mutex<Ledger>,
    workloads: Mutex<BTreeMap<Text, Arc<Mutex<()>>>>,
    /// The workloads on other nodes that are being kept out.
    remote: Mutex<BTreeSet<Text>>,
}

impl Balancers {
    pub fn new(config: TrafficConfig, state_dir: &Path) -> Self {
        Self {
            config,
            ledger: Mutex::new(Ledger::open(state_dir)),
            workloads: Mutex::default(),
            remote: Mutex::default(),
        }
    }

    /// Keeps a workload's withdrawal and its undoing from crossing.
    async fn alone_with(&self, id: &Text) -> OwnedMutexGuard<()> {
        let mut workloads = self.workloads.lock().await;
        workloads.retain(|_, lock| Arc::strong_count(lock) > 1);
        let lock = workloads.entry(id.clone()).or_default().clone();
        drop(workloads);
        lock.lock_owned().await
    }
}
