//! The one rule for "may I detach this?". The command line, HTTP and the controller all call it.
//!
//! It does no I/O and reads no clock. docs/facts.md states the rule for those who rely on it.

mod subject;
#[cfg(test)]
mod tests;
mod timeline;

use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::text::Text;
use crate::verdict::Verdict;
use crate::volume::VolumeId;
use crate::{Record, words};
use timeline::{Entry, Force, Timeline};

pub use timeline::NodeState;

pub use subject::Subject;

words! {
    Answer {
        Yes = "yes",
        No = "no",
        /// Nothing is known.
        Unknown = "unknown",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub answer: Answer,
    pub may_detach: bool,
    pub reason: String,
    /// The facts that say so.
    pub facts: Vec<Record>,
    /// The volumes that a yes rests on.
    #[serde(skip)]
    pub volumes: Vec<VolumeId>,
}

impl Decision {
    pub fn unknown(reason: impl Into<String>) -> Self {
        Self::new(Answer::Unknown, reason.into(), &[])
    }

    fn new(answer: Answer, reason: String, grounds: &[&Entry]) -> Self {
        let mut facts: Vec<Record> = grounds.iter().map(|it| it.fact.clone()).collect();
        facts.sort_by_key(|fact| fact.seq);
        facts.dedup();
        let volumes = grounds.iter().map(|it| it.volume.id.clone()).collect();
        Self { answer, may_detach: answer == Answer::Yes, reason, facts, volumes }
    }
}

/// Why the answer is no, and the entry that shows it.
type Objection<'a> = (String, &'a Entry<'a>);

/// `facts` are one node's, and have been verified.
pub fn decide(facts: &[Record], subject: &Subject, node: NodeState) -> Decision {
    let timeline = Timeline::of(facts, node);
    let names_it = |entry: &&Entry| {
        subject.names_volume(entry.volume) || entry.disks.iter().any(|it| subject.names_disk(it))
    };
    let mentions: Vec<&Entry> = timeline.entries.iter().filter(names_it).collect();
    if mentions.is_empty() {
        return match timeline.earlier.iter().rfind(names_it) {
            Some(entry) => {
                let reason = format!(
                    "fact {} is the last to name it, and the node has booted since",
                    entry.fact.seq
                );
                Decision::new(Answer::No, reason, &[entry])
            }
            None => Decision::unknown(format!("no fact names {subject}")),
        };
    }
    let is_disk = mentions.iter().flat_map(|it| &it.disks).any(|it| subject.names_disk(it));
    let grounds = match is_disk {
        true => for_disks(&timeline, &mentions, subject),
        false => for_volume(&timeline, &mentions, subject, node),
    };
    match grounds {
        Ok(grounds) => {
            let reason = grounds.first().map(ToString::to_string).unwrap_or_default();
            Decision::new(Answer::Yes, reason, &grounds)
        }
        Err((reason, entry)) => Decision::new(Answer::No, reason, &[entry]),
    }
}

/// Every disk that answers to the name has to be free.
fn for_disks<'a>(
    timeline: &'a Timeline,
    mentions: &[&'a Entry],
    subject: &Subject,
) -> Result<Vec<&'a Entry<'a>>, Objection<'a>> {
    let mut grounds: Vec<&Entry> = Vec::new();
    for mention in mentions.iter().rev() {
        for disk in mention.disks.iter().filter(|it| subject.names_disk(it)) {
            if grounds.iter().any(|it| it.frees(disk).is_some()) {
                continue;
            }
            let (entry, proven) = free(timeline, disk, mention)?;
            grounds.push(entry);
            if matches!(subject, Subject::Serial(_)) {
                grounds.extend(all_free(timeline, &proven.same_serial, "serial", entry)?);
            }
        }
    }
    Ok(grounds)
}

/// The volume's own newest fact has to authorise, and each disk beneath it has to be free.
fn for_volume<'a>(
    timeline: &'a Timeline,
    mentions: &[&'a Entry],
    subject: &Subject,
    node: NodeState,
) -> Result<Vec<&'a Entry<'a>>, Objection<'a>> {
    let newest = mentions.iter().filter(|it| it.force != Force::Restates).map(|it| it.at).max();
    let newest = newest.or(mentions.last().map(|it| it.at));
    let is_in_use =
        |it: &Entry| matches!(it.volume.verdict, Verdict::Mounted | Verdict::Held { .. });
    let counts = |it: &&&Entry| Some(it.at) == newest || is_in_use(it) && timeline.is_latest(it);
    let mut grounds = Vec::new();
    for entry in mentions.iter().filter(counts).copied() {
        if entry.force != Force::Authorises {
            return Err((entry.to_string(), entry));
        }
        grounds.push(entry);
        // An orchestrator's volume may be a part of a disk that stays with the node.
        if node == NodeState::Down && matches!(subject, Subject::Claim(_)) {
            continue;
        }
        for disk in &entry.disks {
            grounds.push(free(timeline, disk, entry)?.0);
        }
        if matches!(subject, Subject::Uuid(_)) {
            grounds.extend(all_free(timeline, &entry.volume.same_uuid, "UUID", entry)?);
        }
    }
    Ok(grounds)
}

/// The entry that frees a disk, with the disk as it has it. `mention` is one that names the disk.
fn free<'a>(
    timeline: &'a Timeline,
    disk: &Disk,
    mention: &'a Entry,
) -> Result<(&'a Entry<'a>, &'a Disk), Objection<'a>> {
    let about =
        || timeline.entries.iter().rev().filter(|it| it.disks.iter().any(|own| own.is(disk)));
    let proof =
        about().find_map(|it| Some((it, it.frees(disk).filter(|_| timeline.is_latest(it))?)));
    let denial = about().find(|it| it.force == Force::Denies);
    match (proof, denial) {
        (Some(proof), denial) if denial.is_none_or(|it| it.at < proof.0.at) => Ok(proof),
        (Some(_), Some(denial)) => Err((denial.to_string(), denial)),
        _ => {
            let last = about().next().unwrap_or(mention);
            Err(match last.force {
                Force::Authorises => {
                    (format!("{last}, but that does not prove all of {disk} free"), last)
                }
                _ => (last.to_string(), last),
            })
        }
    }
}

/// The entries that free the disks with these instance names, which share `what` with `entry`.
fn all_free<'a>(
    timeline: &'a Timeline,
    names: &[Text],
    what: &str,
    entry: &'a Entry,
) -> Result<Vec<&'a Entry<'a>>, Objection<'a>> {
    let ground = |name: &Text| {
        let mut disks = timeline.entries.iter().rev().flat_map(|it| &it.disks);
        let disk = disks.find(|disk| disk.paths.iter().any(|path| path.instance() == *name));
        let found = disk.and_then(|disk| free(timeline, disk, entry).ok());
        let reason =
            format!("{entry}, but the disk {name} has the same {what}, and is not proven free");
        found.map(|(ground, _)| ground).ok_or((reason, entry))
    };
    names.iter().map(ground).collect()
}
