//! Opens the daemon's session with the API server, and finds out which node this is.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use facts::log::files;
use futures_util::FutureExt;
use futures_util::future::select_ok;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::{Endpoints, Node};
use kube::api::PostParams;
use kube::config::Kubeconfig;
use kube::{Api, Client, Config};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use crate::client::{Session, ask, client, read_config};
use crate::kubelet::{Kubelet, USUAL_KUBECONFIGS, USUAL_ROOT};
use crate::node::Kubernetes;

/// kubelet replaces its certificate long before that expires, so this is soon enough to read it again.
const LIFETIME: Duration = Duration::from_secs(300);

/// For /proc, and for the state directory.
pub(crate) const FILE_TIMEOUT: Duration = Duration::from_secs(3);

/// What has to be known while kubelet is stopped, even by a daemon that starts then.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Known {
    kubelet: Kubelet,
    /// The API servers' own addresses, where kubelet reaches them through a proxy on this machine.
    servers: Vec<SocketAddr>,
}

impl Kubernetes {
    pub(crate) async fn session(&self) -> Result<Session> {
        let known = self.session.lock().await.clone();
        if let Some(session) = known.filter(|it| it.opened.elapsed() < LIFETIME) {
            return Ok(session);
        }
        let config = self.credential().await?;
        let client = match is_proxied(&config) {
            true => self.through_or_past_proxy(config).await?,
            false => client(config).await?,
        };
        let session =
            Session { node: self.node_name(&client).await?, client, opened: Instant::now() };
        *self.session.lock().await = Some(session.clone());
        Ok(session)
    }

    /// Fails if the proxy is a part of the agent, and there is no way past it.
    pub(crate) async fn try_without_agent(&self) -> Result<()> {
        let (config, unit) =
            (self.credential().await?, self.kubelet().await.unit.unwrap_or_default());
        if is_proxied(&config) && ["k3s", "rke2"].iter().any(|it| unit.as_str().starts_with(it)) {
            self.past_proxy(config).await?;
        }
        Ok(())
    }

    /// kubelet's directory, with its links resolved.
    pub(crate) async fn root(&self) -> PathBuf {
        let root =
            self.config.root_dir.clone().or(self.kubelet().await.root).unwrap_or(USUAL_ROOT.into());
        let path = root.clone();
        match timeout(FILE_TIMEOUT, spawn_blocking(move || path.canonicalize())).await {
            Ok(Ok(Ok(resolved))) => resolved,
            _ => root,
        }
    }

    /// As it runs now, or else as it last did.
    async fn kubelet(&self) -> Kubelet {
        if let Ok(Ok(Some(found))) = timeout(FILE_TIMEOUT, spawn_blocking(Kubelet::find)).await {
            self.remember(|known| {
                known.kubelet = Kubelet { root: found.root.or(known.kubelet.root.take()), ..found }
            })
            .await;
        }
        self.known.lock().await.kubelet.clone()
    }

    async fn remember(&self, change: impl FnOnce(&mut Known)) {
        let mut known = self.known.lock().await;
        let before = known.clone();
        change(&mut known);
        if *known != before {
            let (file, copy) = (self.known_file.clone(), known.clone());
            // Without the file, only a daemon that starts while kubelet is stopped is worse off.
            let _ = timeout(FILE_TIMEOUT, spawn_blocking(move || files::store(&file, copy))).await;
        }
    }

    async fn credential(&self) -> Result<Config> {
        if let Some(file) = &self.config.kubeconfig {
            return read_config(Some(file.clone())).await;
        }
        let own = self.kubelet().await.kubeconfig.filter(|it| it.exists());
        // OpenShift has kubelet's configuration where kubeadm has its kubeconfig.
        let is_kubeconfig =
            |file: &&str| Kubeconfig::read_from(file).is_ok_and(|it| !it.clusters.is_empty());
        let file =
            own.or_else(|| USUAL_KUBECONFIGS.into_iter().find(is_kubeconfig).map(PathBuf::from));
        read_config(Some(
            file.context("kubelet's kubeconfig is not found; set kubernetes.kubeconfig")?,
        ))
        .await
    }

    /// In k3s and RKE2 the proxy is a part of the agent, which a drain may have to stop.
    async fn through_or_past_proxy(&self, config: Config) -> Result<Client> {
        let proxied = client(config.clone()).await?;
        if let Err(error) = ask(proxied.apiserver_version()).await {
            return self.past_proxy(config).await.map_err(|_| error);
        }
        if let Ok(endpoints) =
            ask(Api::<Endpoints>::namespaced(proxied.clone(), "default").get("kubernetes")).await
        {
            self.remember(|known| known.servers = addresses(&endpoints)).await;
        }
        Ok(proxied)
    }

    /// The first of the API servers to answer.
    async fn past_proxy(&self, mut config: Config) -> Result<Client> {
        let servers = self.known.lock().await.servers.clone();
        ensure!(!servers.is_empty(), "the API servers' own addresses are not known");
        // The proxy passes TLS through, so their certificates have its name.
        config.tls_server_name = config.tls_server_name.clone().or(Some(host(&config).to_owned()));
        let attempt = |server: SocketAddr| {
            let mut config = config.clone();
            async move {
                config.cluster_url = format!("https://{server}").parse()?;
                let direct = client(config).await?;
                ask(direct.apiserver_version()).await.map(|_| direct)
            }
            .boxed()
        };
        Ok(select_ok(servers.into_iter().map(attempt)).await?.0)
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

fn host(config: &Config) -> &str {
    config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_proxied(config: &Config) -> bool {
    host(config) == "localhost" || host(config).parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

fn addresses(endpoints: &Endpoints) -> Vec<SocketAddr> {
    let mut all = Vec::new();
    for subset in endpoints.subsets.iter().flatten() {
        let port = subset.ports.iter().flatten().find_map(|it| u16::try_from(it.port).ok());
        let ips = subset.addresses.iter().flatten();
        all.extend(ips.filter_map(|it| Some(SocketAddr::new(it.ip.parse().ok()?, port?))));
    }
    all
}
