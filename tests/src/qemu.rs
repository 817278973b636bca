//! One run of QEMU, from power-on to power-off.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::monitor::Monitor;
use crate::shell::Process;
use crate::wait_for;

/// A guest's place at a site. A guest without one has no network device at all.
#[derive(Clone)]
pub struct Port {
    /// Its host name, and the name of its tap.
    pub name: String,
    /// The last byte of its addresses.
    pub number: u8,
}

pub struct Qemu {
    process: Process,
    agent: BufReader<UnixStream>,
    booted: bool,
    pub monitor: Monitor,
}

impl Port {
    pub fn address(&self) -> String {
        format!("10.77.0.{}", self.number)
    }
}

impl Qemu {
    /// Starts `dir/root.img` with `dir/data.img` as /dev/vda.
    pub fn start(kernel: &Path, dir: &Path, port: Option<&Port>) -> Result<Self> {
        let name = port.map_or(std::process::id().to_string(), |port| port.name.clone());
        let (socket, monitor) = (format!("node-watcher-lab-{name}"), Monitor::of_guest(&name));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket)?)?;
        listener.set_nonblocking(true)?;
        // The root disk is NVMe because Debian's cloud kernel can mount that without an initrd.
        let mut boot =
            "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 mitigations=off \
                    tsc=reliable no_timer_check cryptomgr.notests systemd.show_status=yes"
                .to_owned();
        let (mut network, mut memory) = ("none".to_owned(), "1024");
        if let Some(port @ Port { name, number }) = port {
            boot += &format!(" apparmor=0 net.ifnames=0 systemd.hostname={name}");
            boot += &format!(" systemd.setenv=LAB_ADDRESS={}", port.address());
            network = format!(
                "tap,ifname={name},script=no,downscript=no,model=virtio-net-pci,\
                 mac=52:54:00:00:00:{number:02x}"
            );
            memory = "2048";
        }
        // setpriv ends QEMU with the lab, however the lab ends.
        let child = Command::new("setpriv")
            .current_dir(dir)
            .args(["--pdeathsig", "KILL", "qemu-system-x86_64"])
            .args(accelerator())
            .args(["-smp", "2", "-m", memory, "-nodefaults", "-no-reboot", "-display", "none"])
            .args(["-nic", &network, "-serial", "file:console.log", "-append", &boot, "-kernel"])
            .arg(kernel)
            .args(["-drive", "file=root.img,format=raw,if=none,id=root,cache=unsafe"])
            .args(["-device", "nvme,drive=root,serial=root"])
            .args(["-drive", "file=data.img,format=raw,if=none,id=data"])
            .args(["-device", "virtio-blk-pci,id=data-disk,drive=data,serial=data"])
            .args([
                "-chardev",
                &format!("socket,id=qmp,path={},abstract=on,server=on,wait=off", monitor.0),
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
        Ok(Self { process, agent: BufReader::new(stream), booted: false, monitor })
    }

    pub fn until_booted(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.booted, true) {
            self.read_line().context("waiting for the guest to boot")?;
        }
        Ok(())
    }

    /// Runs a bash script as root; returns its exit status and its output.
    pub fn execute(&mut self, script: &str) -> Result<(i32, String)> {
        self.until_booted()?;
        writeln!(self.agent.get_mut(), "{}", BASE64_STANDARD.encode(script))?;
        let line = self.read_line().with_context(|| format!("running `{script}`"))?;
        let (status, output) = line.split_once(' ').context("a garbled answer from the guest")?;
        let output = BASE64_STANDARD.decode(output.trim())?;
        Ok((status.parse()?, String::from_utf8_lossy(&output).trim().to_owned()))
    }

    pub fn unplug(&self) -> Result<()> {
        self.monitor.unplug("data")
    }

    pub fn plug(&self) -> Result<()> {
        self.monitor.plug("data", Path::new("data.img"))
    }

    pub fn cut_power(&mut self) -> Result<()> {
        self.process.0.kill()?;
        Ok(self.process.0.wait().map(drop)?)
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
