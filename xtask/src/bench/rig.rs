//! What a benchmark sets up: mounts, loop devices, processes and daemons, all its own.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use lab::shell::{Process, output, sbin};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;
use tempfile::TempDir;

use super::measure::until;

const NOTHING: Option<&str> = None;

pub struct Rig {
    program: PathBuf,
    /// On the disk of /var/tmp, because facts are synced.
    pub home: TempDir,
    /// A tmpfs, with every other mount below it.
    pub mounts: PathBuf,
    filler: Cell<usize>,
    loops: RefCell<Vec<String>>,
}

#[derive(Default)]
pub struct Crowd(Vec<Process>);

impl Drop for Crowd {
    /// All at once: to wait for each in turn takes minutes.
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|process| drop(process.0.kill()));
    }
}

pub fn enter_namespace() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("the benchmarks need root")?;
    mount(NOTHING, "/", NOTHING, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NOTHING)?;
    // The peers look for these. They may be mounted already.
    let _ = attach("debugfs", Path::new("/sys/kernel/debug"), "debugfs");
    let _ = attach("tracefs", Path::new("/sys/kernel/tracing"), "tracefs");
    Ok(())
}

pub fn attach(source: &str, point: &Path, fstype: &str) -> Result<()> {
    attach_with(source, point, fstype, None)
}

pub fn bind(from: &Path, point: &Path) -> Result<()> {
    fs::create_dir_all(point)?;
    Ok(mount(Some(from), point, NOTHING, MsFlags::MS_BIND, NOTHING)?)
}

pub fn attach_with(source: &str, point: &Path, fstype: &str, options: Option<&str>) -> Result<()> {
    fs::create_dir_all(point)?;
    let mounted = mount(Some(source), point, Some(fstype), MsFlags::empty(), options);
    mounted.with_context(|| format!("mounting {}", point.display()))
}

pub fn detach(point: &Path) -> Result<()> {
    Ok(umount2(point, MntFlags::MNT_DETACH)?)
}

impl Rig {
    pub fn new(program: &Path) -> Result<Self> {
        let home = tempfile::tempdir_in("/var/tmp")?;
        let (dir, mounts) = (home.path().display(), home.path().join("mounts"));
        attach("bench", &mounts, "tmpfs")?;
        // An external orchestrator, so that the daemon stops and unmounts nothing.
        let config = format!(
            "orchestrator.kind = 'external'\nvolumes.include = ['{dir}/mounts/volumes']\n[daemon]\n\
             state_dir = '{dir}/state'\nsocket = '{dir}/mounts/run/socket'\nlisten = 'off'"
        );
        fs::write(home.path().join("config.toml"), config)?;
        let (filler, loops) = Default::default();
        Ok(Self { program: program.to_owned(), home, mounts, filler, loops })
    }

    /// Adds a line to the configuration.
    pub fn configure(&self, line: &str) -> Result<()> {
        let dir = self.home.path().join("config.d");
        fs::create_dir_all(&dir)?;
        Ok(fs::write(dir.join("bench.toml"), line)?)
    }

    /// `volumes.include` still keeps it to the rig's own volumes, and a plain drain signals nobody.
    pub fn let_the_daemon_unmount(&self) -> Result<()> {
        self.configure("orchestrator.kind = 'standalone'")
    }

    pub fn count_gone(&self) -> Result<usize> {
        let status = self.ask("status")?;
        let volumes = status["volumes"].as_array().into_iter().flatten();
        Ok(volumes.filter(|it| it["verdict"] == "gone").count())
    }

    /// Takes one of the rig's loop devices away.
    pub fn remove(&self, device: &str) -> Result<()> {
        self.loops.borrow_mut().retain(|it| it != device);
        output(sbin("losetup").args(["-d", device])).map(drop)
    }

    pub fn verb(&self, words: &str) -> Command {
        self.prepare(Command::new(&self.program), words)
    }

