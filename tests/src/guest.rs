//! A Debian guest with node-watcher installed and a data disk: what a scenario talks to.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::disk::Disk;
use crate::image::{Debian, Image, Payload};
use crate::journal::Journal;
use crate::qemu::{Machine, Port, Qemu};
use crate::snapshot::Snapshot;
use crate::{Lab, wait_for};

pub struct Guest {
    /// For what is done to the machine from outside: its disk and its power.
    pub qemu: Qemu,
    machine: Machine,
    snapshot: Option<Snapshot>,
    /// /dev/vda in the guest: ext4, and empty at first.
    pub disk: Disk,
}

/// All that goes into a guest before its first boot.
pub(crate) struct Blueprint {
    pub image: Image,
    pub files: Vec<Payload>,
    pub units: Vec<&'static str>,
    pub machine: Machine,
}

impl Blueprint {
    fn new(lab: &Lab, debian: Debian, dir: &Path, port: Option<Port>) -> Result<Self> {
        let shipped = |from: &str, to: &str| Payload {
            from: lab.checkout.join(from),
            to: format!("{to}/{}", from.rsplit('/').next().unwrap_or(from)),
        };
        let mut files = vec![
            Payload { from: lab.programs.join("node-watcher"), to: "/usr/bin/node-watcher".into() },
            shipped("systemd/node-watcher.service", "/etc/systemd/system"),
            shipped("systemd/node-watcher-stop.service", "/etc/systemd/system"),
            shipped("systemd/node-watcher-scope.conf", "/etc/systemd/system/docker-.scope.d"),
            shipped(
                "systemd/node-watcher-scope.conf",
                "/etc/systemd/system/cri-containerd-.scope.d",
            ),
            shipped("systemd/zz-node-watcher.conf", "/etc/systemd/logind.conf.d"),
            shipped("tests/guest/lab-agent.service", "/etc/systemd/system"),
            shipped("tests/guest/lab-journal.service", "/etc/systemd/system"),
            shipped("tests/guest/lab-agent", "/usr/local/bin"),
            shipped("tests/guest/slow-writer", "/usr/local/bin"),
        ];
        let mut units = vec!["node-watcher.service", "lab-agent.service", "lab-journal.service"];
        if port.is_some() {
            files.push(shipped("tests/guest/lab-network.service", "/etc/systemd/system"));
            units.push("lab-network.service");
        }
        // That guest gets node-watcher from a package.
        if debian == Debian::Arm64 {
            files.retain(|it| !it.to.contains("node-watcher"));
            units.retain(|it| !it.contains("node-watcher"));
        }
        let image = Image::cached(&lab.checkout, &lab.cache, debian)?;
        let [kernel, initrd] = image.kernel(&lab.kernel);
        let machine =
            Machine { dir: dir.to_owned(), kernel, initrd, debian, root_format: "raw", port };
        Ok(Self { image, files, units, machine })
    }

    /// Makes the disks in `dir` and powers the guest on, without waiting for it to boot.
    pub fn boot(&self, dir: &Path) -> Result<Guest> {
        fs::create_dir_all(dir)?;
        self.image.instantiate(&dir.join("root.img"), &self.files, &self.units)?;
        let disk = Disk::format(dir.join("data.img"))?;
        let machine = Machine { dir: dir.to_owned(), ..self.machine.clone() };
        Ok(Guest { qemu: Qemu::start(&machine)?, machine, disk, snapshot: None })
    }
}

impl Guest {
    /// Starts a guest with `programs` in its /usr/local/bin, and does not wait for it to
    /// boot.
    pub(crate) fn create(
        lab: &Lab,
        debian: Debian,
        dir: &Path,
        port: Option<Port>,
        programs: &[PathBuf],
    ) -> Result<Self> {
        let mut blueprint = Blueprint::new(lab, debian, dir, port)?;
        blueprint.files.extend(programs.iter().map(|from| Payload {
            from: from.clone(),
            to: format!("/usr/local/bin/{}", from.file_name().unwrap_or_default().display()),
        }));
        blueprint.boot(dir)
    }

    /// Starts a guest with no network from the snapshot of one that has just booted.
    pub(crate) fn restore(lab: &Lab, dir: &Path, debian: Debian) -> Result<Self> {
        let blueprint = Blueprint::new(lab, debian, dir, None)?;
        let snapshot = Snapshot::cached(&lab.cache, &blueprint)?;
        Self::from_snapshot(snapshot, Machine { root_format: "qcow2", ..blueprint.machine })
    }

    fn from_snapshot(snapshot: Snapshot, machine: Machine) -> Result<Self> {
        snapshot.copy_to(&machine.dir)?;
        let qemu = Qemu::restore(&machine, &snapshot.state())?;
        let disk = Disk { image: machine.dir.join("data.img") };
        let mut guest = Self { qemu, machine, disk, snapshot: Some(snapshot) };
        guest.write_functions()?;
        Ok(guest)
    }

    /// They are no part of the snapshot, so that a change to them needs no new one.
    pub fn write_functions(&mut self) -> Result<()> {
        if self.machine.debian != Debian::Twelve {
            self.write("/run/hold.py", include_str!("../guest/hold.py"))?;
            let functions =
                [include_str!("../guest/storage.sh"), include_str!("../guest/workloads.sh")];
            self.write("/run/lab-functions", &functions.concat())?;
        }
        Ok(())
    }

