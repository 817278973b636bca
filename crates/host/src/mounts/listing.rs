//! Follows the table by reading it again. Only the lines that differ are parsed.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Seek};

use facts::device::DeviceNumber;
use model::storage::mounts::Mount;

use super::{Change, OWN_TABLE, has_changed};
use crate::mountinfo::{self, lines};

pub struct Listing {
    file: File,
    /// The last reading that no change tore.
    settled: Vec<u8>,
    /// The reading after that one, or else a spare buffer.
    torn: Vec<u8>,
    pub is_torn: bool,
    is_old: bool,
}

impl Listing {
    pub fn new() -> io::Result<Self> {
        let (file, settled, torn) = (File::open(OWN_TABLE)?, Vec::new(), Vec::new());
        Ok(Self { file, settled, torn, is_torn: false, is_old: true })
    }

    /// Whether the table has changed since the last reading began.
    pub fn is_old(&mut self) -> io::Result<bool> {
        self.is_old |= has_changed(&self.file)?;
        Ok(self.is_old)
    }

    /// What differs from the last whole reading. A torn one may show a removal that never was.
    pub fn read(&mut self) -> io::Result<Vec<Change>> {
        has_changed(&self.file)?;
        self.is_old = true;
        self.file.rewind()?;
        mountinfo::fill(&self.file, &mut self.torn)?;
        let changes = difference(&self.settled, &self.torn)?;
        self.is_torn = has_changed(&self.file)?;
        self.is_old = self.is_torn;
        if !self.is_torn {
            std::mem::swap(&mut self.settled, &mut self.torn);
        }
        Ok(changes)
    }

    /// Of the last reading: all the mounts, or those of some filesystems.
    pub fn mounts(&self, of: Option<&BTreeSet<DeviceNumber>>) -> io::Result<Vec<Mount>> {
        let table = if self.is_torn { &self.torn } else { &self.settled };
        let Some(of) = of else { return mountinfo::parse(table) };
        let is_wanted = |line: &&[u8]| {
            let field = line.split(|byte| *byte == b' ').nth(2).map(str::from_utf8);
            field.and_then(|it| DeviceNumber::parse(it.ok()?)).is_none_or(|it| of.contains(&it))
        };
        lines(table).take_while(|_| !of.is_empty()).filter(is_wanted).map(mountinfo::line).collect()
    }
}

fn difference(before: &[u8], now: &[u8]) -> io::Result<Vec<Change>> {
    let [before, now] = [before, now].map(|table| lines(table).collect::<Vec<&[u8]>>());
    let (mut before, mut now) = (before.as_slice(), now.as_slice());
    while !before.is_empty() && before.first() == now.first() {
        (before, now) = (&before[1..], &now[1..]);
    }
    while !before.is_empty() && before.last() == now.last() {
        (before, now) = (&before[..before.len() - 1], &now[..now.len() - 1]);
    }
    let only = |these: &[&[u8]], others: &[&[u8]]| -> io::Result<Vec<Mount>> {
        let others: HashSet<&[u8]> = others.iter().copied().collect();
        these.iter().copied().filter(|line| !others.contains(line)).map(mountinfo::line).collect()
    };
    let removed = only(before, now)?.into_iter().map(Change::Removed);
    Ok(removed.chain(only(now, before)?.into_iter().map(Change::Added)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn the_difference_is_exactly_what_came_and_went(before: BTreeSet<u8>, now: BTreeSet<u8>) {
            let table = |ids: &BTreeSet<u8>| -> String {
                ids.iter().map(|id| format!("{id} 1 0:{id} / /m{id} rw - tmpfs t rw\n")).collect()
            };
            let changes = difference(table(&before).as_bytes(), table(&now).as_bytes()).unwrap();
            let found = changes.iter().map(|it| (it.mount().id.0 as u8, matches!(it, Change::Added(_))));
            let went = before.difference(&now).map(|id| (*id, false));
            assert!(found.eq(went.chain(now.difference(&before).map(|id| (*id, true)))));
        }
    }
}
