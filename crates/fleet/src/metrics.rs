//! The controller's metrics. Every label value is one of our own words.

use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result};

use crate::fence::metrics::FenceMetrics;
use crate::member::Level;
use crate::power::Power;

#[derive(Clone)]
pub struct Metrics {
    pub registry: Registry,
    pub leader: IntGauge,
    pub down: IntGaugeVec,
    pub distrusted: IntGauge,
    pub held_back: IntGauge,
    pub up_and_marked: IntGauge,
    pub roll_problems: IntGauge,
    pub changes: IntCounterVec,
    pub power: IntCounterVec,
    pub errors: IntCounter,
    pub(crate) fence: FenceMetrics,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let opts =
            |name: &str, help: &str| Opts::new(name, help).namespace("node_watcher_controller");
        let registry = Registry::new();
        let metrics = Self {
            fence: FenceMetrics::register(&registry)?,
            registry,
            leader: IntGauge::with_opts(opts("leader", "1 if this process is the one that acts."))?,
            down: IntGaugeVec::new(
                opts("down_nodes", "Nodes that are down, by how they are marked."),
                &["level"],
            )?,
            distrusted: IntGauge::with_opts(opts(
                "distrusted_nodes",
                "Nodes whose facts do not verify.",
            ))?,
            held_back: IntGauge::with_opts(opts(
                "held_back_nodes",
                "Nodes that are off, and beyond the cap.",
            ))?,
            up_and_marked: IntGauge::with_opts(opts(
                "up_and_marked_nodes",
                "Nodes that are up and still have our marks.",
            ))?,
            roll_problems: IntGauge::with_opts(opts(
                "roll_problems",
                "Nodes at which the controller's roll is refused, delayed or stopped.",
            ))?,
            changes: IntCounterVec::new(
                opts("changes_total", "Times that a node was given a level."),
                &["level"],
            )?,
            power: IntCounterVec::new(
                opts("power_answers_total", "Answers of the power command."),
                &["answer"],
            )?,
            errors: IntCounter::with_opts(opts(
                "errors_total",
                "Requests to the cluster that failed.",
            ))?,
        };
        for level in Level::ALL {
            metrics.down.with_label_values(&[level.word()]);
            metrics.changes.with_label_values(&[level.word()]);
        }
        for power in Power::ALL {
            metrics.power.with_label_values(&[power.word()]);
        }
        let Self {
            registry,
            leader,
            down,
            distrusted,
            held_back,
            up_and_marked,
            roll_problems,
            changes,
            power,
            errors,
            fence: _,
        } = metrics.clone();
        for gauge in [leader, distrusted, held_back, up_and_marked, roll_problems] {
            registry.register(Box::new(gauge))?;
        }
        for counters in [changes, power] {
            registry.register(Box::new(counters))?;
        }
        registry.register(Box::new(down))?;
        registry.register(Box::new(errors))?;
        Ok(metrics)
    }
}
