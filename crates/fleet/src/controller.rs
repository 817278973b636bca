//! A controller's settings, metrics and name. `leader.rs` runs it.

use anyhow::{Result, bail};
use ring::rand::{SystemRandom, generate};

use crate::config::ControllerConfig;
use crate::metrics::Metrics;

pub struct Controller {
    pub config: ControllerConfig,
    pub metrics: Metrics,
    pub dry_run: bool,
    pub(crate) name: String,
}

impl Controller {
    pub fn new(config: ControllerConfig, metrics: Metrics, dry_run: bool) -> Result<Self> {
        let Ok(random) = generate::<[u8; 6]>(&SystemRandom::new()) else {
            bail!("no random numbers")
        };
        let name =
            format!("{}-{}", nix::unistd::gethostname()?.display(), hex::encode(random.expose()));
        Ok(Self { config, metrics, dry_run, name })
    }
}
