//! Checks a run of facts anywhere, on the node or off it: signatures, keys, order and gaps.

use std::collections::BTreeMap;

use crate::Record;
use crate::statement::Statement;
use crate::text::Text;

/// The keys that are enrolled, as (node, key).
pub type Enrolled = Vec<(Text, String)>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("there are no facts")]
    Empty,
    #[error("fact {0} has a bad signature")]
    Signature(u64),
    #[error("fact {0} is signed by a key that is not enrolled for node {1}")]
    UnknownKey(u64, Text),
    #[error("fact {0} is signed by another key than the facts before it, with no rotation")]
    ChangedKey(u64),
    #[error("fact {0} comes after fact {1}")]
    Order(u64, u64),
    #[error("facts {0} to {1} are missing, and no checkpoint accounts for them")]
    Gap(u64, u64),
}

/// Reads lines of `NODE KEY`.
pub fn enrolled(text: &str) -> Result<Enrolled, String> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate();
    let entry = |(index, line): (usize, &str)| match line.split_whitespace().collect::<Vec<_>>()[..]
    {
        [node, key] if hex::decode(key).is_ok_and(|it| it.len() == 32) => {
            Ok((node.into(), key.to_lowercase()))
        }
        _ => Err(format!("line {} is not a node's name and a key of 64 hex digits", index + 1)),
    };
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(entry).collect()
}

/// `since` is the last fact that the reader has verified before, or 0. It excuses gaps, and
/// nothing else: an old number on a fact is no reason to believe it.
pub fn verify(records: &[Record], enrolled: &Enrolled, since: u64) -> Vec<Flaw> {
    let mut flaws = Vec::new();
    let mut seen: BTreeMap<u64, &Record> = BTreeMap::new();
    // The key that the chain from an enrolled one has led to, and whose it is.
    let mut chain: Option<(&Text, &str)> = None;
    let mut checkpoint = (0, &[][..]);
    for record in records {
        // Delivery is at least once.
        if seen.get(&record.seq) == Some(&record) {
            continue;
        }
        let expected = chain.map(|(_, key)| key);
        let vouched = chain == Some((&record.node, &record.key))
            || enrolled.iter().any(|(node, key)| (node, key) == (&record.node, &record.key));
        let last = seen.last_key_value().map(|(seq, _)| *seq);
        flaws.extend(if !record.is_signed() {
            Some(Flaw::Signature(record.seq))
        } else if expected.is_some_and(|key| key != record.key) {
            Some(Flaw::ChangedKey(record.seq))
        } else if !vouched {
            Some(Flaw::UnknownKey(record.seq, record.node.clone()))
        } else if let Some(last) = last.filter(|last| *last >= record.seq) {
            Some(Flaw::Order(record.seq, last))
        } else {
            chain = Some((&record.node, record.next_key()));
            if let Statement::Checkpoint { through, kept } = &record.statement {
                checkpoint = (*through, kept);
            }
            None
        });
        seen.entry(record.seq).or_insert(record);
    }

    let (through, kept) = checkpoint;
    let lost = kept.iter().filter(|seq| **seq > since && !seen.contains_key(seq));
    flaws.extend(lost.map(|seq| Flaw::Gap(*seq, *seq)));
    let mut last = since.max(through);
    for seq in seen.into_keys() {
        if seq.saturating_sub(last) > 1 {
            flaws.push(Flaw::Gap(last + 1, seq - 1));
        }
        last = last.max(seq);
    }
    if records.is_empty() {
        flaws.push(Flaw::Empty);
    }
    flaws
}
