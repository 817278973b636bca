//! The machines and the API as they truly are, and the promises that are checked against them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use facts::Key;
use facts::claim::Claim;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::config::ControllerConfig;
use crate::fence::messages::{Answer, DaemonState, Request};
use crate::fence::record::{Fences, Step};
use crate::member::{Heartbeat, Level, Member};
use crate::node_record::NodeRecord;
use crate::tests::{shutdown, signed, volume};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Well,
    /// It is hung, paused or cut off: it is not heard, and may write at any moment.
    Silent,
    /// Its daemon answers.
    DeadKubelet,
    Evacuating,
    Evacuated,
    /// In a held shutdown, and then between two boots.
    Rebooting,
    /// Its BMC calls it off.
    Suspended,
    Off,
    Booting,
}

pub struct Node {
    pub state: State,
    /// The second at which the state ends by itself.
    pub until: u64,
    pub boot: u64,
    /// Its volume is mounted.
    pub is_writer: bool,
    /// The cluster has a volume assigned to it.
    pub has_volume: bool,
    /// As the API has it.
    pub member: Member,
    pub heard_at: u64,
    /// The last second at which it had been silent for long enough.
    due_at: Option<u64>,
    pub request: Option<Request>,
    pub answer: Option<Answer>,
    key: Option<Key>,
    seq: u64,
}

pub struct World {
    pub config: ControllerConfig,
    pub nodes: Vec<Node>,
    began: Instant,
    random: u64,
    /// Whether requests fail or are slow, and operators interfere.
    pub has_faults: bool,
    pub api_down_until: u64,
    /// The BMCs take an order to switch off, and do not carry it out.
    pub ignores_off: bool,
    pub refuses_marks: bool,
    /// The holder, and the second of its last renewal.
    pub lease: (String, u64),
    pub node_records: BTreeMap<String, NodeRecord>,
    pub fences: (Fences, u64),
    /// When each stored fence was first acted on, by node and heartbeat.
    acts: BTreeMap<(usize, String), u64>,
    /// Each order to switch off, and each freeing: the second and the node.
    pub switched_off: Vec<(u64, usize)>,
    pub freed: Vec<(u64, usize)>,
    pub steps: BTreeSet<Step>,
    pub warnings: BTreeSet<&'static str>,
    /// An agent's task may have panicked unseen, so broken promises are collected.
    pub broken: Vec<String>,
}

pub fn claim() -> Claim {
    Claim { handle: Some("disk".into()), ..Claim::default() }
}

impl Node {
    fn change(&mut self) {
        self.member.version = (self.member.version.parse::<u64>().unwrap() + 1).to_string();
    }

    /// Its own clock is years out, which nothing may depend on.
    pub fn publish(&mut self, mut fact: Value) {
        self.seq += 1;
        fact["boot_id"] = format!("{}-{}", self.member.id, self.boot).into();
        let key = self.key.get_or_insert_with(|| Key::generate().unwrap());
        self.member.facts = signed(key, self.seq, fact).to_line();
        self.change();
    }

    pub fn mark(&mut self, level: Level) {
        (self.member.level, self.member.has_our_mark) = (level, level > Level::None);
        self.change();
    }
}

impl World {
    /// Node 0 runs the controllers, node 1 is excluded, and node 2 has no volume. Nodes 3 to 5 are
    /// the control plane.
    pub fn new(count: usize, seed: u64, config: ControllerConfig) -> Self {
        let node = |number: usize| Node {
            state: State::Well,
            until: 0,
            boot: 0,
            is_writer: number != 2,
            has_volume: number != 2,
            member: Member {
                id: number.to_string(),
                name: format!("node-{number}"),
                instance: format!("i-{number}"),
                up: true,
                boot: Some(format!("{number}-0")),
                version: "0".into(),
                heartbeat: Some(Heartbeat {
                    last: "first".into(),
                    period: Duration::from_secs(10),
                }),
                zone: format!("zone-{}", number % 2),
                is_control_plane: (3..6).contains(&number),
                is_excluded_from_fencing: number == 1,
                ..Member::default()
            },
            heard_at: 0,
            due_at: None,
            request: None,
            answer: None,
            key: None,
            seq: 0,
        };
        let mut nodes: Vec<Node> = (0..count).map(node).collect();
        nodes.iter_mut().for_each(|it| it.publish(json!({"kind": "boot-started"})));
        Self {
            config,
            nodes,
            began: Instant::now(),
            random: seed,
            has_faults: false,
            api_down_until: 0,
            ignores_off: false,
            refuses_marks: false,
            lease: (String::new(), 0),
            node_records: BTreeMap::new(),
            fences: Default::default(),
            acts: BTreeMap::new(),
            switched_off: Vec::new(),
            freed: Vec::new(),
            steps: BTreeSet::new(),
            warnings: BTreeSet::new(),
            broken: Vec::new(),
        }
    }

