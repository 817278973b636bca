//! What the cluster says of the node, drain or no drain, and when the node takes work again.

use std::collections::BTreeSet;

use facts::text::{Text, listed};

use super::state::World;
use crate::cluster::{ClusterEvent, ClusterWorkload, Life, Mark};
use crate::task::{Key, Task};

const COMPETING_DRAIN: &str = "kubelet's graceful shutdown is on, so a shutdown stops pods at once, honours no \
    disruption budget and may stop CSI plugins before they unstage; set its shutdownGracePeriod to 0";

impl World {
    pub fn take_cluster_event(&mut self, cluster_event: ClusterEvent) {
        let cluster = &mut self.cluster;
        match cluster_event {
            ClusterEvent::Root(root) => {
                self.settings.selection.root = Some(root.clone());
                cluster.root = Some(root);
            }
            ClusterEvent::View(view) => {
                (cluster.view, cluster.heard, cluster.silence) = (*view, true, None)
            }
            ClusterEvent::Silent(reason) => {
                (cluster.heard, cluster.silence) = (false, Some(reason))
            }
        }
    }

    /// What `status` lists.
    pub fn cluster_problem(&self) -> Option<String> {
        let name = self.settings.orchestrator.title();
        if let Some(reason) = &self.cluster.silence {
            return Some(format!("{name} cannot be read: {reason}"));
        }
        let view = &self.cluster.view;
        let due = view.mark == Some(Mark::EarlierBoot) || self.cluster.resuming;
        let delay = self.tasks.error(&Key::Cordon).or(view.unready.as_deref());
        let delay = delay.filter(|_| due).map(|it| format!("this node takes no work yet: {it}"));
        let competing_drain = self.cluster.competing_drain.then(|| COMPETING_DRAIN.to_owned());
        let shut = view.workloads.iter().filter(|it| it.exposure.gate == Some(false));
        let shut = shut.filter_map(|it| {
            let error = self.tasks.error(&Key::Serve(it.id.clone()))?;
            Some(format!("the readiness gate of {} is shut: {error}", it.name))
        });
        let delay: Vec<String> = delay.into_iter().chain(competing_drain).chain(shut).collect();
        let problems: Vec<&String> =
            view.incomplete_list.iter().chain(&view.warnings).chain(&delay).collect();
        (!problems.is_empty()).then(|| listed(problems))
    }

    /// `drained` says that a drain, under way or ended, still wants the cordon.
    pub fn lift_cordon_when_due(&mut self, drained: bool) {
        let Some(view) = self.cluster.fresh() else { return };
        let Some(mark) = view.mark else { return self.cluster.resuming = false };
        let due = self.cluster.resuming || mark == Mark::EarlierBoot && view.unready.is_none();
        if mark == Mark::Superseded || due && !drained {
            self.start(Task::Uncordon { only_forget: mark == Mark::Superseded });
        }
    }

    /// Opens our readiness gates, and takes off our label once the node is fit for traffic.
    pub fn keep_serving(&mut self, withdrawn: &BTreeSet<Text>, drained: bool) {
        let Some(view) = self.cluster.fresh() else { return };
        let is_shut = |it: &&ClusterWorkload| {
            it.exposure.gate == Some(false)
                && it.life == Life::Running
                && !withdrawn.contains(&it.id)
        };
        let serve =
            |it: &ClusterWorkload| Task::Serve { workload: it.id.clone(), name: it.name.clone() };
        let mut tasks: Vec<Task> = view.workloads.iter().filter(is_shut).map(serve).collect();
        if view.excluded == Some(true) && !drained && view.unready.is_none() {
            tasks.push(Task::Include);
        }
        tasks.into_iter().for_each(|task| self.start(task));
    }
}
