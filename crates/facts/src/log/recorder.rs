//! Runs the log's writer on a thread of its own, so that a slow disk cannot stall the event loop.

use std::path::Path;

use tokio::sync::{mpsc, oneshot, watch};

use super::cache::FactCache;
use super::file::LogError;
use super::keys;
use super::writer::Writer;
use crate::statement::Statement;
use crate::text::{Text, one_line};
use crate::volume::VolumeReport;

/// A drain may state a fact about every volume at once.
const MOST_WAITING: usize = 16_384;

type Answer = oneshot::Sender<Result<u64, String>>;

enum Order {
    State(Statement, Answer),
    RotateKey(Answer),
    /// Look at the latest list of volumes in use.
    NoteInUse,
}

#[derive(Clone)]
pub struct Recorder {
    orders: mpsc::Sender<Order>,
    in_use: watch::Sender<Option<Vec<VolumeReport>>>,
    pub cache: watch::Receiver<FactCache>,
}

impl Recorder {
    /// Fails only if another daemon has the log. Any other trouble is tried again with each
    /// fact, because a node without a fact log still has to be drained.
    pub fn start(dir: &Path, node: Text, boot_id: String, keep: usize) -> Result<Self, LogError> {
        let (cache, reader) = watch::channel(FactCache::default());
        let machine = keys::machine_identity();
        let mut writer =
            Writer { dir: dir.to_owned(), node, boot_id, machine, keep, cache, open: None };
        match writer.ensure_open() {
            Err(error @ LogError::Locked { .. }) => return Err(error),
            result => writer.cache.send_modify(|cache| cache.failure = result.err().map(one_line)),
        }
        let (orders, mut queue) = mpsc::channel::<Order>(MOST_WAITING);
        let (in_use, mut latest) = watch::channel(None);
        std::thread::spawn(move || {
            let mut waiting = Vec::new();
            while queue.blocking_recv_many(&mut waiting, MOST_WAITING) > 0 {
                let mut facts = Vec::new();
                for order in waiting.drain(..) {
                    match order {
                        Order::State(statement, answer) => facts.push((statement, answer)),
                        Order::RotateKey(answer) => {
                            state(&mut writer, std::mem::take(&mut facts));
                            let rotated = writer.rotate_key().map_err(one_line);
                            writer.cache.send_modify(|cache| cache.failure = rotated.clone().err());
                            let _ = answer.send(rotated);
                        }
                        Order::NoteInUse => {}
                    }
                }
                state(&mut writer, facts);
                if latest.has_changed().unwrap_or(false) {
                    let volumes: Option<Vec<VolumeReport>> = latest.borrow_and_update().clone();
                    writer.note_in_use(volumes.unwrap_or_default());
                }
            }
        });
        Ok(Self { orders, in_use, cache: reader })
    }

    /// Queues the fact at once, so that facts reach the log in the order that they were stated.
    pub fn record(
        &self,
        statement: Statement,
    ) -> impl Future<Output = Result<u64, String>> + use<> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.try_send(Order::State(statement, answer));
        heard(answered)
    }

    pub async fn rotate_key(&self) -> Result<u64, String> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.try_send(Order::RotateKey(answer));
        heard(answered).await
    }

    /// Only the latest list is written, however fast they come.
    pub fn note_in_use(&self, volumes: Vec<VolumeReport>) {
        if self.in_use.borrow().as_ref() != Some(&volumes) {
            self.in_use.send_replace(Some(volumes));
            // These must never take the room that facts need.
            if self.orders.capacity() > self.orders.max_capacity() / 2 {
                let _ = self.orders.try_send(Order::NoteInUse);
            }
        }
    }
}

/// Records the facts that have queued up, with one sync.
fn state(writer: &mut Writer, facts: Vec<(Statement, Answer)>) {
    if facts.is_empty() {
        return;
    }
    let (statements, answers): (Vec<Statement>, Vec<Answer>) = facts.into_iter().unzip();
    let last = writer.state_all(statements).map_err(one_line);
    writer.cache.send_modify(|cache| cache.failure = last.clone().err());
    for (later, answer) in (0..answers.len() as u64).rev().zip(answers) {
        let _ = answer.send(last.clone().map(|last| last - later));
    }
}

async fn heard(answer: oneshot::Receiver<Result<u64, String>>) -> Result<u64, String> {
    answer.await.unwrap_or_else(|_| Err("the fact log is not keeping up".to_owned()))
}
