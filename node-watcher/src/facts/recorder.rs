//! Appends facts on a thread of its own, so that a slow disk cannot stall the event loop.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tokio::sync::{mpsc, oneshot, watch};

use super::Fact;
use super::log::{Log, LogError};
use crate::model::fact::Statement;
use crate::text::{Text, one_line};

type Order = (Statement, oneshot::Sender<Result<u64, String>>);

/// The facts that are on disk. Nobody is shown any others.
#[derive(Default)]
pub struct Shelf {
    pub facts: Vec<Fact>,
    /// Damage that was found on opening.
    pub damage: Option<String>,
    /// Why the last attempt to open or write the log failed.
    pub failure: Option<String>,
}

#[derive(Clone)]
pub struct Recorder {
    orders: mpsc::Sender<Order>,
    pub shelf: watch::Receiver<Shelf>,
}

struct Writer {
    dir: PathBuf,
    log: Option<Log>,
    node: Text,
    boot_id: String,
    shelf: watch::Sender<Shelf>,
}

impl Recorder {
    /// Fails only if another daemon has the log. Any other trouble is tried again with each
    /// fact, because a node without a fact log still has to be drained.
    pub fn start(dir: &Path, node: Text, boot_id: String) -> Result<Self, LogError> {
        let (shelf, reader) = watch::channel(Shelf::default());
        let mut writer = Writer { dir: dir.to_owned(), log: None, node, boot_id, shelf };
        match writer.open().map(drop) {
            Err(error @ LogError::Locked { .. }) => return Err(error),
            result => writer.shelf.send_modify(|shelf| shelf.failure = result.err().map(one_line)),
        }
        let (orders, mut queue) = mpsc::channel::<Order>(256);
        std::thread::spawn(move || {
            while let Some((statement, answer)) = queue.blocking_recv() {
                let result = writer.append(statement).map_err(one_line);
                writer.shelf.send_modify(|shelf| shelf.failure = result.clone().err());
                let _ = answer.send(result);
            }
        });
        Ok(Self { orders, shelf: reader })
    }

    /// Queues the fact at once, so that facts reach the log in the order that they were stated.
    pub fn record(
        &self,
        statement: Statement,
    ) -> impl Future<Output = Result<u64, String>> + use<> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.try_send((statement, answer));
        async {
            answered.await.unwrap_or_else(|_| Err("the fact log is not keeping up".to_owned()))
        }
    }
}

impl Writer {
    fn open(&mut self) -> Result<&mut Log, LogError> {
        let log = match self.log.take() {
            Some(log) => log,
            None => {
                let (log, contents) = Log::open(&self.dir)?;
                let damage = contents.damage();
                self.shelf.send_replace(Shelf { facts: contents.facts, damage, failure: None });
                log
            }
        };
        Ok(self.log.insert(log))
    }

    fn append(&mut self, statement: Statement) -> Result<u64, LogError> {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let (node, boot_id) = (self.node.clone(), self.boot_id.clone());
        let log = self.open()?;
        let fact = Fact { seq: log.last_seq + 1, time, node, boot_id, statement };
        log.append(&fact)?;
        let seq = fact.seq;
        self.shelf.send_modify(|shelf| shelf.facts.push(fact));
        Ok(seq)
    }
}

impl Shelf {
    pub fn after(&self, seq: u64) -> &[Fact] {
        &self.facts[self.facts.partition_point(|fact| fact.seq <= seq)..]
    }
}
