//! Taking a workload out of its load balancers, and keeping it out.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use facts::text::{Text, listed, one_line};
use fleet::node::Cluster;
use futures_util::future::join_all;
use model::traffic::{Target, Withdrawal, WithdrawalOptions};

use super::Balancers;
use super::command::{self, Answer};
use super::haproxy::Server;
use super::ledger::{Entry, Ledger, Place};
use crate::config::Proxy;

/// One proxy's servers, and those of them that are a workload's.
struct Listing<'a> {
    proxy: &'a Proxy,
    all: Vec<Server>,
    own: Vec<Server>,
}

impl<'a> Listing<'a> {
    async fn read(proxy: &'a Proxy, endpoints: &BTreeSet<SocketAddr>) -> Result<Self> {
        let all = proxy.servers().await?;
        let is_own = |it: SocketAddr| {
            endpoints.contains(&it) && (proxy.is_local() || !it.ip().is_loopback())
        };
        let own = all.iter().filter(|it| it.address.is_some_and(is_own)).cloned().collect();
        Ok(Self { proxy, all, own })
    }

    /// Why `server` is needed: its backend has others that may recover, and none that is healthy.
    /// After a surge there is another, even if the backend does not have it yet.
    fn need_for(&self, server: &Server, ledger: &Ledger, surged: bool) -> Option<String> {
        let is_ours = |other: &Server| {
            self.own.contains(other)
                || ledger.entries.iter().any(|it| it.server(self.proxy, &self.all) == Some(other))
        };
        let is_other =
            |it: &&Server| it.backend == server.backend && it.is_in_use() && !is_ours(it);
        let others: Vec<&Server> = self.all.iter().filter(is_other).collect();
        ((surged || !others.is_empty()) && !others.iter().any(|it| it.is_healthy())).then(|| {
            format!("{server} is the last healthy server of its backend at HAProxy {}", self.proxy)
        })
    }
}

fn entry(target: &Target, place: Place) -> Entry {
    Entry {
        id: target.id.clone(),
        name: target.name.clone(),
        is_workload: target.is_workload,
        place,
    }
}

impl Balancers {
    /// It may be repeated. After any answer but `Made`, what was done so far is to be put back.
    pub async fn withdraw(
        &self,
        target: &Target,
        mut endpoints: BTreeSet<SocketAddr>,
        options: WithdrawalOptions,
        cluster: Option<&Cluster>,
    ) -> Result<Withdrawal> {
        endpoints.extend(&target.exposure.forwarded);
        let cluster = cluster.filter(|_| options.cluster && target.is_workload);
        if endpoints.is_empty() && target.exposure.gate.is_none() {
            return Ok(Withdrawal::Needless);
        }
        let mut is_delegated = false;
        if let Some(cluster) = cluster.filter(|_| options.budget) {
            // With the budget unknown it waits, as for a refusal, until budgets no longer count.
            let unknown = |error| {
                Some(Withdrawal::Refused(format!(
                    "cannot ask whether it may stop: {}",
                    one_line(error)
                )))
            };
            match cluster.objection(target, options).await.unwrap_or_else(unknown) {
                Some(Withdrawal::Delegated) => is_delegated = true,
                Some(objection) => return Ok(objection),
                None => {}
            }
        }
        let _alone = self.alone_with(&target.id).await;
        let (mut from, mut failures) = (Vec::new(), Vec::new());
        // The first look changes nothing, so that a last instance is never out for a moment.
        if options.last
            && let Some(need) = self.need(&endpoints, options.surged).await
        {
            return Ok(Withdrawal::Last(need));
        }
        if is_delegated {
            return Ok(Withdrawal::Delegated);
        }
        match self.tell_command(target, &endpoints, options).await {
            Ok(Answer::Done) => from.push("traffic.command's balancer".to_owned()),
            Ok(Answer::Unknown) => {}
            Ok(Answer::NotYet(reason)) => return Ok(Withdrawal::Last(reason)),
            Err(error) => failures.push(one_line(error)),
        }
        for listing in self.listings(&endpoints).await {
            let drained = async { self.drain(listing?, target, &endpoints, options).await }.await;
            match drained {
                Ok(Ok(place)) => from.extend(place),
                Ok(Err(need)) => {
                    self.step_back(&target.id).await;
                    return Ok(Withdrawal::Last(need));
                }
                Err(error) => failures.push(one_line(error)),
            }
        }
        if let Some(cluster) = cluster.filter(|_| target.exposure.gate.is_some()) {
            match cluster.shut_readiness_gate(target, options).await {
                Ok(Withdrawal::Made { from: more, .. }) => from.extend(more),
                Ok(other) => return Ok(other),
                Err(error) => failures.push(one_line(error)),
            }
        }
        // Nomad goes on sending it traffic until it is told to stop, and waits after that.
        if from.is_empty() && failures.is_empty() && !target.exposure.delay.is_zero() {
            return Ok(Withdrawal::Needless);
        }
        Ok(Withdrawal::Made { from, failures })
    }

