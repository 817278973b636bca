//! Which facts a log keeps when it is trimmed.

use std::collections::BTreeSet;

use crate::Record;
use crate::statement::Statement;
use crate::verdict::{Proof, Verdict};

/// The checkpoint for trimming the facts up to `through`, apart from those that still
/// matter: this boot's latest word on each volume and on the node, and every change of key.
pub fn checkpoint(records: &[Record], through: u64, boot_id: &str) -> Statement {
    let (mut covered, mut ids) = (BTreeSet::new(), BTreeSet::new());
    let mut matters = |record: &Record| {
        let this_boot = record.boot_id == boot_id;
        match &record.statement {
            Statement::KeyRotated { .. } => true,
            // A device goes by its name, because one that comes and goes has a new id each time.
            Statement::Volume { volume } => {
                let name = if volume.devices.is_empty() { &volume.id.0 } else { &volume.source };
                let removed = volume.verdict == Verdict::Gone { proof: Proof::DeviceRemoved };
                // An authorising fact must not outlast the one that takes it back under another name.
                let is_last = ids.insert(volume.id.clone());
                this_boot && covered.insert(name.to_string()) && is_last && !removed
            }
            Statement::Checkpoint { .. } => false,
            other => this_boot && covered.insert(format!(" {}", other.kind())),
        }
    };
    let kept = records.iter().rev().filter(|record| matters(record) && record.seq <= through);
    let mut kept: Vec<u64> = kept.map(|record| record.seq).collect();
    kept.reverse();
    Statement::Checkpoint { through, kept }
}

/// Whether a checkpoint has taken a fact out of the log.
pub fn trims(checkpoint: &Statement, seq: u64) -> bool {
    matches!(checkpoint, Statement::Checkpoint { through, kept } if seq <= *through && kept.binary_search(&seq).is_err())
}
