//! Waits for the holders of a draining volume to exit, so that its proof need not wait for a retry.

use host::signals;

use super::input::Input;
use super::state::{Daemon, HolderExitWatch};

impl Daemon {
    pub(super) fn watch_holder_exits(&mut self) {
        let held = self.model.awaited_holders();
        // A process that has begun to exit is named no more, and still holds the volume.
        self.exit_watches.retain(|id, exit_watch| {
            held.get(id).is_some_and(|now| now.is_empty() || *now == exit_watch.holders)
        });
        for (id, holders) in held.into_iter().filter(|(_, holders)| !holders.is_empty()) {
            self.exit_watches.entry(id.clone()).or_insert_with(|| {
                let (id, awaited) = (id.clone(), holders.clone());
                let task = self.performer.spawn(async move {
                    for process in awaited {
                        // If it cannot be waited for, the proof is only tried a little early.
                        let _ = signals::exited(process).await;
                    }
                    Input::HoldersGone(id)
                });
                HolderExitWatch { holders, task }
            });
        }
    }
}
