//! A timeline, and what can be read from it: what took longest, and what blocked.

use std::time::Duration;

use facts::forced::Forced;
use facts::gate::{Gate, GateId, GateState};
use facts::text::Text;
use model::time::{BootTime, spoken};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A gate that counts connections says something new many times a second.
pub const MOST_STEPS: usize = 40;

/// Every time is in seconds since the drain began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub number: u64,
    pub node: Text,
    pub boot_id: String,
    /// With the boot, this tells one drain from another.
    pub started: BootTime,
    /// By the wall clock.
    pub began: String,
    pub trigger: String,
    pub outcome: Option<String>,
    pub seconds: f64,
    pub deadline_seconds: f64,
    pub gates: Vec<Lane>,
    #[serde(default)]
    pub forced: Vec<Forced>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    pub name: GateId,
    /// The name, with a volume's id replaced by what people call it.
    pub title: String,
    pub steps: Vec<Step>,
}

/// It lasts until the next one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub at: f64,
    pub state: GateState,
    pub detail: String,
    /// It waited for another gate. Version 0.1.0 did not store this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued: Option<bool>,
}

/// A gate at one moment.
pub struct Reading {
    pub gate: Gate,
    pub title: String,
    pub is_queued: bool,
}

/// A stretch in which a gate waited for one thing.
pub struct Span<'a> {
    pub from: f64,
    pub to: f64,
    /// It waited for another gate, which is where that time really went.
    pub is_queued: bool,
    pub detail: &'a str,
}

/// A step, from a time at which it is or is not a wait for another gate.
struct Moment<'a> {
    at: f64,
    step: &'a Step,
    is_queued: bool,
}

impl Timeline {
    pub fn note(&mut self, at: f64, gates: Vec<Reading>) {
        self.seconds = at;
        for lane in self.gates.iter_mut().filter(|lane| lane.last().state == GateState::Waiting) {
            if gates.iter().all(|it| it.gate.name != lane.name) {
                lane.add(Step {
                    at,
                    state: GateState::Passed,
                    detail: "no longer needed".to_owned(),
                    queued: Some(false),
                });
            }
        }
        for Reading { gate: Gate { name, state, detail }, title, is_queued } in gates {
            let step = Step { at, state, detail, queued: Some(is_queued) };
            match self.gates.iter_mut().find(|lane| lane.name == name) {
                Some(lane) => lane.add(step),
                None => self.gates.push(Lane { name, title, steps: vec![step] }),
            }
        }
    }

    pub fn ending(&self) -> &str {
        self.outcome.as_deref().unwrap_or("unfinished")
    }

    pub fn headline(&self) -> String {
        let Self { trigger, node, began, .. } = self;
        let [took, deadline] = [self.seconds, self.deadline_seconds].map(said);
        let end = match &self.outcome {
            Some(outcome) => format!("{outcome} after {took}"),
            None => format!("no end is recorded after {took}"),
        };
        format!("The {trigger} of {node} at {began}: {end}, of {deadline} allowed")
    }

