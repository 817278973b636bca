//! Delays a suspend just long enough to say that the volumes stay mounted.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::time::Duration;

use facts::log::FactCache;
use facts::statement::Statement;
use futures_util::StreamExt;
use host::logind::Logind;
use host::systemd;
use tokio::sync::watch;

use super::handle::Handle;
use super::input::Input;
use crate::outbox::Outbox;

/// The longest that a suspend waits for the fact and its receivers.
const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Sleeper {
    pub daemon: Handle,
    pub outbox: Outbox,
    pub wants_lock: watch::Receiver<bool>,
    /// Shared with the event loop, which hands it on at a reload.
    pub lock: watch::Sender<Option<OwnedFd>>,
}

impl Sleeper {
    /// Trouble with the bus is the bus follower's to report.
    pub async fn run(mut self) {
        let mut pause = Duration::from_secs(1);
        loop {
            let Err(_) = self.follow().await;
            self.lock.send_replace(None);
            tokio::time::sleep(pause).await;
            pause = Duration::from_secs(60).min(pause * 2);
        }
    }

    async fn follow(&mut self) -> zbus::Result<Infallible> {
        let logind = Logind::new(&systemd::system_bus().await?).await?;
        let mut signals = logind.0.receive_prepare_for_sleep().await?;
        let mut restarts = logind.0.inner().receive_owner_changed().await?;
        // An inherited lock may be dead. It is closed only when there is a new one.
        let mut has_fresh_lock = false;
        loop {
            let sleeping = logind.0.preparing_for_sleep().await?;
            if sleeping != is_asleep(&self.daemon.facts.borrow()) {
                let _ = tokio::time::timeout(TIMEOUT, self.tell(sleeping)).await;
            }
            if sleeping || !*self.wants_lock.borrow_and_update() {
                has_fresh_lock = false;
                self.lock.send_replace(None);
            } else if !std::mem::replace(&mut has_fresh_lock, true) {
                self.lock.send_replace(Some(logind.sleep_lock().await?));
            }
            tokio::select! {
                Some(_) = signals.next() => {}
                Ok(()) = self.wants_lock.changed() => {}
                // logind may say that it has woken before its property does.
                () = tokio::time::sleep(Duration::from_secs(1)), if sleeping => {}
                _ = restarts.next() => return Err(zbus::Error::Failure("logind was replaced".into())),
            }
        }
    }

    async fn tell(&self, sleeping: bool) {
        let _ = self.daemon.inputs.send(Input::Sleep(sleeping)).await;
        let mut facts = self.daemon.facts.clone();
        let said =
            facts.wait_for(|cache| is_asleep(cache) == sleeping).await.map(|it| it.last_seq());
        self.outbox.clone().acknowledged(said.unwrap_or_default()).await;
    }
}

/// Whether that is the log's last word on it.
fn is_asleep(cache: &FactCache) -> bool {
    let word = |statement: &Statement| match statement {
        Statement::Suspended { .. } => Some(true),
        Statement::Woke | Statement::BootStarted => Some(false),
        _ => None,
    };
    cache.facts.iter().rev().find_map(|fact| word(&fact.statement)).unwrap_or(false)
}
