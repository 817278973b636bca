//! systemd over D-Bus: units, and the jobs that stop them or the machine.

use crate::clock;
use model::time::BootTime;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use facts::drain::ShutdownKind;
use facts::text::Text;
use futures_util::StreamExt;

use zbus::Connection;
use zbus::proxy::CacheProperties;
use zbus::wire::OwnedObjectPath;

pub const UNIT: &str = "node-watcher.service";
pub const STOP_UNIT: &str = "node-watcher-stop.service";
const TIMEOUT: Duration = Duration::from_secs(10);

type Job = (u32, String, String, String, OwnedObjectPath, OwnedObjectPath);
/// The name comes first.
type ListedUnit =
    (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);
/// The command line comes second.
type Exec = (String, Vec<String>, bool, u64, u64, u64, u64, u32, i32, i32);

#[zbus::proxy(
    interface = "org.freedesktop.systemd1.Manager",
    default_service = "org.freedesktop.systemd1",
    default_path = "/org/freedesktop/systemd1"
)]
pub trait Manager {
    fn subscribe(&self) -> zbus::Result<()>;
    fn reload(&self) -> zbus::Result<()>;
    fn load_unit(&self, name: &str) -> zbus::Result<OwnedObjectPath>;
    fn start_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn stop_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn kill_unit(&self, name: &str, whom: &str, signal: i32) -> zbus::Result<()>;
    fn list_jobs(&self) -> zbus::Result<Vec<Job>>;
    fn list_units_by_patterns(
        &self,
        states: &[&str],
        patterns: &[&str],
    ) -> zbus::Result<Vec<ListedUnit>>;

    #[zbus(signal)]
    fn job_new(&self, id: u32, job: OwnedObjectPath, unit: String) -> zbus::Result<()>;

    #[zbus(signal)]
    fn job_removed(
        &self,
        id: u32,
        job: OwnedObjectPath,
        unit: String,
        result: String,
    ) -> zbus::Result<()>;
}