    /// The lanes under their headings.
    pub fn groups(&self) -> Vec<(&'static str, Vec<&Lane>)> {
        let group = |heading: &'static str| {
            let mut lanes: Vec<&Lane> =
                self.gates.iter().filter(|it| it.heading() == heading).collect();
            lanes.sort_by_key(|lane| {
                (lane.name == GateId::Publish, lane.title.split_once(':').map(|it| it.1))
            });
            Some((heading, lanes)).filter(|(_, lanes)| !lanes.is_empty())
        };
        ["Steps", "Workloads", "Volumes"].into_iter().filter_map(group).collect()
    }

    pub fn spans<'a>(&self, lane: &'a Lane) -> Vec<Span<'a>> {
        let moments = self.moments(lane);
        let ends = moments.iter().skip(1).map(|next| next.at).chain([self.seconds]);
        let waits = moments.iter().zip(ends).filter(|(it, _)| it.step.state == GateState::Waiting);
        let span = |(&Moment { at, step, is_queued }, to): (&Moment<'a>, f64)| Span {
            from: at,
            to,
            is_queued,
            detail: &step.detail,
        };
        waits.map(span).collect()
    }

    /// A lane's steps. A step comes twice if a wait for a workload's stop ends in the middle of it.
    fn moments<'a>(&self, lane: &'a Lane) -> Vec<Moment<'a>> {
        let stops = self.gates.iter().filter(|it| matches!(it.name, GateId::Stop(_)));
        let mut stopped: Vec<f64> = stops.map(|it| it.last().at).collect();
        stopped.sort_by(f64::total_cmp);
        let follows_stops = matches!(lane.name, GateId::Replacement(_) | GateId::Claim(_));
        let ends = lane.steps.iter().skip(1).map(|next| next.at).chain([self.seconds]);
        let mut moments = Vec::new();
        for (step, end) in lane.steps.iter().zip(ends) {
            let is_queued = step.state == GateState::Waiting && self.is_queued(lane, step, step.at);
            moments.push(Moment { at: step.at, step, is_queued });
            if is_queued && follows_stops {
                let mut within = stopped.iter().filter(|it| step.at < **it && **it < end);
                let freed = within.find(|it| !self.is_queued(lane, step, **it));
                moments.extend(freed.map(|&at| Moment { at, step, is_queued: false }));
            }
        }
        moments
    }

    fn is_queued(&self, lane: &Lane, step: &Step, at: f64) -> bool {
        let waiting = self.gates.iter().filter(|it| it.state_at(at) == Some(GateState::Waiting));
        let stopping = waiting.filter_map(|it| match &it.name {
            GateId::Stop(workload) => Some(workload),
            _ => None,
        });
        let stopping: Vec<&Text> = stopping.collect();
        match &lane.name {
            GateId::Replacement(workload) if stopping.contains(&workload) => true,
            GateId::Claim(_) if !stopping.is_empty() => true,
            id => step.queued.unwrap_or_else(|| was_queued_in_0_1_0(id, &step.detail, &stopping)),
        }
    }

    /// The time that a gate took, apart from its waits for others.
    pub fn own_seconds(&self, lane: &Lane) -> f64 {
        self.spans(lane)
            .iter()
            .filter(|it| !it.is_queued)
            .fold(0.0, |sum, it| sum + it.to - it.from)
    }

    /// The gate that took longest, and what it spent most of that on.
    pub fn longest(&self) -> Option<(&Lane, &str)> {
        let lane =
            self.gates.iter().max_by(|a, b| self.own_seconds(a).total_cmp(&self.own_seconds(b)))?;
        let own = self.spans(lane).into_iter().filter(|it| !it.is_queued);
        Some((lane, own.max_by(|a, b| (a.to - a.from).total_cmp(&(b.to - b.from)))?.detail))
    }

    /// The gates that never passed.
    pub fn blockers(&self) -> impl Iterator<Item = &Lane> {
        let is_queued_last =
            |lane: &Lane| lane.name == GateId::Publish && lane.last().state == GateState::Waiting;
        self.gates
            .iter()
            .filter(move |lane| lane.last().state != GateState::Passed && !is_queued_last(lane))
    }

    /// What took longest and what blocked, each as a label and a sentence.
    pub fn summary(&self) -> Vec<(&'static str, String)> {
        let longest = self.longest().map(|(lane, detail)| {
            ("Longest", format!("{}, {}: {detail}", lane.title, said(self.own_seconds(lane))))
        });
        let blocked =
            self.blockers().map(|it| ("Blocked", format!("{}: {}", it.title, it.last().detail)));
        let forced = self.forced.iter().map(|it| ("Forced", it.to_string()));
        longest.into_iter().chain(blocked).chain(forced).collect()
    }

    pub fn to_json(&self) -> Value {
        let Self { number, node, boot_id, began, trigger, seconds, deadline_seconds, .. } = self;
        let as_charted = |lane: &Lane| {
            let step =
                |it: &Moment<'_>| Step { at: it.at, queued: Some(it.is_queued), ..it.step.clone() };
            Lane { steps: self.moments(lane).iter().map(step).collect(), ..lane.clone() }
        };
        let gates: Vec<Lane> = self.gates.iter().map(as_charted).collect();
        json!({
            "number": number, "node": node, "boot_id": boot_id, "began": began, "trigger": trigger,
            "outcome": self.ending(), "seconds": seconds, "deadline_seconds": deadline_seconds, "gates": gates,
            "forced": self.forced, "longest": self.longest().map(|(lane, _)| &lane.name),
            "blocked": self.blockers().map(|lane| &lane.name).collect::<Vec<&GateId>>(),
        })
    }
}

impl Lane {
    pub fn last(&self) -> &Step {
        &self.steps[self.steps.len() - 1]
    }

    fn state_at(&self, at: f64) -> Option<GateState> {
        self.steps.iter().rfind(|step| step.at <= at).map(|step| step.state)
    }

    fn add(&mut self, step: Step) {
        let (last, is_full) = (self.steps.len() - 1, self.steps.len() >= MOST_STEPS);
        match &mut self.steps[last] {
            before if before.state == step.state && (is_full || before.detail == step.detail) => {
                (before.detail, before.queued) = (step.detail, step.queued);
            }
            _ => self.steps.push(step),
        }
    }

    fn heading(&self) -> &'static str {
        match &self.name {
            GateId::Volume(_) | GateId::Claim(_) => "Volumes",
            id if id.subject().is_some() => "Workloads",
            _ => "Steps",
        }
    }
}

/// That version stored only its messages, which therefore cannot change any more.
fn was_queued_in_0_1_0(id: &GateId, detail: &str, stopping: &[&Text]) -> bool {
    const WAITS: [&str; 5] = [
        "waits for the other gates",
        "stops after ",
        "waits for its traffic",
        "once it has stopped",
        "which is inside it",
    ];
    let awaits_user =
        detail.contains("waits for") && stopping.iter().any(|it| detail.contains(it.as_str()));
    WAITS.iter().any(|wait| detail.contains(wait))
        || detail.ends_with(" is mounted")
        || matches!(id, GateId::Volume(_)) && awaits_user
}

pub fn said(seconds: f64) -> String {
    spoken(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
