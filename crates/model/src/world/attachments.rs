//! The alarm for a volume that the orchestrator has freed while it is still in use here.

use std::time::Duration;

use facts::text::listed;
use facts::verdict::{Holder, Verdict};
use facts::volume::VolumeId;

use super::state::World;
use crate::event::{Event, EventKind};
use crate::storage::volume::{AttachmentState, Epoch};
use crate::task::Task;
use crate::time::BootTime;

/// A mount may be seen before its claim is. One that has gone this long without has none.
const UNCLAIMED: Duration = Duration::from_secs(30);

impl World {
    pub fn follow_attachments(&mut self) {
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

    pub fn next_attachment_check(&self) -> Option<BootTime> {
        let due = self.volumes.iter().filter_map(|volume| match volume.attachment_state {
            AttachmentState::UnclaimedSince(since) => Some(since + UNCLAIMED),
            _ => None,
        });
        due.filter(|at| *at > self.now).min()
    }

    /// `holders` is None if nothing was found to use the volume.
    pub fn audited(&mut self, id: &VolumeId, epoch: Epoch, holders: Option<Vec<Holder>>) {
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