#[zbus::proxy(
    interface = "org.freedesktop.systemd1.Unit",
    default_service = "org.freedesktop.systemd1"
)]
pub(crate) trait UnitObject {
    #[zbus(property)]
    fn load_state(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn active_state(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn active_enter_timestamp_monotonic(&self) -> zbus::Result<u64>;
    #[zbus(property)]
    fn transient(&self) -> zbus::Result<bool>;
    #[zbus(property)]
    fn fragment_path(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn triggered_by(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn required_by(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn bound_by(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn consists_of(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn before(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn conflicts(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn sub_state(&self) -> zbus::Result<String>;
}

#[zbus::proxy(
    interface = "org.freedesktop.systemd1.Service",
    default_service = "org.freedesktop.systemd1"
)]
pub(crate) trait ServiceObject {
    #[zbus(property, name = "MainPID")]
    fn main_pid(&self) -> zbus::Result<u32>;
    #[zbus(property)]
    fn exec_start(&self) -> zbus::Result<Vec<Exec>>;
    #[zbus(property)]
    fn exec_stop(&self) -> zbus::Result<Vec<Exec>>;
    #[zbus(property)]
    fn exec_stop_post(&self) -> zbus::Result<Vec<Exec>>;
    #[zbus(property)]
    fn working_directory(&self) -> zbus::Result<String>;
    #[zbus(property, name = "Result")]
    fn outcome(&self) -> zbus::Result<String>;
}

#[derive(Clone)]
pub struct Systemd(pub ManagerProxy<'static>);

pub async fn system_bus() -> zbus::Result<Connection> {
    let connect = zbus::connection::Builder::system().method_timeout(TIMEOUT).build();
    let connected = tokio::time::timeout(TIMEOUT, connect).await;
    connected.unwrap_or_else(|_| Err(zbus::Error::Failure("it does not answer".into())))
}

/// The kind of shutdown that starting this unit means, if any.
pub fn shutdown_kind(unit: &str) -> Option<ShutdownKind> {
    let name = unit.strip_suffix(".target")?;
    ShutdownKind::ALL
        .iter()
        .copied()
        .find(|kind| *kind != ShutdownKind::Unknown && kind.word() == name)
}

/// systemd's name for the mount at a path.
pub fn mount_unit(point: &Text) -> Text {
    unit_at(point, "mount")
}

/// The same for an automount or a swap file.
pub fn unit_at(path: &Text, kind: &str) -> Text {
    Text::new(escape(path.as_bytes().strip_prefix(b"/").unwrap_or(path.as_bytes())) + "." + kind)
}

/// The path of a mount unit.
pub fn mount_point(unit: &Text) -> Option<Text> {
    Text::unescape(&format!("/{}", unit.as_str().strip_suffix(".mount")?.replace('-', "/")))
}

/// As a part of a unit's name.
pub fn escape(name: &[u8]) -> String {
    let escape = |(index, byte): (usize, &u8)| match byte {
        b'/' => "-".to_owned(),
        b'.' if index > 0 => ".".to_owned(),
        b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b':' | b'_' => char::from(*byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    name.iter().enumerate().map(escape).collect()
}

impl Systemd {
    pub async fn new(bus: &Connection) -> zbus::Result<Self> {
        let manager =
            ManagerProxy::builder(bus).cache_properties(CacheProperties::No).build().await?;
        manager.subscribe().await?;
        Ok(Self(manager))
    }

    pub async fn shutdown_job(&self) -> zbus::Result<Option<ShutdownKind>> {
        let jobs = self.0.list_jobs().await?;
        Ok(jobs.iter().filter(|job| job.2 == "start").find_map(|job| shutdown_kind(&job.1)))
    }

    /// When the early boot last ended. A soft-reboot goes through it again.
    pub async fn userspace_started(&self) -> zbus::Result<BootTime> {
        let micros =
            self.unit(&"sysinit.target".into()).await?.active_enter_timestamp_monotonic().await?;
        Ok(clock::from_monotonic(Duration::from_micros(micros)))
    }

    /// Has systemd read its unit files again.
    pub async fn reload(&self) -> Result<()> {
        Ok(self.0.reload().await?)
    }

    pub async fn exists(&self, name: &Text) -> Result<bool> {
        Ok(self.unit(name).await?.load_state().await? != "not-found")
    }

    /// Whether a file or fstab defines the unit, as opposed to systemd having noticed a mount.
    pub async fn is_defined(&self, name: &Text) -> Result<bool> {
        Ok(!self.unit(name).await?.fragment_path().await?.is_empty())
    }

    /// Returns when the unit has stopped, however long that takes.
    pub async fn stop(&self, name: &Text) -> Result<()> {
        if self.is_active(name).await? {
            self.job(self.0.stop_unit(name.as_str(), "replace")).await?;
        }
        if self.is_active(name).await? {
            bail!("{name} was started again");
        }
        Ok(())
    }

    /// In a shutdown its job may be queued behind ours, so that is taken out of the order. The unit
    /// stops as it always does, and what is waited for is its state.
    pub async fn stop_out_of_turn(&self, name: &Text) -> Result<()> {
        if self.is_active(name).await? {
            self.0.stop_unit(name.as_str(), "ignore-dependencies").await?;
        }
        while self.is_active(name).await? {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Ok(())
    }

    pub async fn start(&self, name: &Text) -> Result<()> {
        match self.job(self.0.start_unit(name.as_str(), "replace")).await?.as_str() {
            "done" => Ok(()),
            result => bail!("{name} did not start: its job ended as {result:?}"),
        }
    }

    pub async fn signal(
        &self,
        name: &Text,
        whom: &str,
        signal: nix::sys::signal::Signal,
    ) -> Result<()> {
        Ok(self.0.kill_unit(name.as_str(), whom, signal as i32).await?)
    }

    pub async fn is_active(&self, name: &Text) -> Result<bool> {
        let state = self.unit(name).await?.active_state().await?;
        Ok(state != "inactive" && state != "failed")
    }

    pub(crate) async fn service(&self, name: &Text) -> zbus::Result<ServiceObjectProxy<'static>> {
        let path = self.0.load_unit(name.as_str()).await?;
        let builder = ServiceObjectProxy::builder(self.0.inner().connection()).path(path);
        builder.cache_properties(CacheProperties::No).build().await
    }

    pub(crate) async fn unit(&self, name: &Text) -> zbus::Result<UnitObjectProxy<'static>> {
        let path = self.0.load_unit(name.as_str()).await?;
        let builder = UnitObjectProxy::builder(self.0.inner().connection()).path(path);
        builder.cache_properties(CacheProperties::No).build().await
    }

    /// Queues a job, and returns its result.
    async fn job(
        &self,
        queue: impl Future<Output = zbus::Result<OwnedObjectPath>>,
    ) -> Result<String> {
        let mut removals = self.0.receive_job_removed().await?;
        let mut queue = std::pin::pin!(queue);
        let mut ours = None;
        // Signals are read while the call is out: a stream that fills up stalls the whole bus.
        let mut ended: Vec<(OwnedObjectPath, String)> = Vec::new();
        loop {
            tokio::select! {
                job = &mut queue, if ours.is_none() => ours = Some(job?),
                removal = removals.next() => {
                    let removal = removal.context("the connection to systemd was lost")?;
                    let removal = removal.args()?;
                    ended.push((removal.job, removal.result));
                }
            }
            if let Some(ours) = &ours
                && let Some((_, result)) = ended.drain(..).find(|(job, _)| job == ours)
            {
                return Ok(result);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_units_are_named_as_systemd_names_them() {
        assert_eq!(mount_unit(&"/srv/my data-1.x".into()).as_str(), r"srv-my\x20data\x2d1.x.mount");
        assert_eq!(mount_unit(&"/.snapshots".into()).as_str(), r"\x2esnapshots.mount");
        let odd = Text::from("/srv/my data-1.x");
        assert_eq!(mount_point(&mount_unit(&odd)), Some(odd));
    }
}
