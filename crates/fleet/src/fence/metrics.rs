//! The metrics of fencing.

use prometheus::{IntCounterVec, IntGauge, Opts, Registry, Result};

use super::record::Step;

#[derive(Clone)]
pub struct FenceMetrics {
    pub steps: IntCounterVec,
    pub silent: IntGauge,
    pub refused: IntGauge,
    pub storm: IntGauge,
    pub failed_checks: IntGauge,
}

impl FenceMetrics {
    pub fn register(registry: &Registry) -> Result<Self> {
        let opts = |name: &str, help: &str| {
            Opts::new(name, help).namespace("node_watcher_controller_fence")
        };
        let gauge = |name: &str, help: &str| {
            let gauge = IntGauge::with_opts(opts(name, help))?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let steps = IntCounterVec::new(opts("steps_total", "Steps that fences took."), &["step"])?;
        for step in Step::ALL {
            steps.with_label_values(&[step.word()]);
        }
        registry.register(Box::new(steps.clone()))?;
        Ok(Self {
            steps,
            silent: gauge("silent_nodes", "Nodes that are silent for no known reason.")?,
            refused: gauge(
                "refused_nodes",
                "Silent nodes that need a fence, and cannot have one.",
            )?,
            storm: gauge("storm", "1 while too many nodes are silent for any to be fenced.")?,
            failed_checks: gauge(
                "failed_checks",
                "Nodes whose fence agent failed its last check.",
            )?,
        })
    }

    /// Only the leader knows them.
    pub fn clear(&self) {
        for gauge in [&self.silent, &self.refused, &self.storm, &self.failed_checks] {
            gauge.set(0);
        }
    }
}
