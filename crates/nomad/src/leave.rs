//! Removes the node from the cluster. An agent that runs would register it again, so the purge
//! comes after the agent has stopped, and has to go to a server.

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use crate::address::Address;
use crate::api::{Api, Rejection, Route};
use crate::endpoint::Endpoint;
use crate::identity::Identity;
use crate::node::Nomad;

impl Nomad {
    /// The agent is stopped only once a server has been seen to answer.
    pub async fn leave(&self, stop_agent: impl Future<Output = Result<()>>) -> Result<()> {
        let (local, known) = self.open().await?;
        let identity = self.identify(&local).await.unwrap_or(known);
        let mut failure = anyhow!("the agent knows none");
        for endpoint in self.servers(&local.endpoint, &identity) {
            let api = tokio::task::spawn_blocking(|| Api::at(endpoint)).await??;
            match api.get::<Value>(Route::to(&["nodes"]).with("prefix", &identity.node)).await {
                Ok(_) => {
                    stop_agent.await?;
                    purge(&api, &identity.node).await?;
                    self.marks.set(None).await;
                    return Ok(());
                }
                Err(error) => failure = error,
            }
        }
        Err(failure.context("no server's HTTP port answers; set nomad.servers"))
    }

    /// Unless they are configured, the servers are taken to serve HTTP as the agent does.
    pub(crate) fn servers(&self, local: &Endpoint, identity: &Identity) -> Vec<Endpoint> {
        let at = |address: Address| Endpoint { address, ..local.clone() };
        if !self.config.servers.is_empty()
            || !local.address.is_local() && identity.servers.is_empty()
        {
            let configured = self.config.servers.iter().chain([&local.address]).cloned();
            return configured.take(self.config.servers.len().max(1)).map(at).collect();
        }
        let (port, secure) = match local.address {
            Address::Tcp { port, secure, .. } => (port, secure),
            Address::Unix(_) => (4646, local.tls.ca_file.is_some()),
        };
        let server = |host: &String| {
            let mut endpoint = at(Address::Tcp { host: host.clone(), port, secure });
            endpoint.tls.server_name = Some(format!("server.{}.nomad", identity.region));
            endpoint
        };
        identity.servers.iter().map(server).collect()
    }
}

async fn purge(api: &Api, node: &str) -> Result<()> {
    let is_gone = |it: &Rejection| it.text.contains("node not found");
    match api.put::<Value>(Route::to(&["node", node, "purge"]), json!({})).await {
        Err(error) if !error.downcast_ref().is_some_and(is_gone) => Err(error),
        _ => Ok(()),
    }
}
