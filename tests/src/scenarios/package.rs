//! From a package to a protected node and back; then the same with `install`.

use anyhow::{Result, ensure};

use super::{has_last_write, is_locked, says};
use crate::guest::Guest;
use crate::site::Site;

const INSTALL: &str = "dpkg -i /usr/local/bin/node-watcher.deb";
const LIMIT: &str = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 \
                     org.freedesktop.login1.Manager InhibitDelayMaxUSec";

pub fn story(site: &Site) -> Result<()> {
    let guest = &mut site.guest("one", &[site.lab.programs.join("node-watcher.deb")])?;
    // The lab has put node-watcher there in its own way.
    guest.sh("systemctl start node-watcher multi-user.target; node-watcher uninstall
        mkdir -p '/opt/my tools'; mv /usr/bin/node-watcher '/opt/my tools'; rm -r /var/lib/node-watcher /run/node-watcher")?;
    is_gone(guest)?;

    guest.sh(INSTALL)?;
    is_protected(guest)?;
    guest.mount_data()?;
    guest.start_writer("8", "90s")?;
    // Outside a drain, an upgrade begins none.
    guest.sh(&format!("{INSTALL}; systemctl is-active writer; mountpoint /srv/data"))?;
    ensure!(guest.journal().events("drain-started").is_empty());
    let config = "/etc/node-watcher/config.toml";
    says(&guest.sh(&format!("echo typo >{config}; {INSTALL}; rm {config}"))?, "bad configuration")?;
    ensure!(is_locked(guest)?, "an upgrade over a bad configuration has dropped the lock");
    guest.sh("systemctl poweroff")?;
    let journal = guest.until_off()?;
    ensure!(journal.event("drain-finished")?.at() < journal.going_down()?.at());
    has_last_write(&guest.disk)?;

    guest.power_on()?;
    guest.until("node-watcher doctor --strict")?;
    says(&guest.sh("node-watcher report")?, "Longest  stop:writer.service")?;
    says(
        &guest.sh("journalctl -x NW_EVENT=previous-shutdown")?,
        "Subject: How the previous boot ended",
    )?;
    says(&guest.sh_exits(1, "node-watcher uninstall")?, "use the package manager")?;

    // A fence goes with the package, but only after its fact.
    guest.mount_data()?;
    guest.sh("node-watcher release /srv/data; dpkg -r node-watcher; mount /dev/vda /srv/data")?;
    is_gone(guest)?;
    guest.sh(INSTALL)?;
    is_protected(guest)?;
    guest.sh("dpkg -P node-watcher")?;
    is_gone(guest)?;

    guest.sh("umask 077; '/opt/my tools/node-watcher' install; ln -s '/opt/my tools/node-watcher' /usr/bin")?;
    is_protected(guest)?;
    guest.sh(
        "sed -i s/15min/1h/ /etc/systemd/logind.conf.d/zz-node-watcher.conf; node-watcher install",
    )?;
    says(&guest.sh(LIMIT)?, "t 3600000000")?;
    let facts = guest.sh("node-watcher facts; node-watcher facts verify")?;
    says(&facts, "poweroff ends as drained")?;
    says(&facts, "its fence is dropped")?;
    guest.sh("test -s /usr/local/share/man/man8/node-watcher.8; node-watcher uninstall; rm /usr/bin/node-watcher")?;
    is_gone(guest)
}

fn is_protected(guest: &mut Guest) -> Result<()> {
    says(&guest.sh("node-watcher doctor --strict")?, "This node is protected.")?;
    says(&guest.sh(LIMIT)?, "t 900000000")
}

fn is_gone(guest: &mut Guest) -> Result<()> {
    ensure!(!is_locked(guest)?, "the lock is left");
    guest.until(&format!("{LIMIT} | grep -x 't 5000000'"))?;
    let left = guest.sh(
        "systemctl list-units --all --no-legend 'node-watcher*' | grep -v 'not-found *inactive' || true
         pgrep -lx node-watcher || pgrep -lx nw-fence || true
         find /etc/systemd /usr/lib/systemd /usr/local/share /usr/local/lib -name '*node-watcher*'",
    )?;
    ensure!(left.is_empty(), "left behind:\n{left}");
    Ok(())
}
