//! Putting back what was withdrawn, once it is healthy.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use facts::text::{Text, listed, one_line};
use futures_util::future::join_all;
use tokio::net::TcpStream;

use super::ledger::{Entry, Place};
use super::{Balancers, command};

/// What one pass over the ledger came to. Each text is a sentence.
#[derive(Debug, Default)]
pub struct Restoration {
    pub restored: Vec<String>,
    pub waiting: Vec<String>,
    pub failure: Option<String>,
}

impl Balancers {
    /// `is_kept` says whether a workload is to stay out. With `workloads_have_moved`, one that has not
    /// come back is taken to run elsewhere.
    pub async fn restore(
        &self,
        is_kept: impl Fn(&Text) -> bool,
        workloads_have_moved: bool,
    ) -> Restoration {
        let mut result = Restoration::default();
        let entries = self.ledger.lock().await.entries.clone();
        for entry in entries.iter().filter(|it| !is_kept(&it.id)) {
            let answers = match &entry.place {
                Place::Haproxy { address, .. } => accepts(address).await,
                Place::Command { endpoints } => {
                    join_all(endpoints.iter().map(accepts)).await.contains(&true)
                }
            };
            let _alone = self.alone_with(&entry.id).await;
            if is_kept(&entry.id) || self.remote.lock().await.contains(&entry.id) {
                continue;
            }
            let has_moved = workloads_have_moved && entry.is_workload && !answers;
            match self.put_back(entry, answers, has_moved).await {
                Ok(place) => {
                    self.ledger.lock().await.remove(entry).await;
                    result
                        .restored
                        .extend(place.map(|it| format!("{} is back in {it}", entry.name)));
                }
                Err(error) => {
                    result.waiting.push(format!(
                        "{} stays withdrawn: {}",
                        entry.name,
                        one_line(error)
                    ));
                }
            }
        }
        result.failure = self.ledger.lock().await.failure.clone();
        result
    }

    /// A server that neither DNS nor a health check looks after stays drained until its port answers.
    pub async fn hand_back(&self, id: &Text) -> Result<()> {
        let _alone = self.alone_with(id).await;
        let (entries, mut failures) = (self.ledger.lock().await.entries.clone(), Vec::new());
        for entry in entries.iter().filter(|it| it.id == *id) {
            match self.put_back(entry, false, true).await {
                Ok(_) => self.ledger.lock().await.remove(entry).await,
                Err(error) if error.is::<Silent>() => {}
                Err(error) => failures.push(one_line(error)),
            }
        }
        ensure!(failures.is_empty(), listed(failures));
        Ok(())
    }

    /// Returns the place that sends it traffic again, or None if there was nothing of ours to undo.
    async fn put_back(
        &self,
        entry: &Entry,
        answers: bool,
        has_moved: bool,
    ) -> Result<Option<String>> {
        let (proxy, address) = match &entry.place {
            Place::Haproxy { proxy, address, .. } => (proxy, *address),
            Place::Command { endpoints } => {
                ensure!(answers || has_moved, Silent(endpoints.clone()));
                ensure!(!self.config.command.is_empty(), "traffic.command is no longer set");
                let event = if answers { "restore" } else { "moved" };
                command::tell(&self.config.command, event, entry, endpoints, true).await?;
                return Ok(answers.then(|| "traffic.command's balancer".to_owned()));
            }
        };
        let servers = match proxy.servers().await {
            Err(_) if !self.config.haproxy.contains(proxy) => return Ok(None),
            servers => servers?,
        };
        let Some(server) = entry.server(proxy, &servers).filter(|it| it.is_drained()) else {
            return Ok(None);
        };
        let is_same = server.address == Some(address);
        match server.check {
            _ if !is_same => {}
            // From here on its health check keeps it out, until something healthy has its place.
            Some(_) if has_moved => proxy.set(server, "health down").await?,
            None if has_moved && server.is_resolved => {}
            _ if !answers => bail!(Silent([address].into())),
            Some(false) => bail!("the health check of {server} at HAProxy {proxy} does not pass"),
            Some(true) | None => {}
        }
        proxy.set(server, "state ready").await?;
        Ok((is_same && answers).then(|| format!("HAProxy {proxy} ({server})")))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("nothing listens at {}", listed(.0))]
struct Silent(BTreeSet<SocketAddr>);

async fn accepts(address: &SocketAddr) -> bool {
    let connected = tokio::time::timeout(Duration::from_secs(1), TcpStream::connect(address)).await;
    matches!(connected, Ok(Ok(_)))
}
