//! The arm64 .rpm and tarball, in an emulated arm64 guest that has had no node-watcher.

use anyhow::{Result, ensure};

use super::{hold, is_locked, says};
use crate::guest::Guest;
use crate::site::Site;

/// Debian's rpm knows nothing of the packages that are installed.
const RPM: &str = "rpm --nodeps /usr/local/bin/node-watcher-arm64.rpm";

pub fn story(site: &Site) -> Result<()> {
    let packages =
        ["rpm", "tar.gz"].map(|it| site.lab.programs.join(format!("node-watcher-arm64.{it}")));
    let guest = &mut site.arm64_guest("one", &packages)?;
    ensure!(
        guest.sh("systemctl start multi-user.target; uname -m; ! command -v node-watcher")?
            == "aarch64"
    );

    guest.sh("cd /root; tar -xf /usr/local/bin/*.tar.gz; install node-watcher-*/node-watcher /usr/local/bin; node-watcher install")?;
    is_protected(guest)?;
    guest.sh("node-watcher uninstall; rm /usr/local/bin/node-watcher")?;
    ensure!(!is_locked(guest)?);

    guest.sh(&format!("{RPM} --install"))?;
    is_protected(guest)?;
    guest.sh("rpm --erase node-watcher; test ! -e /usr/bin/node-watcher; test -s /var/lib/node-watcher/facts.log")?;
    ensure!(!is_locked(guest)?);
    guest.sh(&format!("{RPM} --install; {RPM} --upgrade --replacepkgs"))?;
    is_protected(guest)?;
    hold::held_poweroff(guest)
}

fn is_protected(guest: &mut Guest) -> Result<()> {
    says(&guest.sh("node-watcher doctor")?, "This node is protected")?;
    let probes = guest.ask("status")?["probes"].take();
    ensure!(
        probes.as_object().is_some_and(|it| it.len() == 4 && it.values().all(|runs| runs == true)),
        "{probes}"
    );
    Ok(())
}
