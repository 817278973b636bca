//! `controller`

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use fleet::controller::Controller;
use fleet::metrics::Metrics;
use kubernetes::controller::KubernetesController;
use kubernetes::roll::KubernetesFleet;
use model::settings::OrchestratorKind;
use nomad::controller::NomadController;
use nomad::roll::NomadFleet;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::daemon::http;
use crate::report::journal;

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

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("binding {address}"))
}

async fn control(config: Config, dry_run: bool) -> Result<()> {
    let metrics = Metrics::new()?;
    fleet::node_record::enrolled(&config.controller)?;
    if let Some(address) = config.controller.listen.0 {
        tokio::spawn(http::serve(
            bind(address).await?,
            http::Site::Controller(metrics.registry.clone()),
        ));
    }
    let controller = Controller::new(config.controller.clone(), metrics, dry_run)?;
    let is_fencing = config.controller.fence.agent.is_some();
    match config.orchestrator.kind.unwrap_or(OrchestratorKind::Kubernetes) {
        OrchestratorKind::Kubernetes => {
            let namespace = config.controller.namespace.as_deref();
            if let Some(address) = config.controller.webhook_listen.0.filter(|_| !dry_run) {
                tokio::spawn(kubernetes::hold::serve(
                    bind(address).await?,
                    config.kubernetes.clone(),
                ));
            }
            controller
                .run(
                    async || {
                        KubernetesController::open(&config.kubernetes, namespace, is_fencing).await
                    },
                    async || KubernetesFleet::open(&config.kubernetes).await,
                )
                .await
        }
        OrchestratorKind::Nomad => {
            controller
                .run(
                    async || Ok(NomadController::new(&config.nomad, is_fencing)),
                    async || NomadFleet::open(&config.nomad).await,
                )
                .await
        }
        kind => bail!("the controller needs a cluster, and orchestrator.kind is {kind}"),
    }
}
