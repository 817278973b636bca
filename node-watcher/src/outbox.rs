//! Delivers facts. A webhook gets each in order and at least once: the log itself is its outbox,
//! and a file beside it says how far delivery has come. A cluster gets the latest ones, together.

use std::path::{Path, PathBuf};
use std::time::Duration;

use facts::Record;
use facts::log::FactCache;
use facts::text::one_line;
use model::cluster::NodeConditions;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::webhook::Webhook;

#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub delivered: u64,
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Cursor {
    /// A checksum of the URL. Another receiver gets the whole log.
    receiver: u32,
    delivered: u64,
}

/// More than any cluster has room for. Every change of key goes along with them.
const LATEST: usize = 200;

#[derive(Clone)]
pub struct Outbox {
    webhook: Option<watch::Receiver<Progress>>,
    cluster: Option<watch::Receiver<Progress>>,
    /// The longest that the cluster is waited for.
    pub cluster_timeout: Option<Duration>,
}

impl Outbox {
    pub fn start(webhook: Option<Webhook>, dir: &Path, cache: watch::Receiver<FactCache>) -> Self {
        let webhook = webhook.map(|webhook| {
            let (progress, reader) = watch::channel(Progress::default());
            tokio::spawn(deliver(webhook, dir.join(facts::log::files::OUTBOX), cache, progress));
            reader
        });
        Self { webhook, cluster: None, cluster_timeout: None }
    }

    /// Calls `publish` with the latest facts and node conditions, until it has succeeded with the newest.
    pub fn add_cluster<Published: Future<Output = anyhow::Result<()>> + Send>(
        &mut self,
        mut cache: watch::Receiver<FactCache>,
        mut node_conditions: watch::Receiver<NodeConditions>,
        publish: impl Fn(Vec<Record>, NodeConditions) -> Published + Send + 'static,
    ) {
        let (progress, reader) = watch::channel(Progress::default());
        self.cluster = Some(reader);
        tokio::spawn(async move {
            let mut failures = 0;
            loop {
                let latest = {
                    let facts = &cache.borrow_and_update().facts;
                    let (old, latest) = facts.split_at(facts.len().saturating_sub(LATEST));
                    let rotates = |it: &&Record| it.next_key() != it.key;
                    old.iter().filter(rotates).chain(latest).cloned().collect::<Vec<Record>>()
                };
                let newest = latest.last().map_or(0, |fact| fact.seq);
                let now = node_conditions.borrow_and_update().clone();
                if let Err(error) = publish(latest, now).await {
                    progress.send_modify(|it| it.failure = Some(one_line(error)));
                    pause(&mut failures, &mut cache).await;
                    continue;
                }
                failures = 0;
                progress.send_replace(Progress { delivered: newest, failure: None });
                tokio::select! {
                    Ok(()) = cache.changed() => {}
                    Ok(()) = node_conditions.changed() => {}
                    else => return,
                }
            }
        });
    }

    /// That of the receiver that is furthest behind. None if there is no receiver.
    pub fn progress(&self) -> Option<Progress> {
        let all = self.webhook.iter().chain(&self.cluster).map(|it| it.borrow().clone());
        all.min_by_key(|it| (it.delivered, it.failure.is_none()))
    }

    /// Returns once every receiver has acknowledged this fact, and so all before it.
    pub async fn acknowledged(self, seq: u64) {
        for (receiver, timeout) in [(self.webhook, None), (self.cluster, self.cluster_timeout)] {
            let Some(mut progress) = receiver else { continue };
            let taken = progress.wait_for(|progress| progress.delivered >= seq);
            let _ = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), taken).await;
        }
    }
}

/// A new fact cuts it short: that may be a shutdown's last.
async fn pause(failures: &mut u32, cache: &mut watch::Receiver<FactCache>) {
    let pause = Duration::from_millis(200 << (*failures).min(7));
    let _ = tokio::time::timeout(pause, cache.changed()).await;
    *failures += 1;
}

async fn deliver(
    webhook: Webhook,
    file: PathBuf,
    mut cache: watch::Receiver<FactCache>,
    progress: watch::Sender<Progress>,
) {
    let receiver = crc32fast::hash(webhook.url.to_string().as_bytes());
    // A cursor that cannot be read only means that facts are delivered again.
    let cursor = facts::log::files::load::<Cursor>(&file)
        .ok()
        .flatten()
        .filter(|it| it.receiver == receiver);
    let newest = cache.borrow().facts.last().map_or(0, |fact| fact.seq);
    let mut delivered = cursor.map(|it| it.delivered).filter(|seq| *seq <= newest).unwrap_or(0);
    progress.send_replace(Progress { delivered, failure: None });
    let mut failures = 0;
    loop {
        cache.mark_unchanged();
        let next = match FactCache::after(&cache, delivered, 1).await {
            Ok(mut facts) => facts.pop(),
            Err(error) => {
                progress.send_replace(Progress { delivered, failure: Some(one_line(error)) });
                pause(&mut failures, &mut cache).await;
                continue;
            }
        };
        let Some(fact) = next else {
            match cache.changed().await {
                Ok(()) => continue,
                Err(_) => return,
            }
        };
        let failure = webhook.post(fact.to_line()).await.err().map(one_line);
        if failure.is_none() {
            (delivered, failures) = (fact.seq, 0);
        }
        progress.send_replace(Progress { delivered, failure: failure.clone() });
        if failure.is_some() {
            pause(&mut failures, &mut cache).await;
        } else {
            let file = file.clone();
            let _ = tokio::task::spawn_blocking(move || {
                facts::log::files::store(&file, Cursor { receiver, delivered })
            })
            .await;
        }
    }
}
