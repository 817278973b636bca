//! The chart's agents, as an operator's machine finds and reaches them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use facts::text::Text;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Portforwarder};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::client::{ask, client, read_config};
use crate::controller::{KubernetesController, has_our_taints};
use crate::cordon;
use crate::pods::has_condition;

const LABEL: &str = "app=node-watcher-agent";

pub struct Agents {
    client: Client,
    namespace: String,
}

pub struct NodeAgent {
    pub name: Text,
    pub is_agent_ready: bool,
    pub has_our_taints: bool,
    is_up: bool,
    has_agent: bool,
    /// The name of its agent's pod, if that is running.
    pod: Option<String>,
}

impl NodeAgent {
    /// The node is up, and its agent's pod is there but does not run.
    pub fn is_agent_down(&self) -> bool {
        self.is_up && self.has_agent && self.pod.is_none()
    }

    pub fn is_reachable(&self) -> bool {
        self.is_up && self.pod.is_some()
    }
}

impl Agents {
    pub fn controller(&self) -> KubernetesController {
        KubernetesController::new(self.client.clone(), &self.namespace, false)
    }

    /// Without a file or a context, as kubectl or a pod would find its credential.
    pub async fn open(
        kubeconfig: Option<PathBuf>,
        context: Option<String>,
        namespace: String,
    ) -> Result<Self> {
        let config = match context {
            None => read_config(kubeconfig).await?,
            context => {
                // The parser's own message would quote the file, keys and all.
                let file = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from).ok();
                let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
                Config::from_custom_kubeconfig(
                    file.context("the kubeconfig cannot be read")?,
                    &options,
                )
                .await?
            }
        };
        Ok(Self { client: client(config).await?, namespace })
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Every node, in order of name.
    pub async fn list(&self) -> Result<Vec<NodeAgent>> {
        let pods = ask(self.pods().list(&ListParams::default().labels(LABEL))).await?.items;
        let runs = |pod: &&Pod| {
            let mut containers = pod.status.iter().flat_map(|it| &it.container_statuses).flatten();
            pod.metadata.deletion_timestamp.is_none()
                && containers.any(|it| it.state.as_ref().is_some_and(|it| it.running.is_some()))
        };
        let by_node: BTreeMap<&String, &Pod> = pods
            .iter()
            .filter(runs)
            .filter_map(|it| Some((it.spec.as_ref()?.node_name.as_ref()?, it)))
            .collect();
        let nodes = ask(Api::<Node>::all(self.client.clone()).list(&ListParams::default())).await?;
        let with_agent: BTreeSet<&String> =
            pods.iter().filter_map(|it| it.spec.as_ref()?.node_name.as_ref()).collect();
        let agent = |node: Node| {
            let pod = by_node.get(&node.name_any());
            NodeAgent {
                name: Text::new(node.name_any()),
                is_agent_ready: pod.is_some_and(|it| has_condition(it, "Ready")),
                has_our_taints: has_our_taints(&node),
                has_agent: with_agent.contains(&node.name_any()),
                is_up: cordon::is_ready(&node),
                pod: pod.map(|it| it.name_any()),
            }
        };
        Ok(nodes.into_iter().map(agent).collect())
    }

    pub async fn of_node(&self, name: &str) -> Result<NodeAgent> {
        let name = Text::new(name);
        self.list()
            .await?
            .into_iter()
            .find(|it| it.name == name)
            .with_context(|| format!("there is no node {name}"))
    }

    /// A port-forward to its agent. The second is to be kept for as long as the first is used.
    pub async fn connect(
        &self,
        node: &NodeAgent,
        port: u16,
    ) -> Result<(impl AsyncRead + AsyncWrite + Unpin + use<>, Portforwarder)> {
        ensure!(node.is_up, "it is not Ready");
        let pod = node.pod.as_ref().with_context(|| {
            format!("no agent of the namespace {} runs on it", Text::new(&self.namespace))
        })?;
        let needs = || {
            format!(
                "reaching its agent, which needs get and create on pods/portforward in {}",
                Text::new(&self.namespace)
            )
        };
        let mut forwarder = ask(self.pods().portforward(pod, &[port])).await.with_context(needs)?;
        Ok((forwarder.take_stream(port).context("the port was not forwarded")?, forwarder))
    }
}
