//! A network namespace with no route out, for guests and a control plane.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};

use crate::Lab;
use crate::disk::Disk;
use crate::guest::Guest;
use crate::image::Debian;
use crate::qemu::Port;
use crate::shell::{Process, output, sbin};

/// Where guests reach what runs beside them.
pub const ADDRESS: &str = "10.77.0.1";

pub struct Site<'a> {
    pub lab: &'a Lab,
    pub dir: PathBuf,
    guests: Cell<u8>,
}

impl<'a> Site<'a> {
    /// Moves the calling thread, and so all that it starts, into a new network namespace.
    pub(crate) fn enter(lab: &'a Lab, dir: PathBuf) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET).context("THIS SCENARIO CANNOT RUN without root")?;
        let site = Self { lab, dir, guests: Cell::new(0) };
        site.sh(&format!(
            "ip link set lo up; ip link add lab address 52:54:00:00:00:01 type bridge
             ip address add {ADDRESS}/24 dev lab; ip link set lab up"
        ))?;
        Ok(site)
    }

    /// Runs a bash script beside the guests, in the site's directory.
    pub fn sh(&self, script: &str) -> Result<String> {
        output(sbin("bash").args(["-e", "-o", "pipefail", "-c", script]).current_dir(&self.dir))
    }

    pub fn write(&self, name: &str, content: &str) -> Result<()> {
        Ok(fs::write(self.dir.join(name), content)?)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.dir.join(name)).with_context(|| format!("reading {name}"))
    }

    /// Starts a guest that has the lab's own programs and `programs`.
    pub fn guest(&self, name: &str, programs: &[PathBuf]) -> Result<Guest> {
        let programs =
            [programs, &["lab-csi", "lab-web"].map(|it| self.lab.programs.join(it))].concat();
        self.start_guest(Debian::Twelve, name, &programs)
    }

    /// It has `files` in /usr/local/bin, and no node-watcher.
    pub fn arm64_guest(&self, name: &str, files: &[PathBuf]) -> Result<Guest> {
        self.start_guest(Debian::Arm64, name, files)
    }

    fn start_guest(&self, debian: Debian, name: &str, files: &[PathBuf]) -> Result<Guest> {
        self.guests.update(|count| count + 1);
        self.sh(&format!(
            "ip tuntap add dev {name} mode tap; ip link set dev {name} master lab up"
        ))?;
        let port = Port { name: name.to_owned(), number: 10 + self.guests.get() };
        Guest::create(self.lab, debian, &self.dir.join(name), Some(port), files)
    }

    /// An empty ext4 disk that the test CSI plugin can attach by this name.
    pub fn disk(&self, name: &str) -> Result<Disk> {
        Disk::format(self.dir.join(format!("{name}.img")))
    }

    pub fn program(&self, name: &str) -> String {
        self.lab.programs.join(name).display().to_string()
    }

    /// The setting that has a controller ask QEMU about a guest's power.
    pub fn power_command(&self) -> String {
        format!(
            "controller.power_command = ['{}']\n",
            self.lab.checkout.join("tests/guest/power.py").display()
        )
    }

    /// Waits until NAME.log has a line with `words` in it, beyond its first `skip` bytes.
    pub fn until_logged(&self, name: &str, skip: usize, words: &str) -> Result<()> {
        crate::wait_for(&format!("{words:?} in {name}.log"), || {
            Ok(self.read(&format!("{name}.log"))?[skip..].contains(words).then_some(()))
        })
    }

    /// Starts a program without root's capabilities, and in a PID namespace of its own so that its
    /// children end with it. Its output goes to NAME.log, and its /mnt is the directory NAME.
    pub fn serve(&self, name: &str, command: &[impl AsRef<OsStr>]) -> Result<Process> {
        let log = self.dir.join(format!("{name}.log"));
        let log = File::options().append(true).create(true).open(log)?;
        let child = Command::new("setpriv")
            .args(["--pdeathsig", "KILL", "unshare", "--pid", "--mount-proc", "--kill-child"])
            .args(["sh", "-ec", "mkdir -p $0; mount --bind $0 /mnt; exec \"$@\"", name])
            .args(["unshare", "--user", "--map-user=65534", "--map-group=65534"])
            .args(command)
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn();
        Ok(Process(child.with_context(|| format!("starting {name}"))?))
    }
}