    /// Drains again what a reload has made ready. Returns the requests that the proxies count.
    pub async fn keep_out(&self, id: &Text) -> usize {
        let _alone = self.alone_with(id).await;
        let entries = self.ledger.lock().await.entries.clone();
        let count = async |entry: &Entry| {
            let Place::Haproxy { proxy, address, .. } = &entry.place else { return None };
            let servers = proxy.servers().await.ok()?;
            let server = entry.server(proxy, &servers).filter(|it| it.address == Some(*address))?;
            if server.is_ready() {
                proxy.set(server, "state drain").await.ok()?;
            }
            proxy.requests(server).await.ok()
        };
        join_all(entries.iter().filter(|it| it.id == *id).map(count))
            .await
            .into_iter()
            .flatten()
            .sum()
    }

    /// At once: the next attempt would take a server that is still drained for one that nobody needs.
    async fn step_back(&self, id: &Text) {
        let entries = self.ledger.lock().await.entries.clone();
        for entry in entries.iter().filter(|it| it.id == *id) {
            if let Place::Haproxy { proxy, .. } = &entry.place
                && let Ok(servers) = proxy.servers().await
                && let Some(server) = entry.server(proxy, &servers).filter(|it| it.is_drained())
                && proxy.set(server, "state ready").await.is_ok()
            {
                self.ledger.lock().await.remove(entry).await;
            }
        }
    }

    async fn listings(&self, endpoints: &BTreeSet<SocketAddr>) -> Vec<Result<Listing<'_>>> {
        join_all(self.config.haproxy.iter().map(|proxy| Listing::read(proxy, endpoints))).await
    }

    async fn need(&self, endpoints: &BTreeSet<SocketAddr>, surged: bool) -> Option<String> {
        let listings = self.listings(endpoints).await;
        let ledger = self.ledger.lock().await;
        listings.iter().flatten().find_map(|listing| {
            let mut healthy = listing.own.iter().filter(|it| it.is_healthy());
            healthy.find_map(|it| listing.need_for(it, &ledger, surged))
        })
    }

    async fn tell_command(
        &self,
        target: &Target,
        endpoints: &BTreeSet<SocketAddr>,
        options: WithdrawalOptions,
    ) -> Result<Answer> {
        if self.config.command.is_empty() || endpoints.is_empty() {
            return Ok(Answer::Unknown);
        }
        let entry = entry(target, Place::Command { endpoints: endpoints.clone() });
        let is_new = self.ledger.lock().await.add(entry.clone()).await;
        let answer =
            command::tell(&self.config.command, "withdraw", &entry, endpoints, !options.last)
                .await?;
        match answer {
            // An earlier run has taken it out.
            Answer::Unknown if !is_new => return Ok(Answer::Done),
            Answer::Unknown | Answer::NotYet(_) if is_new => {
                self.ledger.lock().await.remove(&entry).await
            }
            _ => {}
        }
        Ok(answer)
    }

    /// Returns where the workload is out of, or else why it is needed there after all.
    async fn drain(
        &self,
        before: Listing<'_>,
        target: &Target,
        endpoints: &BTreeSet<SocketAddr>,
        options: WithdrawalOptions,
    ) -> Result<Result<Option<String>, String>> {
        let proxy = before.proxy;
        if before.own.is_empty() {
            return Ok(Ok(None));
        }
        let mut ledger = self.ledger.lock().await;
        // One that someone else has taken out is left to them.
        for server in before.own.iter().filter(|it| it.is_ready()) {
            let Some(address) = server.address else { continue };
            let place =
                Place::Haproxy { proxy: proxy.clone(), server: server.to_string(), address };
            ledger.add(entry(target, place)).await;
            proxy.set(server, "state drain").await?;
        }
        let after = Listing::read(proxy, endpoints).await?;
        ensure!(!after.own.iter().any(Server::is_ready), "HAProxy {proxy} still has it as ready");
        // Another node may have left in the same moment.
        let mut were_healthy = before.own.iter().filter(|it| it.is_healthy() && options.last);
        Ok(match were_healthy.find_map(|it| after.need_for(it, &ledger, options.surged)) {
            Some(need) => Err(need),
            None => Ok(Some(format!("HAProxy {proxy} ({})", listed(&after.own)))),
        })
    }
}
