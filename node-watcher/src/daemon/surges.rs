//! Ends each of this node's surges that the model does not want. The cluster has their records, so
//! a move that has gone well, an abort, a resume, a crash and a boot are all dealt with in this way.

use std::time::Duration;

use facts::text::{listed, one_line};
use fleet::surge::Ending;
use model::event::{Event, EventKind};
use model::settings::Mode;
use tokio::time::{Instant, sleep};

use super::input::{Input, Topic};
use super::state::Daemon;

/// A request that was under way when its drain ended has arrived by then.
const SETTLED: Duration = Duration::from_secs(15);
/// A replacement that is still starting is no problem.
const TIMEOUT: Duration = Duration::from_secs(60);

impl Daemon {
    pub(super) fn end_surges(&mut self) {
        let cluster = self.performer.cluster.clone();
        let Some(cluster) = cluster.filter(|_| self.config.shutdown.mode == Mode::Enforce) else {
            return;
        };
        self.surging.send_replace(self.model.surging());
        let (balancers, inputs) = (self.performer.balancers.clone(), self.performer.inputs.clone());
        let (mut surging, withdrawn) = (self.surging.subscribe(), self.withdrawn.clone());
        tokio::spawn(async move {
            let (mut since, mut was_pending) = (Instant::now(), false);
            loop {
                let waited = since.elapsed();
                // A drain may begin during the pass, so each surge is looked up as it is found.
                let pass =
                    cluster.end_surges(&|id| surging.borrow().contains(id), &*balancers).await;
                // A cluster that cannot be read has its own line in `status`.
                let is_pending = pass.is_err();
                let endings = pass.unwrap_or_else(|error| {
                    Vec::from_iter(was_pending.then(|| {
                        Ending::Pending(format!("A surge cannot be ended: {}", one_line(error)))
                    }))
                });
                if !endings.is_empty() {
                    // An extra instance may have been withdrawn, and may have to be put back.
                    withdrawn.send_modify(|_| {});
                }
                let mut pending = Vec::new();
                for ending in endings {
                    match ending {
                        Ending::Pending(reason) => pending.push(reason),
                        Ending::Over(message) => drop(
                            inputs
                                .send(Input::Event(Event::new(EventKind::SurgeEnded, message)))
                                .await,
                        ),
                    }
                }
                was_pending = !pending.is_empty();
                let problem = (was_pending && waited > TIMEOUT).then(|| listed(pending));
                let _ = inputs.send(Input::Problem(Topic::Surge, problem)).await;
                let pause = match is_pending || was_pending {
                    true => (waited / 30).clamp(Duration::from_millis(500), TIMEOUT),
                    false => SETTLED,
                };
                tokio::select! {
                    () = sleep(pause), if is_pending || was_pending || waited < SETTLED => {}
                    changed = surging.changed() => match changed {
                        Ok(()) => since = Instant::now(),
                        Err(_) => return,
                    },
                }
            }
        });
    }
}
