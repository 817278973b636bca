//! The event loop's side of putting traffic back.

use std::time::Duration;

use facts::text::listed;
use model::event::{Event, EventKind};
use model::settings::Mode;
use tokio::time::Instant;

use super::input::{Input, Topic};
use super::state::Daemon;

/// A workload that is still starting is no problem.
const TIMEOUT: Duration = Duration::from_secs(30);
/// By then a workload that was stopped in place has been replaced.
const MOVED: Duration = Duration::from_secs(600);

impl Daemon {
    pub(super) fn restore_traffic(&mut self) {
        if self.config.shutdown.mode == Mode::Observe {
            return;
        }
        self.withdrawn.send_replace(self.model.withdrawn());
        let (balancers, inputs) = (self.performer.balancers.clone(), self.performer.inputs.clone());
        let mut withdrawn = self.withdrawn.subscribe();
        tokio::spawn(async move {
            let mut since = Instant::now();
            loop {
                let waited = since.elapsed();
                let pass =
                    balancers.restore(|id| withdrawn.borrow().contains(id), waited > MOVED).await;
                for message in pass.restored {
                    let _ = inputs
                        .send(Input::Event(Event::new(EventKind::TrafficRestored, message)))
                        .await;
                }
                let lost = pass
                    .failure
                    .map(|it| format!("a withdrawal may have to be undone by hand: {it}"));
                let problems =
                    listed(pass.waiting.iter().filter(|_| waited > TIMEOUT).chain(&lost));
                let _ = inputs
                    .send(Input::Problem(
                        Topic::Traffic,
                        Some(problems).filter(|it| !it.is_empty()),
                    ))
                    .await;
                let pause = (waited / 20).clamp(Duration::from_millis(500), TIMEOUT);
                tokio::select! {
                    () = tokio::time::sleep(pause), if !pass.waiting.is_empty() => {}
                    changed = withdrawn.changed() => match changed {
                        Ok(()) => since = Instant::now(),
                        Err(_) => return,
                    },
                }
            }
        });
    }
}
