//! `drain` and `resume`, with no shutdown.

use anyhow::{Result, ensure};

use super::{gate_says, has_last_write, says};
use crate::guest::Guest;

const MOUNTS: &str = "findmnt -rno TARGET,SOURCE,FSTYPE,VFS-OPTIONS | sort";

pub fn drain_and_resume(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh("mkdir /srv/data/{'a b',dev,part} /srv/bind
         mount -t tmpfs -o size=1M scratch '/srv/data/a b'
         mount --bind /dev /srv/data/dev
         mount --bind -o ro /srv/data/part /srv/bind
         systemd-run --unit=bystander -p PrivateTmp=yes sleep infinity")?;
    guest.start_writer("4", "90s")?;
    // This one has no file open. Only its declared need shows that it uses the volume.
    let unit = "[Unit]\nRequiresMountsFor=/srv/data\n[Service]\nExecStart=sleep infinity";
    guest.write("/etc/systemd/system/sleeper.service", unit)?;
    // And this one goes down with the writer, so it has to come back with it.
    let unit = "[Unit]\nRequires=writer.service\n[Service]\nExecStart=sleep infinity";
    guest.write("/etc/systemd/system/follower.service", unit)?;
    guest.write("/etc/systemd/system/sleeper.socket", "[Socket]\nListenStream=/run/sleeper")?;
    guest.sh("echo '/dev/vda /srv/data ext4 noauto' >/etc/fstab; systemctl daemon-reload")?;
    guest.sh("systemctl start sleeper.socket sleeper follower")?;
    let mounts = guest.sh(MOUNTS)?;

    let plan = guest.sh("node-watcher drain --dry-run")?;
    says(
        &plan,
        "Would stop sleeper.service, which uses /srv/data\nWould stop writer.service, which uses /srv/data\nWould free volume",
    )?;
    ensure!(guest.sh(MOUNTS)? == mounts, "a dry run changed the mounts");

    // Ctrl-C on a terminal stops the watching only.
    guest
        .sh("TERM=xterm script -qec 'timeout --foreground -s INT 3 node-watcher drain' /run/screen || true")?;
    says(&guest.sh("cat /run/screen")?, "drain under way")?;
    guest.until_status("the drain to go on", |status| status["drain"]["outcome"] == "drained")?;
    guest.sh("! systemctl is-active writer sleeper sleeper.socket")?;
    guest.sh("systemctl is-active bystander; node-watcher check /srv/data")?;
    has_last_write(&guest.disk.snapshot()?)?;
    says(
        &guest.sh("node-watcher facts")?,
        "drain ends as drained: 1 of 1 volumes gone, authorises no detach",
    )?;
    guest.sh("curl -sf http://127.0.0.1:9917/metrics | promtool check metrics")?;

    guest.sh("systemctl restart node-watcher; node-watcher resume")?;
    let restored = guest.sh(MOUNTS)?;
    ensure!(restored == mounts, "the mounts were\n{mounts}\nand are now\n{restored}");
    guest
        .sh("for unit in writer follower sleeper{,.socket}; do systemctl is-active $unit; done")?;

    // An operator's own shell is named, and left alone.
    guest.sh("systemd-run --unit=login --slice=user env -C /srv/data sleep infinity")?;
    guest.sh("node-watcher drain --detach")?;
    guest.until_status("the blocker", |it| gate_says(it, "volume:", "of login.service"))?;
    let lines = guest.sh_exits(1, "node-watcher drain --deadline 2s")?;
    says(&lines, "The drain ended: deadline")?;
    ensure!(!lines.contains('\u{1b}'), "control characters went down a pipe");
    guest.sh("systemctl is-active login; node-watcher resume; systemctl is-active writer")?;

    // Taking down a copy of /dev must not take down what is in the real one.
    guest.sh("systemctl stop login; umount /srv/data/dev; mount --rbind /dev /srv/data/dev")?;
    guest.sh("node-watcher drain --detach")?;
    guest.until("! mountpoint /srv/data")?;
    guest.sh("mountpoint /dev/pts; mountpoint /dev/shm").map(drop)
}