    fn prepare(&self, mut command: Command, words: &str) -> Command {
        command.args(words.split(' ')).arg("--config").arg(self.home.path().join("config.toml"));
        let no_bus = format!("unix:path={}/no-bus", self.home.path().display());
        command.env("DBUS_SYSTEM_BUS_ADDRESS", no_bus).env_remove("NOTIFY_SOCKET");
        command
    }

    pub fn ask(&self, words: &str) -> Result<Value> {
        let done = self.verb(words).arg("--json").output()?;
        serde_json::from_slice(&done.stdout).with_context(|| format!("`{words}` gave {done:?}"))
    }

    pub fn daemon(&self) -> Result<Process> {
        self.start(self.verb("run"))
    }

    pub fn daemon_without_mount_events(&self) -> Result<Process> {
        let mut python = Command::new("python3");
        python.arg(crate::checkout().join("tests/guest/without_fanotify.py")).arg(&self.program);
        self.start(self.prepare(python, "run"))
    }

    fn start(&self, mut command: Command) -> Result<Process> {
        let daemon =
            Process(command.stderr(File::create(self.mounts.join("daemon.log"))?).spawn()?);
        until("the daemon", || Ok(self.ask("status")?["error"].is_null()))?;
        Ok(daemon)
    }

    /// Starts a program that prints to a file. Returns it, and the file.
    pub fn record(&self, command: &mut Command) -> Result<(Process, PathBuf)> {
        let path = self.mounts.join("output");
        let file = File::create(&path)?;
        let child = command.stdin(Stdio::null()).stderr(file.try_clone()?).stdout(file).spawn();
        Ok((Process(child.with_context(|| format!("starting {command:?}"))?), path))
    }

    /// As on a node, about half are tmpfs and half are binds of a directory of the system's disk.
    pub fn grow_table(&self, size: usize) -> Result<()> {
        let present = fs::read_to_string("/proc/self/mountinfo")?.lines().count();
        let shared = self.home.path().join("shared");
        fs::create_dir_all(&shared)?;
        for _ in present..size {
            let number = self.filler.replace(self.filler.get() + 1);
            let point = self.mounts.join(format!("pods/{}/{number}", number / 100));
            if number.is_multiple_of(2) {
                attach("secret", &point, "tmpfs")?;
            } else {
                bind(&shared, &point)?;
            }
        }
        Ok(())
    }

    /// A loop device with an empty ext4, and a place where it is a managed volume.
    pub fn volume(&self) -> Result<(String, PathBuf)> {
        let number = self.loops.borrow().len();
        let image = self.mounts.join(format!("disk-{number}"));
        output(sbin("mke2fs").args(["-q", "-t", "ext4"]).arg(&image).arg("4M"))?;
        let device = output(sbin("losetup").args(["-f", "--show"]).arg(&image))?;
        self.loops.borrow_mut().push(device.clone());
        Ok((device, self.mounts.join(format!("volumes/{number}"))))
    }

    /// Sleeping processes, each with this many descriptors.
    pub fn grow_crowd(&self, crowd: &mut Crowd, size: usize, descriptors: usize) -> Result<()> {
        let open = |number: usize| {
            let file = File::create(self.mounts.join(format!("open-{number}")))?;
            fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty()))?;
            anyhow::Ok(file)
        };
        let _inherited = (3..descriptors).map(open).collect::<Result<Vec<File>>>()?;
        (crowd.0.len()..size).try_for_each(|_| sleeper(Path::new("/")).map(|it| crowd.0.push(it)))
    }
}

pub fn sleeper(dir: &Path) -> Result<Process> {
    let mut sleep = Command::new("sleep");
    sleep
        .arg("1800")
        .current_dir(dir)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Ok(Process(sleep.spawn()?))
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = detach(&self.mounts);
        let loops = self.loops.take();
        let _ = (!loops.is_empty()).then(|| sbin("losetup").arg("-d").args(loops).status());
    }
}
