//! Tries each node's fence agent with `status` alone, to find a fault before a fence is needed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use facts::text::one_line;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::agent::{Identity, PowerSwitch};
use super::record::Machine;
use crate::member::Member;

/// How many agents run at a time.
pub const AT_ONCE: usize = 4;
/// A failed check is repeated this soon, so that its alert ends when the fault is mended.
const RETRY: Duration = Duration::from_secs(300);

/// The device is another machine's, whatever it says of its identity.
#[derive(Debug, thiserror::Error)]
#[error("its agent calls it off while the node is up, so the device is another machine's")]
pub struct OffWhileUp;

/// `is_up` says that the node has been heard from.
pub async fn check(switch: &dyn PowerSwitch, machine: &Machine, is_up: bool) -> Result<Identity> {
    let inspection = switch.inspect(machine).await?;
    ensure!(!(inspection.is_off && is_up), OffWhileUp);
    Ok(inspection.identity)
}

#[derive(Default)]
pub(super) struct Checks {
    results: BTreeMap<String, Checked>,
    queue: VecDeque<Machine>,
    running: JoinSet<(Machine, Result<Identity>)>,
}

struct Checked {
    /// When it is to be checked next.
    due: Instant,
    failure: Option<String>,
    /// The node's heartbeat when its agent called it off. That is wrong once there has been another.
    off_at: Option<Option<String>>,
    /// None until a check has shown either.
    is_foreign: Option<bool>,
}

impl Checks {
    /// Starts the checks that are due, and returns the failures that are new. `heard` are the nodes
    /// that may be fenced one day, and are not silent now.
    pub fn pass(
        &mut self,
        switch: &Arc<dyn PowerSwitch>,
        heard: &BTreeMap<&str, &Member>,
        interval: Duration,
    ) -> Vec<(String, String)> {
        let (now, mut news) = (Instant::now(), Vec::new());
        let heartbeat = |member: &Member| member.heartbeat.as_ref().map(|it| it.last.clone());
        while let Some(Ok((machine, result))) = self.running.try_join_next() {
            let (Some(checked), Some(member)) =
                (self.results.get_mut(&machine.id), heard.get(machine.id.as_str()))
            else {
                continue;
            };
            checked.due = now + if result.is_ok() { interval } else { RETRY.min(interval) };
            match result {
                // It may have lost its power just now.
                Err(error) if error.is::<OffWhileUp>() => checked.off_at = Some(heartbeat(member)),
                Err(error) => news.extend(checked.fail(one_line(error)).map(|it| (machine.id, it))),
                Ok(_) => {
                    (checked.failure, checked.off_at, checked.is_foreign) =
                        (None, None, Some(false))
                }
            }
        }
        for (id, member) in heard {
            if !self.results.contains_key(*id) {
                let new = Checked { due: now, failure: None, off_at: None, is_foreign: None };
                self.results.insert((*id).to_owned(), new);
            }
            let Some(checked) = self.results.get_mut(*id) else { continue };
            if checked.off_at.take_if(|at| *at != heartbeat(member) || checked.due <= now).is_some()
            {
                checked.is_foreign = Some(true);
                news.extend(checked.fail(OffWhileUp.to_string()).map(|it| (member.id.clone(), it)));
            }
            if checked.due <= now {
                checked.due = now + interval.max(RETRY);
                self.queue.push_back(Machine::of(member));
            }
        }
        while self.running.len() < AT_ONCE
            && let Some(machine) = self.queue.pop_front()
        {
            let switch = switch.clone();
            self.running.spawn(async move {
                let result = check(&*switch, &machine, true).await;
                (machine, result)
            });
        }
        news
    }

    /// Forgets what a node's silence may explain, and the nodes that are gone or excluded.
    pub fn retain(&mut self, is_listed: impl Fn(&str) -> bool, is_silent: impl Fn(&str) -> bool) {
        self.results.retain(|id, checked| {
            checked.off_at.take_if(|_| is_silent(id));
            is_listed(id)
        });
    }

    pub fn failures(&self) -> usize {
        self.results.values().filter(|it| it.failure.is_some()).count()
    }

    /// Whether the node's device has been seen to be off while the node ran.
    pub fn is_foreign(&self, id: &str) -> Option<bool> {
        self.results.get(id)?.is_foreign
    }
}

impl Checked {
    /// Returns the failure if it is new.
    fn fail(&mut self, failure: String) -> Option<String> {
        (self.failure.replace(failure.clone()).as_ref() != Some(&failure)).then_some(failure)
    }
}
