//! What runs off the node: the controller, which frees the volumes of nodes that are down, and rolls.

mod controller;
mod dossier;
mod kubernetes;
mod marking;
mod metrics;
mod nomad;
mod platform;
mod power;
pub mod roll;
mod ruling;
mod term;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::model::settings::OrchestratorKind;
use crate::report::{http, journal};
use controller::Controller;
use metrics::Metrics;

pub fn run(config: Config, dry_run: bool) -> Result<()> {
    journal::init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            result = control(config, dry_run) => result,
            _ = terminate.recv() => Ok(()),
        }
    });
    runtime.shutdown_background();
    result
}

async fn control(config: Config, dry_run: bool) -> Result<()> {
    let metrics = Metrics::new()?;
    dossier::enrolled(&config.controller)?;
    if let Some(address) = config.controller.listen {
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("binding {address}"))?;
        tokio::spawn(http::serve(listener, http::Site::Controller(metrics.registry.clone())));
    }
    let controller = Controller::new(config.controller.clone(), metrics, dry_run)?;
    match config.orchestrator.unwrap_or(OrchestratorKind::Kubernetes) {
        OrchestratorKind::Kubernetes => {
            controller.run(async || kubernetes::Cluster::open(&config).await).await
        }
        OrchestratorKind::Nomad => {
            controller.run(async || nomad::Cluster::open(&config).await).await
        }
        kind => bail!("the controller needs a cluster, and orchestrator.kind is {kind}"),
    }
}
