//! One run of QEMU, from power-on to power-off. The guest has no network device at all.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use serde_json::json;

use crate::wait_for;

const DATA_DRIVE: &str = "file=data.img,format=raw,if=none,id=data";
const DATA_DEVICE: &str = "virtio-blk-pci,id=disk,drive=data,serial=data";

pub struct Qemu {
    process: Process,
    agent: BufReader<UnixStream>,
    monitor: SocketAddr,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Qemu {
    /// Boots `dir/root.img` with `dir/data.img` as /dev/vda, and waits for the guest's agent.
    pub fn boot(kernel: &Path, dir: &Path) -> Result<Self> {
        // An abstract name, because a path in the cache may be too long for a socket.
        let socket = format!("node-watcher-lab-{}", std::process::id());
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket)?)?;
        listener.set_nonblocking(true)?;
        // The root disk is NVMe because Debian's cloud kernel can mount that without an initrd.
        let boot = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 mitigations=off \
                    tsc=reliable no_timer_check cryptomgr.notests systemd.show_status=yes";
        // setpriv ends QEMU with the lab, however the lab ends.
        let child = Command::new("setpriv")
            .current_dir(dir)
            .args(["--pdeathsig", "KILL", "qemu-system-x86_64"])
            .args(accelerator())
            .args(["-smp", "2", "-m", "1024", "-nodefaults", "-no-reboot", "-display", "none"])
            .args(["-nic", "none", "-serial", "file:console.log", "-append", boot, "-kernel"])
            .arg(kernel)
            .args(["-drive", "file=root.img,format=raw,if=none,id=root,cache=unsafe"])
            .args(["-device", "nvme,drive=root,serial=root"])
            .args(["-drive", DATA_DRIVE])
            .args(["-device", DATA_DEVICE])
            .args([
                "-chardev",
                &format!("socket,id=qmp,path={socket}-qmp,abstract=on,server=on,wait=off"),
            ])
            .args(["-mon", "chardev=qmp,mode=control"])
            .args(["-device", "virtio-rng-pci", "-device", "virtio-serial-pci"])
            .args(["-chardev", &format!("socket,id=agent,path={socket},abstract=on")])
            .args(["-device", "virtserialport,chardev=agent,name=agent"])
            .args(["-chardev", "file,id=journal,path=journal.json"])
            .args(["-device", "virtserialport,chardev=journal,name=journal"])
            .stdin(Stdio::null())
            .stderr(File::create(dir.join("qemu.log"))?)
            .spawn()
            .context("starting QEMU")?;
        let mut process = Process(child);
        let stream = wait_for("QEMU to start", || {
            let log = fs::read_to_string(dir.join("qemu.log"))?;
            ensure!(process.0.try_wait()?.is_none(), "QEMU exited: {log}");
            Ok(listener.accept().ok().map(|(stream, _)| stream))
        })?;
        stream.set_read_timeout(Some(Duration::from_secs(900)))?;
        let mut qemu = Self {
            process,
            agent: BufReader::new(stream),
            monitor: SocketAddr::from_abstract_name(format!("{socket}-qmp"))?,
        };
        qemu.read_line().context("waiting for the guest to boot")?;
        Ok(qemu)
    }

    /// Runs a bash script as root; returns its exit status and its output.
    pub fn execute(&mut self, script: &str) -> Result<(i32, String)> {
        writeln!(self.agent.get_mut(), "{}", BASE64_STANDARD.encode(script))?;
        let line = self.read_line().with_context(|| format!("running `{script}`"))?;
        let (status, output) = line.split_once(' ').context("a garbled answer from the guest")?;
        let output = BASE64_STANDARD.decode(output.trim())?;
        Ok((status.parse()?, String::from_utf8_lossy(&output).trim().to_owned()))
    }

    /// Takes the image away at once, as a storage system would, and only then tells the guest.
    pub fn unplug(&self) -> Result<()> {
        self.order(&["drive_del data", "device_del disk"])
    }

    pub fn plug(&self) -> Result<()> {
        self.order(&[&format!("drive_add 0 {DATA_DRIVE}"), &format!("device_add {DATA_DEVICE}")])
    }

    pub fn cut_power(&mut self) -> Result<()> {
        self.process.0.kill()?;
        Ok(self.process.0.wait().map(drop)?)
    }

    fn order(&self, commands: &[&str]) -> Result<()> {
        let mut monitor = UnixStream::connect_addr(&self.monitor)?;
        let mut answers = BufReader::new(monitor.try_clone()?).lines();
        let human = |line: &&str| json!({"execute": "human-monitor-command", "arguments": {"command-line": line}});
        for request in
            [json!({"execute": "qmp_capabilities"})].into_iter().chain(commands.iter().map(human))
        {
            writeln!(monitor, "{request}")?;
            let is_answer =
                |line: &String| line.starts_with("{\"return\"") || line.starts_with("{\"error\"");
            let answer =
                answers.by_ref().map_while(Result::ok).find(is_answer).context("QEMU is gone")?;
            ensure!(!answer.to_lowercase().contains("error"), "{request} gave {answer}");
        }
        Ok(())
    }

    pub fn is_off(&mut self) -> Result<bool> {
        Ok(self.process.0.try_wait()?.is_some())
    }

    fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.agent.read_line(&mut line)? > 0, "the guest is off");
        Ok(line)
    }
}

fn accelerator() -> [&'static str; 4] {
    // /dev/kvm alone is not enough: some hosts offer one that cannot run an ordinary kernel.
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let hardware = cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    if hardware && File::options().read(true).write(true).open("/dev/kvm").is_ok() {
        ["-accel", "kvm", "-cpu", "host"]
    } else {
        ["-accel", "tcg", "-cpu", "qemu64"]
    }
}
