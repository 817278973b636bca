//! logind over D-Bus: the delay lock, its limit, and whether a shutdown is under way.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use facts::drain::ShutdownKind;
use zbus::Connection;
use zbus::proxy::CacheProperties;

#[zbus::proxy(
    interface = "org.freedesktop.login1.Manager",
    default_service = "org.freedesktop.login1",
    default_path = "/org/freedesktop/login1"
)]
pub trait Login {
    fn inhibit(&self, what: &str, who: &str, why: &str, mode: &str) -> zbus::Result<zbus::OwnedFd>;

    fn list_inhibitors(&self) -> zbus::Result<Vec<(String, String, String, String, u32, u32)>>;

    fn reboot_with_flags(&self, flags: u64) -> zbus::Result<()>;

    fn power_off_with_flags(&self, flags: u64) -> zbus::Result<()>;

    fn reboot(&self, interactive: bool) -> zbus::Result<()>;

    fn power_off(&self, interactive: bool) -> zbus::Result<()>;

    #[zbus(signal)]
    fn prepare_for_sleep(&self, start: bool) -> zbus::Result<()>;

    #[zbus(property)]
    fn preparing_for_sleep(&self) -> zbus::Result<bool>;

    #[zbus(signal)]
    fn prepare_for_shutdown(&self, start: bool) -> zbus::Result<()>;

    #[zbus(property, name = "InhibitDelayMaxUSec")]
    fn inhibit_delay_max(&self) -> zbus::Result<u64>;

    #[zbus(property)]
    fn preparing_for_shutdown(&self) -> zbus::Result<bool>;

    #[zbus(property)]
    fn scheduled_shutdown(&self) -> zbus::Result<(String, u64)>;
}

pub struct Logind(pub LoginProxy<'static>);

impl Logind {
    pub async fn new(bus: &Connection) -> zbus::Result<Self> {
        // logind declares its limit constant, and yet changes it on a reload.
        LoginProxy::builder(bus).cache_properties(CacheProperties::No).build().await.map(Self)
    }

    /// Fails once a shutdown has begun.
    pub async fn lock(&self) -> zbus::Result<OwnedFd> {
        let why = "Draining workloads and freeing their volumes";
        self.0.inhibit("shutdown", "node-watcher", why, "delay").await.map(Into::into)
    }

    pub async fn sleep_lock(&self) -> zbus::Result<OwnedFd> {
        let why = "Saying that the volumes stay mounted";
        self.0.inhibit("sleep", "node-watcher", why, "delay").await.map(Into::into)
    }

    /// Anyone can give a lock any name, so it must be root's. kubelet has one for its graceful shutdown.
    pub async fn has_lock_of(&self, name: &str) -> zbus::Result<bool> {
        let locks = self.0.list_inhibitors().await?;
        Ok(locks.iter().any(|(what, who, _, _, user, _)| {
            what.contains("shutdown") && who == name && *user == 0
        }))
    }

    /// How long logind will wait for delay locks, after every drop-in has had its say.
    pub async fn limit(&self) -> zbus::Result<Duration> {
        self.0.inhibit_delay_max().await.map(Duration::from_micros)
    }

    /// From systemd 248 on, somebody's `block` lock refuses this, although we are root.
    pub async fn shut_down(&self, reboot: bool) -> zbus::Result<()> {
        const ROOT_CHECK_INHIBITORS: u64 = 1;
        let asked = match reboot {
            true => self.0.reboot_with_flags(ROOT_CHECK_INHIBITORS).await,
            false => self.0.power_off_with_flags(ROOT_CHECK_INHIBITORS).await,
        };
        match asked {
            Err(_) if self.is_shutting_down().await? => Ok(()),
            Err(error) if !is_unknown_method(&error) => Err(error),
            Err(_) if reboot => self.0.reboot(false).await,
            Err(_) => self.0.power_off(false).await,
            Ok(()) => Ok(()),
        }
    }

    pub async fn is_shutting_down(&self) -> zbus::Result<bool> {
        self.0.preparing_for_shutdown().await
    }

    /// logind files even an immediate shutdown as its scheduled one, which tells the kind before
    /// systemd has any job for it.
    pub async fn kind(&self) -> ShutdownKind {
        let (action, due) = self.0.scheduled_shutdown().await.unwrap_or_default();
        let kind = ShutdownKind::ALL.iter().find(|kind| kind.word() == action);
        // The power key does not replace a shutdown that is scheduled for later.
        let is_this_one = UNIX_EPOCH + Duration::from_micros(due) <= SystemTime::now();
        kind.copied().filter(|_| is_this_one).unwrap_or(ShutdownKind::Unknown)
    }
}

fn is_unknown_method(error: &zbus::Error) -> bool {
    matches!(error, zbus::Error::MethodError(name, ..) if name.as_str() == "org.freedesktop.DBus.Error.UnknownMethod")
}

/// The file that has the last word on logind's limit.
pub fn limit_file(root: &Path) -> Option<PathBuf> {
    // Of two files with one name, the one in the later directory hides the other.
    let dirs = ["usr/lib", "usr/local/lib", "run", "etc"].map(|it| root.join(it).join("systemd"));
    let main = dirs.iter().map(|dir| dir.join("logind.conf")).rfind(|file| file.exists());
    let entries =
        dirs.iter().flat_map(|dir| fs::read_dir(dir.join("logind.conf.d"))).flatten().flatten();
    let drop_ins: BTreeMap<_, _> = entries.map(|it| (it.file_name(), it.path())).collect();
    let sets_it = |file: &PathBuf| {
        let is_it =
            |line: &str| line.split('=').next().is_some_and(|it| it.trim() == "InhibitDelayMaxSec");
        file.extension().is_some_and(|it| it == "conf")
            && fs::read_to_string(file).is_ok_and(|text| text.lines().any(is_it))
    };
    main.into_iter().chain(drop_ins.into_values()).rfind(sets_it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_drop_in_that_sets_the_limit_and_is_not_hidden_is_named() {
        let root = tempfile::tempdir().unwrap();
        let write = |dir: &str, name: &str, text: &str| {
            let dir = root.path().join(dir).join("systemd/logind.conf.d");
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join(name), text).unwrap();
            Some(dir.join(name))
        };
        assert_eq!(limit_file(root.path()), None);
        let ours = write("etc", "99.conf", "InhibitDelayMaxSec=900");
        let theirs = write("usr/lib", "upgrades.conf", "[Login]\n InhibitDelayMaxSec = 30");
        write("etc", "z.conf", "#InhibitDelayMaxSec=1");
        write("etc", "z.conf.bak", "InhibitDelayMaxSec=1");
        assert_eq!(limit_file(root.path()), theirs);
        write("etc", "upgrades.conf", "");
        assert_eq!(limit_file(root.path()), ours);
    }
}
