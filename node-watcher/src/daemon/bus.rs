//! Follows logind and systemd, and fetches the lock.
//!
//! Their signals only prompt a look at their state. So a missed signal costs nothing lasting,
//! and a forged one nothing at all.

use std::sync::Arc;
use std::time::Duration;

use facts::text::one_line;
use futures_util::{Stream, StreamExt};
use host::logind::Logind;
use host::systemd::{self, Systemd};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use super::input::{BusEvent, Input, Shutdown};

/// A cancelled shutdown may send no signal.
const DURING_SHUTDOWN: Duration = Duration::from_secs(1);

pub struct Follower {
    pub inputs: mpsc::Sender<Input>,
    pub wants_lock: watch::Receiver<bool>,
    /// Asks for another look.
    pub prompt: Arc<Notify>,
}

impl Follower {
    pub async fn run(mut self) {
        let mut pause = Duration::from_millis(250);
        loop {
            let error = match systemd::system_bus().await {
                Ok(bus) => {
                    pause = Duration::from_millis(250);
                    let Err(error) = self.follow(&bus).await;
                    error
                }
                Err(error) => error,
            };
            let trouble = Some(format!("D-Bus cannot be reached: {}", one_line(error)));
            self.tell(BusEvent::Systemd(None)).await;
            self.tell(BusEvent::Looked { limit: None, shutdown: Shutdown::Unknown, trouble }).await;
            tokio::time::sleep(pause).await;
            pause = Duration::from_secs(10).min(pause * 2);
        }
    }

    async fn follow(&mut self, bus: &zbus::Connection) -> zbus::Result<std::convert::Infallible> {
        let logind = Logind::new(bus).await?;
        let mut systemd = None;

        // Subscribe first and look afterwards, so that nothing falls between the two.
        let replaced = Arc::new(Notify::new());
        let mut streams = JoinSet::new();
        streams.spawn(relay(logind.0.receive_prepare_for_shutdown().await?, self.prompt.clone()));
        streams.spawn(relay(logind.0.inner().receive_owner_changed().await?, replaced.clone()));

        // A lock from an earlier daemon or an earlier logind may be dead; a new one is certain.
        let mut has_fresh_lock = false;
        let mut before = Shutdown::None;
        loop {
            let mut trouble = None;
            if systemd.is_none() {
                let reached = self.reach_systemd(bus, &mut streams).await;
                trouble = reached
                    .as_ref()
                    .err()
                    .map(|it| format!("systemd does not answer: {}", one_line(it)));
                systemd = reached.ok();
            }
            if let Some(systemd) = &systemd
                && let Ok(state) = stop_unit(systemd).await
            {
                self.tell(BusEvent::StopUnit(state)).await;
            }
            let looked = look(&logind, systemd.as_ref()).await;
            let (limit, shutdown) = *looked.as_ref().unwrap_or(&(None, Shutdown::Unknown));
            if let Err(error) = looked {
                trouble = Some(format!("logind does not answer: {}", one_line(error)));
            }
            if shutdown == Shutdown::None && !has_fresh_lock && *self.wants_lock.borrow_and_update()
            {
                match logind.lock().await {
                    Ok(lock) => {
                        has_fresh_lock = true;
                        self.tell(BusEvent::Lock(lock)).await;
                    }
                    Err(error) => {
                        trouble = Some(format!("logind gives no lock: {}", one_line(error)))
                    }
                }
            }
            // Later in a shutdown, kubelet lets go because it has stopped the pods.
            if std::mem::replace(&mut before, shutdown) == Shutdown::None
                && let Ok(has_lock) = logind.has_lock_of("kubelet").await
            {
                self.tell(BusEvent::KubeletLock(has_lock)).await;
            }
            let unsettled = shutdown != Shutdown::None || trouble.is_some();
            let pause = if limit.is_some() { DURING_SHUTDOWN } else { 5 * DURING_SHUTDOWN };
            self.tell(BusEvent::Looked { limit, shutdown, trouble }).await;
            tokio::select! {
                () = self.prompt.notified() => {}
                () = replaced.notified() => has_fresh_lock = false,
                Ok(()) = self.wants_lock.changed() => has_fresh_lock = false,
                () = tokio::time::sleep(pause), if unsettled => {}
                _ = streams.join_next() => return Err(zbus::Error::Failure("the bus went away".into())),
            }
        }
    }

    async fn reach_systemd(
        &self,
        bus: &zbus::Connection,
        streams: &mut JoinSet<()>,
    ) -> zbus::Result<Systemd> {
        let systemd = Systemd::new(bus).await?;
        self.tell(BusEvent::UserspaceStarted(systemd.userspace_started().await?)).await;
        let jobs = systemd.0.receive_job_new().await?.filter(|job| {
            std::future::ready(
                job.args().is_ok_and(|it| systemd::shutdown_kind(&it.unit).is_some()),
            )
        });
        streams.spawn(relay(jobs, self.prompt.clone()));
        let ended = systemd.0.receive_job_removed().await?.filter(|job| {
            std::future::ready(job.args().is_ok_and(|it| it.unit == systemd::STOP_UNIT))
        });
        streams.spawn(relay(ended, self.prompt.clone()));
        self.tell(BusEvent::Systemd(Some(systemd.clone()))).await;
        Ok(systemd)
    }

    async fn tell(&self, event: BusEvent) {
        let _ = self.inputs.send(Input::Bus(event)).await;
    }
}

async fn stop_unit(systemd: &Systemd) -> anyhow::Result<Option<bool>> {
    let unit = systemd::STOP_UNIT.into();
    let is_active = systemd.is_active(&unit).await?;
    Ok((is_active || systemd.exists(&unit).await?).then_some(is_active))
}

async fn look(
    logind: &Logind,
    systemd: Option<&Systemd>,
) -> zbus::Result<(Option<Duration>, Shutdown)> {
    let job = async || match systemd {
        Some(systemd) => systemd.shutdown_job().await,
        None => Ok(None),
    };
    // Before logind is asked: by now it may have been stopped.
    if let Some(kind) = job().await? {
        return Ok((None, Shutdown::Running(kind)));
    }
    let (delayed, limit) = tokio::try_join!(logind.is_shutting_down(), logind.limit())?;
    let shutdown = if delayed { Shutdown::Delayed(logind.kind().await) } else { Shutdown::None };
    Ok((Some(limit), shutdown))
}

/// Reads a stream promptly, because one that fills up stalls the whole connection.
async fn relay(stream: impl Stream, prompt: Arc<Notify>) {
    stream.for_each(async |_| prompt.notify_one()).await;
}
