//! The node's standing in its cluster, drain or no drain: what the orchestrator last said, when to
//! take work again, and the alarm for a volume that was freed too soon.

use std::collections::BTreeSet;
use std::time::Duration;

use facts::text::{Text, listed};
use facts::verdict::{Holder, Verdict};
use facts::volume::VolumeId;
use serde::{Deserialize, Serialize};

use crate::cluster::{ClusterEvent, ClusterWorkload, Life, Mark, View};
use crate::event::{Event, EventKind};
use crate::storage::volume::Epoch;
use crate::task::{Key, Task};
use crate::time::BootTime;
use crate::world::World;

/// A mount may be seen before its claim is. One that has gone this long without has none.
const UNCLAIMED: Duration = Duration::from_secs(30);

const COMPETING_DRAIN: &str = "kubelet's graceful shutdown is on, so a shutdown stops pods at once, honours no \
    disruption budget and may stop CSI plugins before they unstage; set its shutdownGracePeriod to 0";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Membership {
    pub root: Option<Text>,
    /// The last one. With the orchestrator out of reach, it still says what to stop first.
    pub view: View,
    pub round: u64,
    /// An operator has asked for our cordon to be lifted.
    pub resuming: bool,
    #[serde(skip)]
    heard: bool,
    #[serde(skip)]
    pub silence: Option<String>,
    /// kubelet has a delay lock of its own, and will stop the pods as soon as a shutdown begins.
    #[serde(skip)]
    pub competing_drain: bool,
}

/// Whether the orchestrator believes a volume to be in use here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum AttachmentState {
    #[default]
    Unknown,
    UnclaimedSince(BootTime),
    Claimed,
    /// It has let go, and whether the volume is still held is being looked into.
    Freed,
    FreedWhileHeld,
    Over,
}

impl AttachmentState {
    pub fn is_freed(self) -> bool {
        matches!(self, Self::Freed | Self::FreedWhileHeld | Self::Over)
    }
}

impl Membership {
    /// The view, if it was read after the last thing that we changed and is being kept current.
    pub fn fresh(&self) -> Option<&View> {
        Some(&self.view).filter(|view| self.heard && view.round == self.round)
    }

    pub fn read_afresh(&mut self) {
        self.round += 1;
    }
}

impl World {
    pub(super) fn take_cluster_event(&mut self, cluster_event: ClusterEvent) {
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
    pub(super) fn lift_cordon_when_due(&mut self, drained: bool) {
        let Some(view) = self.cluster.fresh() else { return };
        let Some(mark) = view.mark else { return self.cluster.resuming = false };
        let due = self.cluster.resuming || mark == Mark::EarlierBoot && view.unready.is_none();
        if mark == Mark::Superseded || due && !drained {
            self.start(Task::Uncordon { only_forget: mark == Mark::Superseded });
        }
    }

    /// Opens our readiness gates, and takes off our label once the node is fit for traffic.
    pub(super) fn keep_serving(&mut self, withdrawn: &BTreeSet<Text>, drained: bool) {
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

    pub(super) fn follow_attachments(&mut self) {
        let Some(view) = self.cluster.fresh().filter(|view| view.incomplete_list.is_none()) else {
            return;
        };
        let (mut audits, mut alarms) = (Vec::new(), Vec::new());
        for volume in self.volumes.iter_mut().filter(|it| !it.claims.is_empty()) {
            let attachments: Vec<_> = view.attachments_of(&volume.claims).cloned().collect();
            let in_use = attachments.iter().any(|it| it.in_use);
            attachments.into_iter().for_each(|it| it.claim.join(&mut volume.claims));
            let ended = volume.verdict.is_gone() || volume.superblock_ended && !volume.is_mounted();
            volume.attachment_state = match volume.attachment_state {
                _ if in_use => AttachmentState::Claimed,
                _ if ended => AttachmentState::Over,
                AttachmentState::Claimed => AttachmentState::Freed,
                AttachmentState::Unknown if self.settings.orchestrator.claims_every_volume() => {
                    AttachmentState::UnclaimedSince(self.now)
                }
                AttachmentState::UnclaimedSince(since) if since + UNCLAIMED <= self.now => {
                    AttachmentState::Freed
                }
                same => same,
            };
            match (volume.attachment_state, &volume.verdict) {
                (AttachmentState::Freed, Verdict::Mounted) => {
                    alarms.push((volume.storage.id.clone(), volume.epoch))
                }
                (AttachmentState::Freed, _) => audits.push((volume.subject(), volume.epoch)),
                _ => {}
            }
        }
        for (id, epoch) in alarms {
            self.audited(&id, epoch, Some(Vec::new()));
        }
        for (subject, epoch) in audits {
            self.start(Task::Audit { subject, epoch });
        }
    }

    pub(super) fn next_attachment_check(&self) -> Option<BootTime> {
        let due = self.volumes.iter().filter_map(|volume| match volume.attachment_state {
            AttachmentState::UnclaimedSince(since) => Some(since + UNCLAIMED),
            _ => None,
        });
        due.filter(|at| *at > self.now).min()
    }

    /// `holders` is None if nothing was found to use the volume.
    pub(super) fn audited(&mut self, id: &VolumeId, epoch: Epoch, holders: Option<Vec<Holder>>) {
        let volume = self.volumes.get_mut(id);
        let Some(volume) =
            volume.filter(|it| it.epoch == epoch && it.attachment_state == AttachmentState::Freed)
        else {
            return;
        };
        let Some(holders) = holders else { return volume.attachment_state = AttachmentState::Over };
        volume.attachment_state = AttachmentState::FreedWhileHeld;
        let state = match volume.is_mounted() {
            true => format!("mounted at {}", listed(&volume.points)),
            false => Verdict::Held { holders }.to_string(),
        };
        let report = volume.report();
        let message = format!(
            "{} has freed {}, but {} is still {state}. Another node may now write to it too",
            self.settings.orchestrator.title(),
            listed(&report.claims),
            report.backing(),
        );
        self.report(Event::new(EventKind::FreedWhileHeld, message).about(&report));
    }
}
