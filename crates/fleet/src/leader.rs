//! Waits to become the leader, renews its lease, and reconciles the nodes for as long as it has it.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use facts::text::one_line;
use tokio::time::{sleep, timeout};

use crate::controller::Controller;
use crate::fence::begin::StandBack;
use crate::fence::fencer::Fencer;
use crate::fence::platform::FencePlatform;
use crate::platform::Platform;
use crate::reconciler::Reconciler;
use crate::roll::fleet::Fleet;
use crate::surge::Ending;

/// The lead lasts for 15 seconds. One who cannot renew it has stopped acting well before that.
const RENEW: Duration = Duration::from_secs(3);
const RENEW_TIMEOUT: Duration = Duration::from_secs(7);
/// Long enough for the lead to lapse, and for another to take it.
const STAND_BACK: Duration = Duration::from_secs(35);

impl Controller {
    pub async fn run<P: FencePlatform, F: Fleet>(
        &self,
        open: impl AsyncFn() -> Result<P>,
        open_fleet: impl AsyncFn() -> Result<F>,
    ) -> Result<()> {
        let mut last = String::new();
        loop {
            let Err(error) = async { self.serve(&open().await?, &open_fleet).await }.await;
            self.metrics.leader.set(0);
            self.metrics.roll_problems.set(0);
            self.metrics.fence.clear();
            self.metrics.errors.inc();
            let pause = if error.is::<StandBack>() { STAND_BACK } else { RENEW };
            let error = one_line(error);
            if std::mem::replace(&mut last, error.clone()) != error {
                tracing::warn!("Starting over: {error}");
            }
            sleep(pause).await;
        }
    }

    async fn serve<F: Fleet>(
        &self,
        platform: &impl FencePlatform,
        open_fleet: impl AsyncFn() -> Result<F>,
    ) -> Result<Infallible> {
        // A dry run takes no lead, so that it can run beside the real one.
        while !self.dry_run && !platform.lead(&self.name).await? {
            sleep(RENEW).await;
        }
        self.metrics.leader.set((!self.dry_run).into());
        tracing::info!("{}", if self.dry_run { "Dry run: nothing is changed" } else { "Leading" });
        let renew = async {
            loop {
                sleep(RENEW).await;
                ensure!(
                    timeout(RENEW_TIMEOUT, platform.lead(&self.name)).await??,
                    "another has the lead"
                );
            }
        };
        let answers_requests = self.config.reboots && !self.dry_run;
        tokio::select! {
            lost = renew, if !self.dry_run => lost,
            failed = self.reconcile(platform) => failed,
            never = self.tend_surges(platform), if !self.dry_run => Ok(never),
            never = self.answer_requests(platform, open_fleet), if answers_requests => Ok(never),
        }
    }

    async fn reconcile(&self, platform: &impl FencePlatform) -> Result<Infallible> {
        let mut reconciler = Reconciler::begin(self, platform).await?;
        let Some(mut fencer) = Fencer::open(self, platform).await? else {
            loop {
                reconciler.pass().await?;
            }
        };
        loop {
            let mut listed = platform.members().await?;
            fencer.mark_down(&mut listed);
            let members = reconciler.file(listed).await;
            // First, so that no node is unmarked on a list from before its fence marked it.
            reconciler.reconcile(&members, |id| fencer.is_fencing(id)).await;
            fencer.pass(&mut reconciler, &members).await?;
        }
    }

    async fn tend_surges(&self, platform: &impl Platform) -> Infallible {
        let mut said: Vec<Ending> = Vec::new();
        loop {
            let endings = match platform.tend_surges().await {
                Ok(endings) => endings,
                Err(error) => {
                    self.metrics.errors.inc();
                    sleep(RENEW).await;
                    vec![Ending::Pending(format!("Surges cannot be read: {}", one_line(error)))]
                }
            };
            for ending in endings.iter().filter(|it| !said.contains(it)) {
                match ending {
                    Ending::Pending(message) => tracing::warn!("{message}"),
                    Ending::Over(message) => tracing::info!("{message}"),
                }
            }
            said = endings;
        }
    }
}
