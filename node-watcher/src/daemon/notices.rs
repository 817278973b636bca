//! Drains the node for a cloud's termination notice, acknowledges it after the final fact, and resumes
//! the node if it is withdrawn.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use cloud::{Notice, Provider, Timing};
use facts::drain::DrainMode;
use facts::gate::{GateId, GateState};
use facts::text::{listed, one_line};
use model::Command;
use model::drain::Phase;
use model::event::{Event, EventKind};
use model::settings::Mode;
use tokio::time::{Instant, sleep};

use super::handle::Handle;
use super::input::{Input, Topic};
use super::protocol::Question;
use super::state::Daemon;

const PAUSE: Duration = Duration::from_secs(1);
/// Throttling and 5xx answers pass in less than this.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Between the drain's deadline and the notice's time, for the final fact and for our own delay.
const MARGIN: Duration = Duration::from_secs(4);
/// A clock that is ahead must not leave no time at all to unmount.
const LEAST: Duration = Duration::from_secs(5);

struct Watcher {
    /// It is lent to a thread for each call.
    provider: Option<Box<dyn Provider>>,
    daemon: Handle,
    /// For a notice that gives no time.
    usual: Duration,
    /// None until the first answer.
    standing: Option<Vec<Notice>>,
    acknowledged: BTreeSet<String>,
}

impl Daemon {
    pub(super) fn await_cloud_notices(&self) {
        let booted = SystemTime::now() - Duration::from_nanos(host::clock::now().0);
        let provider = cloud::provider(&self.config.cloud, booted);
        if provider.is_some() && self.config.shutdown.mode == Mode::Enforce {
            let (daemon, usual) = (self.handle.clone(), self.config.shutdown.deadline);
            tokio::spawn(
                Watcher { provider, daemon, usual, standing: None, acknowledged: BTreeSet::new() }
                    .run(),
            );
        }
    }
}

impl Watcher {
    async fn run(mut self) {
        let (mut well_at, mut said) = (Instant::now(), None);
        loop {
            let problem = match self.pass().await {
                Ok(()) => {
                    well_at = Instant::now();
                    None
                }
                Err(error) => (well_at.elapsed() > TIMEOUT).then(|| one_line(error)),
            };
            if std::mem::replace(&mut said, problem.clone()) != problem {
                let _ = self.daemon.inputs.send(Input::Problem(Topic::Cloud, problem)).await;
            }
            sleep(PAUSE).await;
        }
    }

    async fn pass(&mut self) -> Result<()> {
        let notices =
            self.call(|it| it.notices()).await.context("a termination notice would be missed")?;
        let before = self.standing.replace(notices.clone());
        if notices.is_empty() {
            if before.is_none_or(|it| !it.is_empty()) {
                self.daemon.ask(Question::Command(Command::CloudNotice(None))).await?;
            }
            return Ok(());
        }
        let Some(left) = notices
            .iter()
            .filter_map(|it| time_left(it.timing, self.usual, SystemTime::now()))
            .min()
        else {
            return Ok(());
        };
        if before.is_none_or(|it| it != notices) {
            self.tell(format!(
                "The cloud gives notice of {}",
                listed(notices.iter().map(|it| &it.what))
            ))
            .await;
        }
        self.daemon.ask(Question::Command(Command::CloudNotice(Some(left)))).await?;
        for Notice { what, receipt, .. } in notices {
            let Some(receipt) = receipt.filter(|it| !self.acknowledged.contains(it)) else {
                continue;
            };
            if self.has_final_fact().await? {
                let sent = receipt.clone();
                self.call(move |it| it.acknowledge(&sent))
                    .await
                    .with_context(|| format!("{what} cannot be acknowledged"))?;
                self.acknowledged.insert(receipt);
                self.tell(format!("Acknowledged {what}: the cloud need not wait any longer")).await;
            }
        }
        Ok(())
    }

    async fn has_final_fact(&self) -> Result<bool> {
        Ok(self.daemon.status().await?.drain.is_some_and(|drain| {
            drain.drain_mode >= Some(DrainMode::Terminating)
                && matches!(drain.phase, Phase::Ended { .. })
                && drain
                    .gates
                    .iter()
                    .any(|it| it.name == GateId::Publish && it.state == GateState::Passed)
        }))
    }

    async fn call<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut dyn Provider) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut provider = self.provider.take().context("an earlier request has panicked")?;
        let (result, provider) =
            tokio::task::spawn_blocking(move || (call(&mut *provider), provider)).await?;
        self.provider = Some(provider);
        result
    }

    async fn tell(&self, message: String) {
        let _ = self
            .daemon
            .inputs
            .send(Input::Event(Event::new(EventKind::CloudNotice, message)))
            .await;
    }
}

/// The deadline of the drain. The model keeps the earliest that it has been told.
fn time_left(timing: Timing, usual: Duration, now: SystemTime) -> Option<Duration> {
    let whole = match timing {
        Timing::At(at) => at.duration_since(now).unwrap_or_default(),
        Timing::Within(time) => time,
        Timing::Unstated => return Some(usual),
        Timing::Begun => return None,
    };
    Some(Duration::from_secs(whole.saturating_sub(MARGIN).as_secs()).max(LEAST))
}
