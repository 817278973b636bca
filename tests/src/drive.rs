//! Disks that are plugged into a running Debian 13 guest, and measured from outside it.

use std::cell::Cell;
use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::guest::Guest;
use crate::shell::output;

const MEBIBYTES: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bus {
    Virtio,
    /// virtio, with no serial.
    Anonymous,
    Scsi,
    /// SCSI, of the one model that the guest's multipathd makes maps for.
    Multipath,
    Nvme,
}

pub struct Drive {
    pub serial: String,
    bus: Bus,
    wwn: u64,
    image: PathBuf,
    paths: Vec<Attachment>,
}

/// One path from the guest to a drive.
struct Attachment {
    /// QEMU's name for it.
    id: String,
    node: String,
}

/// What the storage system sees. Two of these differ if anything was written between them.
#[derive(Debug, PartialEq)]
pub struct Measurement {
    pub writes: u64,
    pub checksum: String,
}

/// Gives out WWNs, SCSI targets and PCI slots in turn. A thread has one guest at a time.
fn next_number() -> u32 {
    thread_local!(static NEXT: Cell<u32> = const { Cell::new(1) });
    NEXT.replace(NEXT.get() + 1)
}

impl Drive {
    /// An empty drive, attached by one path.
    pub fn plug(guest: &mut Guest, bus: Bus, serial: &str) -> Result<Self> {
        let image = guest.file(&format!("drive-{serial}.img"));
        File::create(&image)?.set_len(MEBIBYTES << 20)?;
        let wwn = 0x5000_0000_0000_0000 + u64::from(next_number());
        let mut drive = Self { serial: serial.to_owned(), bus, wwn, image, paths: Vec::new() };
        drive.attach(guest)?;
        Ok(drive)
    }

    /// Adds a path, waits until udev has dealt with it, and returns its node.
    pub fn attach(&mut self, guest: &mut Guest) -> Result<String> {
        let (number, Self { serial, wwn, .. }) = (next_number(), &*self);
        let (id, slot, target) = (format!("path{number}"), 8 + number % 24, number % 256);
        let pci = format!("/sys/bus/pci/devices/0000:00:{slot:02x}.0");
        let virtio = format!("virtio-blk-pci,addr={slot:x}");
        let scsi = format!("scsi-hd,scsi-id={target},serial={serial},wwn={wwn:#x}");
        let on_scsi = format!("/sys/bus/scsi/devices/*:0:{target}:0/block/*");
        let (device, in_sysfs) = match self.bus {
            Bus::Virtio => (format!("{virtio},serial={serial}"), format!("{pci}/virtio*/block/*")),
            Bus::Anonymous => (virtio, format!("{pci}/virtio*/block/*")),
            Bus::Scsi => (scsi, on_scsi),
            Bus::Multipath => (format!("{scsi},product=MULTIPATH"), on_scsi),
            Bus::Nvme => {
                (format!("nvme,addr={slot:x},serial={serial}"), format!("{pci}/nvme/*/nvme*n1"))
            }
        };
        guest.qemu.monitor.order(&[
            &format!(
                "drive_add 0 file=drive-{serial}.img,format=raw,if=none,id={id},cache=unsafe,\
                 file.locking=off"
            ),
            &format!("device_add {device},drive={id},id={id}-disk"),
        ])?;
        let node = guest.sh(&format!("await node_at '{in_sysfs}'; udevadm settle"))?;
        self.paths.push(Attachment { id, node: node.clone() });
        Ok(node)
    }

    /// Takes every path away, whatever the guest is doing with it.
    pub fn detach(&mut self, guest: &mut Guest) -> Result<()> {
        let mut wait = String::new();
        for Attachment { id, node } in self.paths.drain(..) {
            guest.qemu.monitor.unplug(&id)?;
            wait += &format!("await test ! -e {node}\n");
        }
        guest.sh(&wait).map(drop)
    }

    /// Detaches it, and deletes its image.
    pub fn discard(mut self, guest: &mut Guest) -> Result<()> {
        self.detach(guest)?;
        Ok(std::fs::remove_file(&self.image)?)
    }

    /// The node of its first path.
    pub fn node(&self) -> &str {
        self.nodes().next().unwrap_or_default()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.paths.iter().map(|path| path.node.as_str())
    }

    pub fn measure(&self, guest: &Guest) -> Result<Measurement> {
        let all = guest.qemu.monitor.ask("info blockstats")?;
        let writes = |path: &Attachment| {
            let (_, counters) = all.split_once(&format!("{}: ", path.id))?;
            counters.split_once("wr_operations=")?.1.split(' ').next()?.parse::<u64>().ok()
        };
        let writes = self.paths.iter().map(writes).sum::<Option<u64>>();
        let writes = writes.with_context(|| format!("no write counter in {all}"))?;
        Ok(Measurement { writes, checksum: self.checksum()? })
    }

    pub fn checksum(&self) -> Result<String> {
        output(Command::new("cksum").stdin(File::open(&self.image)?))
    }

    /// Whether these words have reached the drive.
    pub fn contains(&self, words: &str) -> Result<bool> {
        Ok(Command::new("grep").args(["-qF", words]).arg(&self.image).status()?.success())
    }
}