    pub fn now(&self) -> u64 {
        self.began.elapsed().as_secs()
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.random =
            self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) % bound
    }

    /// True once in `times`, and never without faults.
    pub fn rarely(&mut self, times: u64) -> bool {
        self.has_faults && self.below(times) == 0
    }

    pub fn require(&mut self, holds: bool, promise: &str, number: usize) {
        if !holds {
            let (now, state) = (self.now(), self.nodes[number].state);
            self.broken.push(format!("at {now} s, node {number} ({state:?}): {promise}"));
        }
    }

    /// Only a node that is well gets a new fault.
    pub fn fail(&mut self, number: usize, state: State, seconds: u64) {
        let now = self.now();
        let node = &mut self.nodes[number];
        let has_to_publish = matches!(state, State::Rebooting | State::Suspended);
        if node.state != State::Well || has_to_publish && now < self.api_down_until {
            return;
        }
        (node.state, node.until) = (state, now + seconds);
        match state {
            State::Rebooting => node.member.is_shutting_down = true,
            State::Suspended => node.publish(json!({"kind": "suspended", "volumes": []})),
            State::Off => node.is_writer = false,
            _ => {}
        }
    }

    pub fn cut_power(&mut self, number: usize) {
        // An operator may switch it on again at the worst moment.
        let off_for = if self.rarely(3) { self.below(4) } else { 300 + self.below(900) };
        let until = self.now() + off_for;
        let node = &mut self.nodes[number];
        (node.state, node.until, node.is_writer) = (State::Off, until, false);
    }

    pub fn power_on(&mut self, number: usize) {
        let until = self.now() + if self.rarely(2) { 0 } else { 40 };
        let node = &mut self.nodes[number];
        if node.state == State::Off {
            (node.state, node.until) = (State::Booting, until);
        }
    }

    /// One second of every node.
    pub fn tick(&mut self) {
        let (now, silence) = (self.now(), self.config.fence.silence.as_secs());
        for number in 0..self.nodes.len() {
            let node = &mut self.nodes[number];
            if now - node.heard_at >= silence {
                node.due_at = Some(now);
            }
            if now >= self.api_down_until {
                node.member.up &= now - node.heard_at < 50;
                self.live(number, now);
            }
        }
    }

    fn live(&mut self, number: usize, now: u64) {
        let (dice, fails, evacuation) = (self.below(1 << 30), self.rarely(4), 2 + self.below(6));
        let node = &mut self.nodes[number];
        let is_over = now >= node.until;
        match node.state {
            State::Well => {
                let boot = Some(format!("{number}-{}", node.boot));
                // kubelet changes the Node before it mounts anything.
                if !node.member.up || node.member.boot != boot {
                    (node.member.up, node.member.boot, node.member.is_shutting_down) =
                        (true, boot, false);
                    node.change();
                }
                if now % 10 == number as u64 % 10 || now - node.heard_at > 10 {
                    node.member.heartbeat.as_mut().unwrap().last = dice.to_string();
                    node.heard_at = now;
                }
                node.has_volume |= node.member.level == Level::None && number != 2;
                node.is_writer |= node.has_volume && node.member.level != Level::Freed;
            }
            State::Silent | State::DeadKubelet if is_over => node.state = State::Well,
            State::Suspended if is_over => {
                node.publish(json!({"kind": "woke"}));
                node.state = State::Well;
            }
            State::Rebooting | State::Booting if is_over => {
                (node.state, node.boot, node.is_writer) = (State::Well, node.boot + 1, false);
                node.publish(json!({"kind": "boot-started"}));
            }
            State::Off if is_over => return self.power_on(number),
            State::Evacuating if is_over => {
                let mut gone = volume("gone");
                gone["fenced"] = (!fails || dice % 2 == 0).into();
                let (is_clean, is_kept) = (!fails || dice % 2 == 1, !fails);
                node.publish(shutdown(json!({
                    "trigger": "command", "shutdown": null, "manner": "in-place", "evacuation": true,
                    "outcome": if is_clean { "drained" } else { "incomplete" }, "detach": is_clean,
                    "volumes": [if is_clean { gone } else { volume("mounted") }],
                })));
                // What is not fenced may be mounted again.
                (node.state, node.is_writer) = (State::Evacuated, !is_kept);
                node.until = now + [1, 3, 400, 400][dice as usize / 2 % 4];
            }
            State::Evacuated if is_over => {
                node.publish(json!({"kind": "retraction", "reason": "resume"}));
                node.state = State::Well;
            }
            _ => {}
        }
        let is_new = |it: &Request| node.answer.as_ref().is_none_or(|own| own.id != it.id);
        let Some(request) = node.request.clone().filter(is_new) else { return };
        if request.heartbeat != node.member.heartbeat.as_ref().unwrap().last {
            return;
        }
        let state = match node.state {
            State::DeadKubelet if request.evacuate_within.is_none() => DaemonState::Ready,
            State::DeadKubelet => {
                (node.state, node.until) = (State::Evacuating, now + evacuation);
                DaemonState::Evacuating
            }
            State::Evacuating | State::Evacuated => DaemonState::Evacuating,
            _ => return,
        };
        node.answer = Some(Answer { id: request.id, state });
        node.change();
    }

    /// A controller has ordered a power-off or an evacuation.
    pub fn act_on(&mut self, number: usize) {
        let now = self.now();
        let stored = self.fences.0.fences.iter().rfind(|it| it.machine.id == number.to_string());
        let heartbeat = stored.filter(|it| it.is_seeking_proof()).map(|it| it.heartbeat.clone());
        self.require(heartbeat.is_some(), "the intent is stored first", number);
        self.acts.entry((number, heartbeat.unwrap_or_default())).or_insert(now);
        let this_hour = self.acts.values().filter(|at| now - **at < 3600).count();
        self.require(this_hour <= self.config.fence.max_per_hour, "the limit for an hour", number);
        self.require(number > 2, "the controller's, an excluded or an idle node is spared", number);
        let Node { state, due_at, .. } = self.nodes[number];
        // One that comes back while the order is on its way cannot be saved.
        self.require(
            due_at.is_some_and(|at| now - at <= 6),
            "it has been silent for the set time",
            number,
        );
        let is_expected = matches!(state, State::Rebooting | State::Suspended);
        let was_silent_before = self.nodes[number].due_at != Some(now);
        self.require(!is_expected || was_silent_before, "a reboot or a suspend is spared", number);
    }

    pub fn order_off(&mut self, number: usize) {
        self.act_on(number);
        let now = self.now();
        self.switched_off.push((now, number));
        let is_counted = |it: &&Node| {
            it.member.level != Level::Freed
                && !it.member.is_shutting_down
                && it.state != State::Suspended
        };
        let is_silent = |it: &&Node| now - it.heard_at > 24;
        let zone = self.nodes[number].member.zone.clone();
        for scope in [None, Some(&zone)] {
            let nodes =
                self.nodes.iter().filter(|it| scope.is_none_or(|zone| it.member.zone == *zone));
            let all = nodes.clone().count();
            let silent = nodes.filter(is_counted).filter(is_silent).count();
            let is_few = silent <= 1 || silent * 100 <= all * self.config.fence.max_silent_percent;
            self.require(is_few, "nothing is fenced in a storm", number);
        }
        let running = self.nodes[3..6].iter().filter(|it| !is_silent(it)).count();
        self.require(
            !(3..6).contains(&number) || running >= 2,
            "the control plane's majority",
            number,
        );
    }
}
