//! The load balancers: taking a workload out of them, and putting it back.
//!
//! The model decides when. What is in the ledger and is not wanted out is put back, so a resume, a
//! boot and a withdrawal that was thought better of are all undone in the same way.

mod command;
mod haproxy;
mod ledger;
mod restore;
#[cfg(test)]
mod tests;
mod withdraw;

use std::path::Path;

use tokio::sync::Mutex;

use crate::config::TrafficConfig;
pub use haproxy::Proxy;
use ledger::Ledger;

pub struct Balancers {
    config: TrafficConfig,
    /// Held while a proxy is changed, so that each look sees the last change.
    ledger: Mutex<Ledger>,
}

impl Balancers {
    pub fn new(config: TrafficConfig, state_dir: &Path) -> Self {
        Self { config, ledger: Mutex::new(Ledger::open(state_dir)) }
    }
}
