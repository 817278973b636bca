//! The part of `doctor` that needs the daemon's own credentials, view and problems.

use facts::drain::{ShutdownKind, Trigger};
use facts::text::{listed, one_line};
use fleet::finding::{Check, Finding};
use host::inspect::Findings;
use host::worker::Job;
use model::cluster::Life;
use model::drain::PlannedEviction;
use model::survey::Survey;
use model::time::spoken;

use super::input::Topic;
use super::state::Daemon;
use crate::config::Config;

impl Daemon {
    pub(super) fn examine(&self) -> impl Future<Output = Vec<Finding>> + use<> {
        let problems = self.problems.iter().filter_map(|(topic, problem)| finding(*topic, problem));
        let planned = self
            .model
            .dry_run(Trigger::Shutdown(ShutdownKind::Poweroff).into(), Survey::default())
            .evictions;
        let mut findings: Vec<Finding> = problems.chain(self.slow_workloads(&planned)).collect();
        if Config::load(self.loaded.named.as_deref()).is_ok_and(|it| !it.agrees_with(&self.loaded))
        {
            let message = "the files have changed since the daemon read them";
            findings.push(Check::Config.warning(message, "systemctl reload node-watcher"));
        }
        if !self.problems.contains_key(&Topic::Namespace) {
            findings.push(Check::Namespace.ok("the daemon sees the host's mounts"));
        }
        let (cluster, workers) = (self.performer.cluster.clone(), self.performer.workers.clone());
        let (subjects, workloads) =
            (self.model.subjects(), self.model.cluster_view().workloads.clone());
        async move {
            if let Some(cluster) = cluster {
                findings.extend(cluster.examine().await);
            }
            let survey: Survey = match workers.run(Job::Survey(subjects.clone(), None)).await {
                Ok(Findings { survey, .. }) => survey,
                Err(error) => {
                    let message = format!("cannot look for them: {}", one_line(error));
                    findings.push(Check::Pins.warning(message, "run doctor again"));
                    return findings;
                }
            };
            for subject in &subjects {
                for mut holder in survey.pins.get(&subject.storage.id).cloned().unwrap_or_default()
                {
                    let volume = subject.points.first().unwrap_or(&subject.storage.source);
                    if let Some(workload) = &mut holder.workload {
                        let known = workloads.iter().find(|it| it.id == workload.name);
                        // It stops before its volumes are unmounted, and takes its copies along.
                        if planned
                            .iter()
                            .any(|it| it.workload.id == workload.name && it.is_before_volumes)
                        {
                            continue;
                        }
                        workload.title = known.map(|it| it.name.clone());
                    }
                    findings.push(Check::Pins.warning(
                        format!("{holder} keeps a private copy of {volume} until it stops"),
                        "have its mount follow the host's: rslave, or mountPropagation: HostToContainer",
                    ));
                }
            }
            if !findings.iter().any(|it| it.check == Check::Pins) {
                findings.push(Check::Pins.ok("no container keeps a private copy of a volume"));
            }
            findings
        }
    }

    fn slow_workloads(&self, planned: &[PlannedEviction]) -> Option<Finding> {
        self.performer.cluster.as_ref()?;
        let deadline = self.fitted_deadline();
        let slow = planned
            .iter()
            .map(|it| &it.workload)
            .filter(|it| it.life != Life::Ended && it.grace > deadline);
        let slow = listed(slow.map(|it| format!("{} ({})", it.name, spoken(it.grace))));
        Some(Finding::of_slow_workloads(&slow, deadline))
    }
}

/// None where `doctor` looks for itself.
fn finding(topic: Topic, problem: &str) -> Option<Finding> {
    use Topic::*;
    const JOURNAL: &str = "mend the cause; `journalctl -u node-watcher` has more";
    Some(match topic {
        Agent | Limit | StopUnit => return None,
        Namespace => Check::Namespace.failure(
            problem,
            "remove ProtectSystem=, PrivateTmp= and their kin from `systemctl cat node-watcher`, and restart it",
        ),
        ProcessProbes | SuperblockProbe | MountProbe | OpenerProbe => Check::Kernel.warning(
            problem,
            "use a kernel with BTF and BPF tracing that is not locked down, and leave daemon.ebpf on",
        ),
        Bus => Check::Lock.failure(problem, "systemctl start dbus systemd-logind"),
        FdStore => Check::Lock.warning(problem, "run the daemon from its own unit"),
        FactLog => Check::Facts.failure(problem, "make daemon.state_dir writable, with room to spare"),
        FactDamage => Check::Facts.warning(problem, "see what is lost with `node-watcher facts verify`"),
        NewKey => Check::Facts.warning(problem, "enrol the line that `node-watcher facts key` prints"),
        Delivery => Check::Facts.warning(problem, "bring the receiver back; the facts then follow by themselves"),
        Reload | Units => Check::Config.warning(problem, "mend that, then `systemctl reload node-watcher`"),
        Cloud => Check::Config.failure(problem, "see that cloud.provider is this machine's, and that its metadata service can be reached"),
        Cluster => Check::Orchestrator.warning(problem, JOURNAL),
        MountTable | ProcessTree => Check::Daemon.failure(problem, JOURNAL),
        Notice | Traffic | Surge | Roll | Network | Disks | Recall | Remember | Http | Wall | Timeline => {
            Check::Daemon.warning(problem, JOURNAL)
        }
    })
}
