//! Orders to a running QEMU. The test CSI plugin attaches its disks with these too.

use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

/// An image that has a file with this extension beside it is a shared disk, served at this address.
pub const SHARED: &str = "shared";
pub const SHARED_ADDRESS: &str = "127.0.0.1:10809";

/// Holds the name of an abstract socket, because a path in the cache may be too long for one.
pub struct Monitor(pub String);

impl Monitor {
    /// Abstract names belong to a network namespace, and each site has its own.
    pub fn of_guest(name: &str) -> Self {
        Self(format!("node-watcher-lab-{name}-qmp"))
    }

    /// QEMU locks an image, so this fails while another guest has it.
    pub fn plug(&self, serial: &str, image: &Path) -> Result<()> {
        let mut file = image.display().to_string();
        if image.with_extension(SHARED).exists() {
            if self.ask("info block")?.contains(serial) {
                return Ok(());
            }
            let guest = self.0.trim_start_matches("node-watcher-lab-").trim_end_matches("-qmp");
            file = format!("nbd://{SHARED_ADDRESS}/{guest}");
        }
        self.order(&[
            &format!("drive_add 0 file={file},format=raw,if=none,id={serial}"),
            &format!("device_add virtio-blk-pci,id={serial}-disk,drive={serial},serial={serial}"),
        ])
    }

    /// Takes the image away at once, as a storage system would, and only then tells the guest.
    pub fn unplug(&self, serial: &str) -> Result<()> {
        self.order(&[&format!("drive_del {serial}"), &format!("device_del {serial}-disk")])
    }

    /// The same, except that a shared disk stays within the guest's reach.
    pub fn detach(&self, serial: &str, image: &Path) -> Result<()> {
        if image.with_extension(SHARED).exists() { Ok(()) } else { self.unplug(serial) }
    }

    pub fn order(&self, commands: &[&str]) -> Result<()> {
        for command in commands {
            let answer = self.ask(command)?;
            let failed = ["error", "failed"].iter().any(|it| answer.to_lowercase().contains(it));
            ensure!(!failed, "{command} gave {answer}");
        }
        Ok(())
    }

    /// Returns QEMU's answer as a line of JSON, even if that reports an error.
    pub fn ask(&self, command: &str) -> Result<String> {
        let mut monitor = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&self.0)?)?;
        let request =
            json!({"execute": "human-monitor-command", "arguments": {"command-line": command}});
        writeln!(monitor, "{}\n{request}", json!({"execute": "qmp_capabilities"}))?;
        let is_answer =
            |line: &String| line.starts_with("{\"return\"") || line.starts_with("{\"error\"");
        let lines = BufReader::new(monitor).lines().map_while(Result::ok);
        lines.filter(is_answer).nth(1).context("QEMU is gone")
    }
}
