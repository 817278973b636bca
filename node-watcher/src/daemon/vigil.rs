//! Waits for the holders of a draining volume to exit, so that its proof need not wait for a retry.

use std::collections::BTreeMap;

use tokio::task::AbortHandle;

use super::{Daemon, Input};
use crate::host::signals;
use crate::model::drain::Drain;
use crate::model::process::ProcessId;
use crate::model::storage::VolumeId;
use crate::model::verdict::{Holder, Verdict};

pub struct Vigil {
    holders: Vec<ProcessId>,
    task: AbortHandle,
}

impl Drop for Vigil {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Daemon {
    pub(super) fn keep_vigil(&mut self) {
        let is_draining = self.model.drain.as_ref().is_some_and(Drain::is_draining);
        let mut held: BTreeMap<&VolumeId, Vec<ProcessId>> = BTreeMap::new();
        for volume in self.model.world.volumes.iter().take_while(|_| is_draining) {
            let Verdict::Held { holders } = &volume.verdict else { continue };
            held.insert(&volume.storage.id, holders.iter().filter_map(Holder::process).collect());
        }
        // A process that has begun to exit is named no more, and still holds the volume.
        self.vigils.retain(|id, vigil| {
            held.get(id).is_some_and(|now| now.is_empty() || *now == vigil.holders)
        });
        for (id, holders) in held.into_iter().filter(|(_, holders)| !holders.is_empty()) {
            self.vigils.entry(id.clone()).or_insert_with(|| {
                let (id, awaited) = (id.clone(), holders.clone());
                let task = self.performer.spawn(async move {
                    for process in awaited {
                        // If it cannot be waited for, the proof is only tried a little early.
                        let _ = signals::exited(process).await;
                    }
                    Input::HoldersGone(id)
                });
                Vigil { holders, task }
            });
        }
    }
}