    /// Throws away all that has happened to a lone guest, and starts it from its snapshot again.
    pub fn rewind(&mut self) -> Result<()> {
        let snapshot = self.snapshot.take().context("this guest has no snapshot")?;
        self.qemu.cut_power()?;
        *self = Self::from_snapshot(snapshot, self.machine.clone())?;
        Ok(())
    }

    /// A path beside the guest's disks and logs.
    pub fn file(&self, name: &str) -> PathBuf {
        self.machine.dir.join(name)
    }

    pub fn address(&self) -> String {
        self.machine.port.as_ref().map(Port::address).unwrap_or_default()
    }

    pub fn uuid(&self) -> String {
        self.machine.port.as_ref().map(Port::uuid).unwrap_or_default()
    }

    /// The last byte of its addresses.
    pub fn number(&self) -> u8 {
        self.machine.port.as_ref().map_or(0, |it| it.number)
    }

    /// Runs a bash script, which must succeed.
    pub fn sh(&mut self, script: &str) -> Result<String> {
        self.sh_exits(0, script)
    }

    /// Runs a bash script, which must end with `expected`.
    pub fn sh_exits(&mut self, expected: i32, script: &str) -> Result<String> {
        let (status, output) = self.qemu.execute(script)?;
        ensure!(status == expected, "`{script}` exited {status}, not {expected}:\n{output}");
        Ok(output)
    }

    /// Repeats a script until it succeeds.
    pub fn until(&mut self, script: &str) -> Result<String> {
        wait_for(&format!("`{script}`"), || {
            let (status, output) = self.qemu.execute(script)?;
            Ok((status == 0).then_some(output))
        })
    }

    /// Runs a node-watcher verb with `--json`. A stream comes back as an array.
    pub fn ask(&mut self, verb: &str) -> Result<Value> {
        let (_, output) = self.qemu.execute(&format!("node-watcher {verb} --json"))?;
        let parsed = if verb.starts_with("facts") {
            output.lines().map(serde_json::from_str::<Value>).collect()
        } else {
            serde_json::from_str(&output)
        };
        parsed.with_context(|| format!("`node-watcher {verb}` printed:\n{output}"))
    }

    /// Waits until `node-watcher status` satisfies `holds`.
    pub fn until_status(&mut self, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        wait_for(what, || {
            let (status, output) = self.qemu.execute("node-watcher status --json")?;
            Ok(serde_json::from_str(&output).ok().filter(|json| status == 0 && holds(json)))
        })
    }

    pub fn write(&mut self, path: &str, content: &str) -> Result<()> {
        self.sh(&format!("cat >{path} <<'END OF FILE'\n{content}\nEND OF FILE")).map(drop)
    }

    /// Replaces the configuration and restarts the daemon.
    pub fn configure(&mut self, toml: &str) -> Result<()> {
        self.write("/etc/node-watcher/config.toml", toml)?;
        self.sh("systemctl restart node-watcher").map(drop)
    }

    /// Mounts the data disk at /srv/data.
    pub fn mount_data(&mut self) -> Result<()> {
        self.until("mount /dev/vda /srv/data").map(drop)
    }

    /// Starts writer.service, which appends to /srv/data/log and needs `to_stop` seconds (or
    /// "forever") to stop. systemd kills it after `patience`.
    pub fn start_writer(&mut self, to_stop: &str, patience: &str) -> Result<()> {
        let unit = format!(
            "[Service]\nExecStart=/usr/local/bin/slow-writer /srv/data/log {to_stop}\n\
             KillMode=mixed\nTimeoutStopSec={patience}"
        );
        self.write("/etc/systemd/system/writer.service", &unit)?;
        self.sh("rm -f /srv/data/log; systemctl daemon-reload; systemctl start writer")?;
        self.until("test -s /srv/data/log").map(drop)
    }

    pub fn journal(&self) -> Journal {
        Journal::read(&self.machine.dir.join("journal.json"))
    }

    pub fn console(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.machine.dir.join("console.log"))?).into_owned())
    }

    /// Waits until the journal has `count` node-watcher events of a kind.
    pub fn until_events(&self, name: &str, count: usize) -> Result<Journal> {
        wait_for(&format!("{name} in the journal"), || {
            Ok(Some(self.journal()).filter(|journal| journal.events(name).len() >= count))
        })
    }

    pub fn until_going_down(&self) -> Result<Journal> {
        wait_for("the release", || Ok(Some(self.journal()).filter(|it| it.going_down().is_ok())))
    }

    pub fn is_off(&mut self) -> Result<bool> {
        self.qemu.is_off()
    }

    pub fn until_off(&mut self) -> Result<Journal> {
        wait_for("the guest to go down", || Ok(self.is_off()?.then(|| self.journal())))
    }

    /// Powers the guest on again, with its disks as they were left.
    pub fn power_on(&mut self) -> Result<()> {
        self.switch_on()?;
        self.qemu.until_booted()
    }

    /// Does not wait for it to boot.
    pub fn switch_on(&mut self) -> Result<()> {
        ensure!(self.is_off()?, "the guest is still running");
        let boot = fs::read_dir(&self.machine.dir)?.count();
        fs::write(self.machine.dir.join(format!("earlier-{boot}.txt")), self.journal().as_text())?;
        self.qemu = Qemu::start(&self.machine)?;
        Ok(())
    }
}
