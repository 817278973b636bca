//! One run of QEMU, from power-on to power-off.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::image::Debian;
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

/// A guest's hardware. Its disks are `root.img` and `data.img` in `dir`; the second is /dev/vda.
#[derive(Clone)]
pub struct Machine {
    pub dir: PathBuf,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
    pub debian: Debian,
    /// "raw", or "qcow2" for an overlay on a snapshot's disk.
    pub root_format: &'static str,
    pub port: Option<Port>,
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

    /// The firmware's.
    pub fn uuid(&self) -> String {
        format!("6c616221-0102-4304-8506-0000000000{:02x}", self.number)
    }
}

impl Machine {
    /// QEMU's arguments for all that the guest can see. A saved state fits only the same ones.
    pub fn hardware(&self) -> Vec<String> {
        // With `norandmaps`, QEMU can reuse the code that it translated for an earlier process,
        // and a short program runs several times faster.
        let mut boot = "rootwait rw console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable \
                        no_timer_check cryptomgr.notests norandmaps init_on_alloc=0 \
                        systemd.show_status=yes"
            .to_owned();
        let mut arguments = Vec::new();
        let mut add = |words: &[&str]| arguments.extend(words.iter().map(|&it| it.to_owned()));
        match self.debian {
            Debian::Arm64 => add(&["-machine", "virt", "-accel", "tcg", "-cpu", "cortex-a57"]),
            _ => add(&accelerator()),
        }
        add(&["-nodefaults", "-kernel", &self.kernel.to_string_lossy()]);
        let data = ["-device", "virtio-blk-pci,id=data-disk,drive=data,serial=data"];
        if let Some(port @ Port { name, number }) = &self.port {
            boot += &format!(" root=/dev/nvme0n1 apparmor=0 net.ifnames=0 systemd.hostname={name}");
            boot += &format!(" systemd.setenv=LAB_ADDRESS={}", port.address());
            let network = format!(
                "tap,ifname={name},script=no,downscript=no,model=virtio-net-pci,\
                 mac=52:54:00:00:00:{number:02x}"
            );
            add(&["-uuid", &port.uuid()]);
            // Debian's cloud kernel can mount an NVMe disk without an initrd.
            add(&["-m", "2048", "-nic", &network, "-device", "nvme,drive=root,serial=root"]);
            add(&data);
        } else {
            // QEMU cannot save the state of an NVMe controller, so this root disk is on virtio.
            boot += " root=/dev/vdb";
            add(&["-m", "1024", "-nic", "none", "-initrd", &self.initrd.to_string_lossy()]);
            add(&data);
            add(&["-device", "virtio-blk-pci,drive=root,serial=root"]);
        }
        add(&["-device", "virtio-rng-pci", "-device", "virtio-serial-pci"]);
        add(&["-device", "virtserialport,chardev=agent,name=agent"]);
        add(&["-device", "virtserialport,chardev=journal,name=journal"]);
        match self.debian {
            Debian::Twelve => add(&["-smp", "2"]),
            Debian::Arm64 => boot = boot.replace("ttyS0", "ttyAMA0") + " audit=0 nowatchdog",
            // These guests start many programs. One emulated processor does that faster than two,
            // and faster still without the kernel's accounting and hardening.
            Debian::Thirteen | Debian::ThirteenWithWorkloads => {
                boot += " lsm=capability audit=0 psi=0 cgroup_disable=memory nowatchdog \
                         randomize_kstack_offset=off hardened_usercopy=off";
                add(&["-smp", "1", "-device", "virtio-scsi-pci"]);
            }
        }
        add(&["-append", &boot]);
        arguments
    }
}

impl Qemu {
    /// Powers a machine on, and does not wait for it to boot.
    pub fn start(machine: &Machine) -> Result<Self> {
        for log in ["console.log", "journal.json"] {
            File::create(machine.dir.join(log))?;
        }
        Self::spawn(machine, None)
    }

    /// Continues from a file that [`Self::save`] wrote. The disks must be as they were then.
    pub fn restore(machine: &Machine, state: &Path) -> Result<Self> {
        let qemu = Self::spawn(machine, Some(File::open(state)?))?;
        qemu.until_migrated()?;
        qemu.monitor.order(&["cont"])?;
        Ok(Self { booted: true, ..qemu })
    }

    /// Writes the memory and the devices' state to `name` in the machine's directory, and ends.
    pub fn save(mut self, name: &str) -> Result<()> {
        let migrate = format!("migrate -d \"exec:cat >{name}\"");
        self.monitor.order(&["stop", "migrate_set_parameter max-bandwidth 10G", &migrate])?;
        self.until_migrated()?;
        // Unlike a kill, an orderly exit waits for `cat`.
        self.monitor.order(&["quit"]).ok();
        ensure!(self.process.0.wait()?.success(), "QEMU failed after saving the guest");
        Ok(())
    }

    fn until_migrated(&self) -> Result<()> {
        wait_for("QEMU to copy the guest's state", || {
            Ok(self.monitor.ask("info migrate")?.contains("status: completed").then_some(()))
        })
    }

    fn spawn(machine: &Machine, state: Option<File>) -> Result<Self> {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let Machine { dir, port, root_format, .. } = machine;
        let name = match port {
            Some(port) => port.name.clone(),
            None => format!("{}-{}", std::process::id(), STARTED.fetch_add(1, Ordering::Relaxed)),
        };
        let (socket, monitor) = (format!("node-watcher-lab-{name}"), Monitor::of_guest(&name));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket)?)?;
        listener.set_nonblocking(true)?;
        let program = if machine.debian == Debian::Arm64 {
            "qemu-system-aarch64"
        } else {
            "qemu-system-x86_64"
        };
        // setpriv ends QEMU with the lab, however the lab ends.
        let child = Command::new("setpriv")
            .current_dir(dir)
            .args(["--pdeathsig", "KILL", program, "-no-reboot", "-display", "none"])
            .args(machine.hardware())
            .args(state.iter().flat_map(|_| ["-incoming", "fd:0"]))
            .args([
                "-drive",
                &format!("file=root.img,format={root_format},if=none,id=root,cache=unsafe"),
            ])
            .args(["-drive", "file=data.img,format=raw,if=none,id=data"])
            .args([
                "-chardev",
                &format!("socket,id=qmp,path={},abstract=on,server=on,wait=off", monitor.0),
            ])
            .args(["-mon", "chardev=qmp,mode=control"])
            .args(["-chardev", &format!("socket,id=agent,path={socket},abstract=on")])
            .args(["-chardev", "file,id=journal,path=journal.json,append=on"])
            .args(["-chardev", "file,id=console,path=console.log,append=on"])
            .args(["-serial", "chardev:console"])
            .stdin(state.map_or_else(Stdio::null, Stdio::from))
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
