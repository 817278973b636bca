//! Opens the daemon's session with the API server, and finds out which node this is.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::Node;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::Instant;

use crate::client::{Session, ask, connect};
use crate::node::Kubernetes;

/// kubelet replaces its certificate long before that expires, so this is soon enough to read it again.
const LIFETIME: Duration = Duration::from_secs(300);

/// Those of kubeadm, of the cloud providers, of k3s and of RKE2.
const USUAL: [&str; 4] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
];

impl Kubernetes {
    pub(crate) async fn session(&self) -> Result<Session> {
        let known = self.session.lock().await.clone();
        if let Some(session) = known.filter(|it| it.opened.elapsed() < LIFETIME) {
            return Ok(session);
        }
        let usual = || USUAL.iter().map(Path::new).find(|file| file.exists()).map(Path::to_owned);
        let file = self.config.kubeconfig.clone().or_else(usual);
        let client = connect(Some(
            file.context("kubelet's kubeconfig is not found; set kubernetes.kubeconfig")?,
        ))
        .await?;
        let session =
            Session { node: self.node_name(&client).await?, client, opened: Instant::now() };
        *self.session.lock().await = Some(session.clone());
        Ok(session)
    }

    /// The next request gets a new connection, with the certificate that is on disk then.
    pub(crate) async fn end_session(&self) {
        *self.session.lock().await = None;
    }

    async fn node_name(&self, client: &Client) -> Result<String> {
        if let Some(name) = &self.config.node_name {
            return Ok(name.clone());
        }
        let reviews: Api<SelfSubjectReview> = Api::all(client.clone());
        let review = ask(reviews.create(&PostParams::default(), &Default::default())).await?;
        let user = review.status.and_then(|it| it.user_info?.username).unwrap_or_default();
        if let Some(name) = user.strip_prefix("system:node:") {
            return Ok(name.to_owned());
        }
        // A wrong guess would drain some other machine.
        let guess = nix::unistd::gethostname()?.to_string_lossy().to_lowercase();
        let node: Node =
            ask(Api::all(client.clone()).get(&guess)).await.context("set kubernetes.node_name")?;
        let theirs = node.status.and_then(|it| it.node_info).unwrap_or_default().machine_id;
        let ours = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
        ensure!(
            theirs == ours.trim(),
            "the node with this host's name is another machine; set kubernetes.node_name"
        );
        Ok(guess)
    }
}
