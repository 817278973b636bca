//! A workload's inbound traffic: how it gets there, and how to tell that it has left.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use facts::process::ProcessId;
use facts::text::Text;
use serde::{Deserialize, Serialize};

use crate::cluster::Failure;
use crate::gates::traffic::{TrafficReason, WithdrawnFrom};

/// Health checks from one address come no more often than this in one sample.
const MOST_CHECKS: u32 = 3;
const MOST_PATTERNS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrafficSettings {
    /// There is a proxy or a command to withdraw workloads from.
    pub has_balancers: bool,
    /// The node is to be labelled as excluded from load balancers.
    pub excludes_node: bool,
    pub timeout: Duration,
    pub quiet: Duration,
    pub units: BTreeMap<Text, TrafficPolicy>,
}

/// What one workload asks of the step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrafficPolicy {
    pub timeout: Option<Duration>,
    pub quiet: Option<Duration>,
    pub done: Option<DoneEndpoint>,
}

/// Where to ask an application whether it is done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DoneEndpoint {
    pub port: u16,
    pub path: String,
}

/// What its orchestrator knows of the ways to a workload.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exposure {
    pub policy: TrafficPolicy,
    /// Those with the same one are replicas of each other.
    pub replica_group: String,
    /// One budget may cover any of those with the same one.
    pub budget_group: String,
    /// The node's ports that are forwarded to it.
    pub forwarded: Vec<SocketAddr>,
    /// Whether its readiness gate is open, if it has ours.
    pub gate: Option<bool>,
    /// How long Nomad waits between deregistering its services and signalling it.
    pub delay: Duration,
    /// That wait has begun.
    pub deregistered: bool,
    /// The controller has made the pod unready, and holds its deletion until its traffic has left.
    pub held: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Target {
    /// A unit's name, or a workload's id.
    pub id: Text,
    pub name: Text,
    pub is_workload: bool,
    pub processes: Vec<ProcessId>,
    pub exposure: Exposure,
}

/// What a withdrawal has to respect.
#[derive(Clone, Copy, Debug, Default)]
pub struct WithdrawalOptions {
    /// Only if its job can spare it.
    pub budget: bool,
    /// Only if there is a node for its replacement.
    pub room: bool,
    /// Only if another instance is healthy, where there is another.
    pub last: bool,
    /// With `last`: a new instance is on its way, even if no balancer knows of it yet.
    pub surged: bool,
    /// The orchestrator can be asked to help.
    pub cluster: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Withdrawal {
    Made {
        from: Vec<String>,
        /// Why some may still send it traffic.
        failures: Vec<String>,
    },
    /// It takes no connections.
    Needless,
    /// The controller withdraws it when it is evicted, and reserves its budget first.
    Delegated,
    Refused(String),
    Failed(Failure),
    NoRoom(String),
    /// Why no other instance could take its traffic.
    Last(String),
}

/// What a workload's inbound connections did for a moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub watched: Duration,
    pub open: usize,
    /// Those with a request unanswered, or an answer unsent.
    pub busy: usize,
    /// How many requests came, by their sender, port and size.
    pub arrivals: BTreeMap<String, u32>,
    /// An answer is being streamed, or more happened than could be counted.
    pub flowing: bool,
    /// The application has said that it is done.
    pub done: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub open: usize,
    pub busy: usize,
    pub done: bool,
    /// For how long nothing has come but health checks.
    pub quiet: Duration,
    pub(crate) patterns: BTreeSet<String>,
}

impl TrafficPolicy {
    /// Takes in one setting, by the last word of its name.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "timeout" => self.timeout = Some(crate::time::duration(value)?),
            "quiet" => self.quiet = Some(crate::time::duration(value)?),
            "done" => self.done = Some(DoneEndpoint::parse(value)?),
            _ => return Err("is unknown; there are timeout, quiet and done".to_owned()),
        }
        Ok(())
    }

    /// Reads the labels that begin with `prefix`. Returns what is wrong with them.
    pub fn read<'a>(
        &mut self,
        prefix: &str,
        labels: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Vec<String> {
        let flaw = |(key, value): (&String, &String)| {
            let problem = self.set(key.strip_prefix(prefix)?, value).err()?;
            Some(format!("{} is ignored: {problem}", Text::new(key)))
        };
        labels.into_iter().filter_map(flaw).collect()
    }

    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }
}

impl DoneEndpoint {
    fn parse(given: &str) -> Result<Self, String> {
        let (port, path) = given.split_at(given.find('/').unwrap_or(0));
        let port = port.trim_start_matches(':').parse().ok();
        match port.filter(|_| path.len() <= 256 && path.bytes().all(|it| it.is_ascii_graphic())) {
            Some(port) => Ok(Self { port, path: path.to_owned() }),
            None => Err(format!(
                "{:?} is not a port and a path such as \"8080/done\"",
                Text::from(given)
            )),
        }
    }
}

impl fmt::Display for DoneEndpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", self.port, self.path)
    }
}

impl Evidence {
    /// A health check is a request that is like an earlier one, and rare.
    pub fn take(&mut self, sample: Sample) {
        let is_work = |(pattern, count): (&String, &u32)| {
            *count > MOST_CHECKS || !self.patterns.contains(pattern)
        };
        let has_work = sample.flowing || sample.arrivals.iter().any(is_work);
        self.quiet = if has_work { Duration::ZERO } else { self.quiet + sample.watched };
        if self.patterns.len() > MOST_PATTERNS {
            self.patterns.clear();
        }
        self.patterns.extend(sample.arrivals.into_keys().take(MOST_PATTERNS));
        (self.open, self.busy, self.done) = (sample.open, sample.busy, sample.done);
    }

    /// Why the wait is over, if it is.
    pub(crate) fn ending(&self, from: WithdrawnFrom, quiet: Duration) -> Option<TrafficReason> {
        if self.done {
            return Some(TrafficReason::SaysDone(from));
        }
        (self.busy == 0 && self.quiet >= quiet).then_some(TrafficReason::Quiet(from, quiet))
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.open == 1 { "connection" } else { "connections" };
        write!(out, "{} open {noun}, {} busy", self.open, self.busy)?;
        if self.quiet.is_zero() {
            write!(out, ", and requests still come")?;
        }
        Ok(())
    }
}
