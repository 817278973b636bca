//! The log's facts in memory, for those who read them while the daemon runs.

use crate::Record;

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
}

impl FactCache {
    pub fn after(&self, seq: u64) -> &[Record] {
        &self.facts[self.facts.partition_point(|fact| fact.seq <= seq)..]
    }

    pub fn last_seq(&self) -> u64 {
        self.facts.last().map_or(0, |fact| fact.seq)
    }
}
