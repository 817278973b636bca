//! Prometheus metrics, made afresh from the status at each scrape. Every label value is one of
//! our own fixed words, so the number of series never grows.

use facts::PreviousShutdown;
use facts::forced::{Forced, How};
use facts::gate::GateState;
use facts::verdict::VerdictKind;
use facts::volume::{Role, VolumeReport};
use host::clock;
use model::drain::Phase;
use model::event::EventKind;
use model::time::{BootTime, seconds};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};

use super::status::{HoldState, Status};

struct Page(Registry);

type Series<'a, const LABELS: usize> = ([&'a str; LABELS], f64);

impl Page {
    /// A name that ends in `_total` is a counter.
    fn family<'a, const LABELS: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; LABELS],
        series: impl IntoIterator<Item = Series<'a, LABELS>>,
    ) -> Result<()> {
        let options = Opts::new(name, help).namespace("node_watcher");
        if name.ends_with("_total") {
            let family = CounterVec::new(options, &labels)?;
            series.into_iter().for_each(|(at, value)| family.with_label_values(&at).inc_by(value));
            return self.0.register(Box::new(family));
        }
        let family = GaugeVec::new(options, &labels)?;
        series.into_iter().for_each(|(at, value)| family.with_label_values(&at).set(value));
        self.0.register(Box::new(family))
    }

    fn single(&self, name: &str, help: &str, value: impl Into<Option<f64>>) -> Result<()> {
        self.family(name, help, [], value.into().map(|value| ([], value)))
    }

    /// 1 for the word that applies, and 0 for the others.
    fn one_of<'a>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        words: impl IntoIterator<Item = &'a str>,
        current: Option<&str>,
    ) -> Result<()> {
        let series = words.into_iter().map(|word| ([word], f64::from(Some(word) == current)));
        self.family(name, help, [label], series)
    }
}

pub fn render(status: &Status) -> Result<String> {
    let page = Page(Registry::new());
    let about = [status.version.as_str(), status.mode.word(), status.orchestrator.word()];
    page.family("info", "What is running.", ["version", "mode", "orchestrator"], [(about, 1.0)])?;
    let uptime = seconds(clock::now().since(BootTime(0)));
    page.single("uptime_seconds", "Time since the machine booted.", uptime)?;
    page.single("problems", "Problems that `status` lists.", status.problems.len() as f64)?;
    page.single("last_fact_sequence", "The number of the latest fact.", status.last_fact as f64)?;
    let undelivered = status.last_delivered.map(|seq| status.last_fact.saturating_sub(seq) as f64);
    page.single("undelivered_facts", "Facts that a receiver has yet to acknowledge.", undelivered)?;
    let events = EventKind::ALL.iter().filter(|kind| super::journal::message_id(**kind).is_some());
    let events = events.map(|kind| ([kind.word()], *status.events.get(kind).unwrap_or(&0) as f64));
    page.family("events_total", "Journal events since the daemon started.", ["event"], events)?;
    hold(&page, status)?;
    machine(&page, status)?;
    TextEncoder::new().encode_to_string(&page.0.gather())
}

fn hold(page: &Page, status: &Status) -> Result<()> {
    let Status { hold, drain, previous_shutdown: previous, .. } = status;
    let states = HoldState::ALL.iter().map(|state| state.word());
    page.one_of("hold_state", "The state of the hold.", "state", states, Some(hold.state.word()))?;
    page.single("deadline_seconds", "The longest that a shutdown is held.", hold.deadline_seconds)?;
    page.single(
        "logind_limit_seconds",
        "logind's limit on delay locks.",
        hold.logind_limit_seconds,
    )?;

    page.single(
        "stop_unit_active",
        "Whether a shutdown that skips logind is held.",
        f64::from(hold.stop_unit),
    )?;

    let phase = drain.as_ref().map(|drain| drain.phase.word());
    page.one_of(
        "drain_phase",
        "Where the drain is, if there is one.",
        "phase",
        Phase::WORDS,
        phase,
    )?;
    let left = drain.as_ref().map_or(0.0, |drain| drain.seconds_left);
    page.single("drain_remaining_seconds", "Time to the drain's deadline.", left)?;
    let gates = GateState::ALL.iter().map(|state| {
        let gates = drain.iter().flat_map(|drain| &drain.gates);
        ([state.word()], gates.filter(|gate| gate.state == *state).count() as f64)
    });
    page.family("drain_gates", "The drain's gates.", ["state"], gates)?;

    let now: Vec<&Forced> =
        drain.iter().chain(&status.volume_drains).flat_map(|it| &it.forced).collect();
    let before: Vec<&Forced> = previous.iter().flat_map(|it| &it.forced).collect();
    for (name, help, forced) in [
        ("drain_forced", "What the drains that are in force have had to force.", now),
        ("previous_shutdown_forced", "What the previous boot's shutdown had to force.", before),
    ] {
        let count =
            |how: &How| ([how.word()], forced.iter().filter(|it| it.how == *how).count() as f64);
        page.family(name, help, ["how"], How::ALL.iter().map(count))?;
    }
    let outcome = previous.as_ref().map(|previous| previous.outcome.as_str());
    let outcomes = PreviousShutdown::outcomes();
    page.one_of("previous_shutdown", "How the previous boot ended.", "outcome", outcomes, outcome)?;
    let held = previous.as_ref().and_then(|previous| previous.seconds);
    page.single("previous_shutdown_duration_seconds", "How long it was held.", held)
}

fn machine(page: &Page, status: &Status) -> Result<()> {
    let volumes = Role::ALL.iter().flat_map(|role| {
        VerdictKind::ALL.iter().map(|verdict| {
            let volumes = status.volumes.iter();
            let count =
                volumes.filter(|it| it.role == *role && it.verdict.kind() == *verdict).count();
            ([role.word(), verdict.word()], count as f64)
        })
    });
    page.family("volumes", "Volumes on this node.", ["role", "verdict"], volumes)?;
    let count = |which: fn(&VolumeReport) -> bool| {
        status.volumes.iter().filter(|it| which(it)).count() as f64
    };
    page.single("fenced_volumes", "Volumes that are fenced.", count(|it| it.fenced))?;
    page.single(
        "unreachable_volumes",
        "Volumes whose storage path is lost.",
        count(|it| it.path_lost.is_some()),
    )?;
    page.single(
        "freed_while_held_volumes",
        "Volumes that the orchestrator has let go of while they are in use here.",
        count(|it| it.freed_while_held),
    )?;
    let probes = status.probes.iter().map(|(probe, up)| ([probe.as_str()], f64::from(*up)));
    page.family(
        "probe_up",
        "1 if the eBPF probe runs, 0 if its fallback does.",
        ["probe"],
        probes,
    )?;
    let counts = status.processes.counts;
    page.single("processes", "Processes in the tree.", status.processes.count as f64)?;
    page.single("process_events_total", "Process events from the probes.", counts.events as f64)?;
    page.single("probe_lost_events_total", "Events that the probes lost.", counts.lost as f64)?;
    page.single("process_resyncs_total", "Readings of all of /proc.", counts.resyncs as f64)
}
