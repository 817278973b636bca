//! Delivers facts to a webhook: in order, and at least once. The log itself is the outbox, and
//! a file beside it says how far delivery has come.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Shelf;
use crate::text::one_line;
use crate::webhook::Webhook;

pub const FILE: &str = "outbox.json";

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

#[derive(Clone)]
pub struct Outbox {
    /// None if no webhook is configured.
    progress: Option<watch::Receiver<Progress>>,
}

impl Outbox {
    pub fn start(webhook: Option<Webhook>, dir: &Path, shelf: watch::Receiver<Shelf>) -> Self {
        let progress = webhook.map(|webhook| {
            let (progress, reader) = watch::channel(Progress::default());
            tokio::spawn(deliver(webhook, dir.join(FILE), shelf, progress));
            reader
        });
        Self { progress }
    }

    pub fn progress(&self) -> Option<Progress> {
        self.progress.as_ref().map(|progress| progress.borrow().clone())
    }

    /// Returns once the receiver has acknowledged this fact, and so all before it.
    pub async fn acknowledged(mut self, seq: u64) {
        if let Some(progress) = &mut self.progress {
            let _ = progress.wait_for(|progress| progress.delivered >= seq).await;
        }
    }
}

async fn deliver(
    webhook: Webhook,
    file: PathBuf,
    mut shelf: watch::Receiver<Shelf>,
    progress: watch::Sender<Progress>,
) {
    let receiver = crc32fast::hash(webhook.url.to_string().as_bytes());
    // A cursor that cannot be read only means that facts are delivered again.
    let cursor = super::load::<Cursor>(&file).ok().flatten().filter(|it| it.receiver == receiver);
    let newest = shelf.borrow().facts.last().map_or(0, |fact| fact.seq);
    let mut delivered = cursor.map(|it| it.delivered).filter(|seq| *seq <= newest).unwrap_or(0);
    progress.send_replace(Progress { delivered, failure: None });
    let mut failures = 0;
    loop {
        let next = shelf.borrow_and_update().after(delivered).first().cloned();
        let Some(fact) = next else {
            match shelf.changed().await {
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
            // A new fact cuts the pause short: it may be a shutdown's last.
            let pause = Duration::from_millis(200 << failures.min(7));
            let _ = tokio::time::timeout(pause, shelf.changed()).await;
            failures += 1;
        } else {
            let file = file.clone();
            let _ = tokio::task::spawn_blocking(move || {
                super::store(&file, Cursor { receiver, delivered })
            })
            .await;
        }
    }
}
