//! A controller's settings, metrics and name. `leader.rs` runs it.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Result, bail};
use ring::rand::{SystemRandom, generate};

use crate::config::ControllerConfig;
use crate::fence::agent::{FenceAgent, PowerSwitch};
use crate::member::Heartbeat;
use crate::metrics::Metrics;

pub struct Controller {
    pub config: ControllerConfig,
    pub metrics: Metrics,
    pub dry_run: bool,
    pub(crate) name: String,
    /// None while fencing is off.
    pub(crate) switch: Option<Arc<dyn PowerSwitch>>,
    /// The machine that it runs on. A container has a name of its own, but its host's boot id.
    pub(crate) host_name: String,
    pub(crate) boot_id: String,
    /// The last heartbeat of its own node, when it last left the lead to another for that.
    pub(crate) stood_back_at: Cell<Option<Heartbeat>>,
    requests: Cell<u64>,
}

impl Controller {
    pub fn new(config: ControllerConfig, metrics: Metrics, dry_run: bool) -> Result<Self> {
        let Ok(random) = generate::<[u8; 6]>(&SystemRandom::new()) else {
            bail!("no random numbers")
        };
        let host_name = nix::unistd::gethostname()?.display().to_string();
        let name = format!("{host_name}-{}", hex::encode(random.expose()));
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let switch = FenceAgent::open(&config)?.map(|it| Arc::new(it) as Arc<dyn PowerSwitch>);
        Ok(Self {
            config,
            metrics,
            dry_run,
            name,
            switch,
            host_name,
            boot_id: boot_id.trim().replace('-', ""),
            stood_back_at: Cell::new(None),
            requests: Cell::new(0),
        })
    }

    pub(crate) fn runs_on(&self, node: &str, boot: Option<&String>) -> bool {
        node.eq_ignore_ascii_case(&self.host_name) || boot == Some(&self.boot_id)
    }

    pub(crate) fn next_request_id(&self) -> String {
        self.requests.update(|count| count + 1);
        format!("{}-{}", self.name, self.requests.get())
    }
}
