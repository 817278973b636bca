//! How long each node has been silent, and whether too many are. Only time during which this process
//! has been watching counts, and no node's clock is read.

use std::collections::BTreeMap;
use std::time::Duration;

use super::rules::RebootProgress;
use crate::member::Member;

#[derive(Default)]
pub struct Silences {
    /// By node: its last heartbeat, and for how long that has been the last.
    nodes: BTreeMap<String, (String, Duration)>,
    /// By silent node: how far it has come in a reboot, and for how long it has come no further.
    progress: BTreeMap<String, (RebootProgress, Duration)>,
    /// By zone, with None for the whole cluster: for how long there has been no storm.
    calm: BTreeMap<Option<String>, Duration>,
    /// The storms that there are now, each in words.
    pub storms: Vec<String>,
}

impl Silences {
    /// `watched` is the time since the last call.
    pub fn observe(&mut self, members: &[Member], watched: Duration) {
        let mut before = std::mem::take(&mut self.nodes);
        for member in members.iter().filter(|it| !it.deleted) {
            let Some(heartbeat) = &member.heartbeat else { continue };
            let (id, silence) = match before.remove_entry(&member.id) {
                Some((id, (last, time))) if last == heartbeat.last => (id, (last, time + watched)),
                _ => (member.id.clone(), (heartbeat.last.clone(), Duration::ZERO)),
            };
            self.nodes.insert(id, silence);
        }
        let mut before = std::mem::take(&mut self.progress);
        for member in members {
            let Some(silent_for) = self.of(member) else { continue };
            let now = RebootProgress::of(member);
            let time = match before.remove(&member.id) {
                None => silent_for,
                Some((last, time)) if last == now => time + watched,
                Some(_) => Duration::ZERO,
            };
            self.progress.insert(member.id.clone(), (now, time));
        }
    }

    /// For how long it has been silent, and has neither begun a shutdown, nor ended one, nor booted.
    pub fn unchanged_for(&self, member: &Member) -> Option<Duration> {
        self.progress.get(&member.id).map(|(_, time)| *time)
    }

    /// None unless it has missed a heartbeat.
    pub fn of(&self, member: &Member) -> Option<Duration> {
        let (period, (_, time)) = (member.heartbeat.as_ref()?.period, self.nodes.get(&member.id)?);
        (*time >= period * 3 / 2).then_some(*time)
    }

    /// Whether it has been silent for `silence`, and for two heartbeats at least.
    pub fn is_due(&self, member: &Member, silence: Duration) -> bool {
        let period = member.heartbeat.as_ref().map(|it| it.period).unwrap_or_default();
        self.of(member).is_some_and(|time| time >= silence.max(2 * period))
    }

    /// `members` are those that ought to be heard. Nodes that fail together fall silent some seconds
    /// apart, so each counts from its first missed heartbeat. One silent node is never a storm.
    pub fn count<'a>(
        &mut self,
        members: impl Iterator<Item = &'a Member>,
        most_percent: usize,
        watched: Duration,
    ) {
        let mut counts: BTreeMap<Option<&str>, (usize, usize)> = BTreeMap::new();
        for member in members {
            let is_silent = usize::from(self.of(member).is_some());
            let zone = Some(member.zone.as_str()).filter(|it| !it.is_empty());
            for scope in [None].into_iter().chain(zone.map(Some)) {
                let (silent, all) = counts.entry(scope).or_default();
                (*silent, *all) = (*silent + is_silent, *all + 1);
            }
        }
        self.storms.clear();
        let before = std::mem::take(&mut self.calm);
        for (scope, (silent, all)) in counts {
            let is_storm =
                silent > 1 && silent * 100 > all * most_percent || scope.is_none() && silent == all;
            let scope = scope.map(str::to_owned);
            let calm = before.get(&scope).map(|calm| *calm + watched).filter(|_| !is_storm);
            if is_storm {
                let zone =
                    scope.iter().map(|it| format!(" in zone {}", facts::text::Text::new(it)));
                self.storms.push(format!("{silent} of {all} nodes{}", zone.collect::<String>()));
            }
            self.calm.insert(scope, calm.unwrap_or_default());
        }
    }

    /// Whether neither the cluster nor the node's zone has had a storm for `time`. Nodes come back
    /// from one at different moments, and the last of them is not dead for that.
    pub fn is_calm(&self, member: &Member, time: Duration) -> bool {
        let zone = Some(member.zone.clone()).filter(|it| !it.is_empty());
        [None, zone].iter().all(|scope| self.calm.get(scope).is_some_and(|calm| *calm >= time))
    }
}
