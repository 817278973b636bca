//! What the daemon keeps in memory of its log: the latest facts, and the older ones that a trimmed log
//! would keep too. The others are read from the file when someone asks for them.

use std::io;
use std::path::PathBuf;

use tokio::sync::watch;

use super::{compaction, file};
use crate::Record;
use crate::statement::Statement;

/// At least this many of the latest are in memory, and at most a little over twice as many. A log
/// with the default `facts.keep` is therefore there whole.
pub(super) const LATEST: usize = if cfg!(test) { 8 } else { 2200 };

/// The facts that are on disk. Nobody is shown any others.
#[derive(Default)]
pub struct FactCache {
    pub facts: Vec<Record>,
    /// Damage that was found on opening.
    pub damage: Option<String>,
    /// Why this boot began a new log under a new key.
    pub fresh_start: Option<String>,
    /// Why the last attempt to open or write the log failed.
    pub failure: Option<String>,
    pub(super) dir: PathBuf,
    /// Of the facts up to this number, some are only in the file.
    pub(super) whole_after: u64,
    /// How many facts the file has, and how many of them follow its last checkpoint.
    pub(super) count: usize,
    pub(super) since_checkpoint: usize,
}

impl FactCache {
    pub fn last_seq(&self) -> u64 {
        self.facts.last().map_or(0, |fact| fact.seq)
    }

    /// The first `most` facts that have a higher number than `seq`.
    pub async fn after(
        cache: &watch::Receiver<Self>,
        seq: u64,
        most: usize,
    ) -> io::Result<Vec<Record>> {
        let (dir, last) = {
            let cache = cache.borrow();
            if seq >= cache.whole_after {
                return Ok(cache.facts[cache.first_after(seq)..]
                    .iter()
                    .take(most)
                    .cloned()
                    .collect());
            }
            (cache.dir.clone(), cache.last_seq())
        };
        let mut facts =
            tokio::task::spawn_blocking(move || file::read_after(&dir, seq, most)).await??;
        // The file may have one that is not synced yet.
        facts.retain(|fact| fact.seq <= last);
        Ok(facts)
    }

    fn first_after(&self, seq: u64) -> usize {
        self.facts.partition_point(|fact| fact.seq <= seq)
    }

    pub(super) fn push(&mut self, fact: Record, boot_id: &str) {
        let is_checkpoint = matches!(fact.statement, Statement::Checkpoint { .. });
        self.since_checkpoint = if is_checkpoint { 0 } else { self.since_checkpoint + 1 };
        self.count += 1;
        self.facts.push(fact);
        if self.facts.len() - self.first_after(self.whole_after) <= 2 * LATEST {
            return;
        }
        self.whole_after = self.facts[self.facts.len() - LATEST - 1].seq;
        let checkpoint = compaction::checkpoint(&self.facts, self.whole_after, boot_id);
        // It tells how the previous boot ended.
        let is_last_word = |it: &&Record| {
            matches!(it.statement, Statement::Final(_) | Statement::Retraction { .. })
        };
        let last_word = self.facts.iter().rfind(is_last_word).map(|it| it.seq);
        self.facts
            .retain(|it| Some(it.seq) == last_word || !compaction::trims(&checkpoint, it.seq));
    }
}
