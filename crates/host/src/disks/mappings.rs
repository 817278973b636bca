//! Closes mappings and opens them again, each through the tool or unit that owns it.
//!
//! All of it can block, so it runs only in a worker.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use facts::device::{BlockDevice, DeviceNumber};
use facts::disk::Disk;
use facts::text::{Text, listed, one_line};
use model::storage::inspection::Closing;
use model::storage::mounts::Storage;
use model::storage::stack::{Mapping, MappingKind, Stack};

use super::identity::{self, is_present};
use crate::ebpf::KernelReader;
use crate::{devices, inspect, procfs};

/// How long a device gets to go or to come, once its tool has returned.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(10);

/// With `stop_phase`, systemd is taking the machine down, and no job of its may be waited for.
pub fn close(stack: &Stack, reader: Option<KernelReader>, stop_phase: bool) -> Closing {
    let close_all = || {
        // Half a stack is worth nothing closed, and bcache would stop even while it is open.
        inspect::ensure_idle(&stack.members, reader)?;
        for batch in batches(&stack.mappings) {
            let open: Vec<&Mapping> =
                batch.into_iter().filter(|it| is_present(&it.device)).collect();
            close_batch(&open, stop_phase)
                .with_context(|| format!("cannot close {}", names(&open)))?;
        }
        anyhow::Ok(())
    };
    let error = close_all().err().map(one_line);
    let still_open = stack.mappings.iter().map(|it| it.device.clone()).filter(is_present).collect();
    Closing { still_open, error }
}

/// udev's rules open some by themselves as soon as the layer beneath appears.
pub fn open(mappings: &[Mapping], disks: &[Disk]) -> Result<()> {
    let devices = disks.iter().flat_map(|disk| disk.paths.clone()).collect();
    let disks =
        identity::disks_of(&Storage { devices, disks: disks.to_vec(), ..Storage::default() });
    let is_closed = |it: &&Mapping| identity::successor(&it.device, &disks).is_none();
    for batch in batches(mappings).into_iter().rev() {
        settle_udev();
        let closed: Vec<&Mapping> = batch.into_iter().filter(is_closed).collect();
        let opened = open_batch(&closed, &disks);
        if opened.is_err() {
            settle_udev();
        }
        let is_done = || !closed.iter().any(is_closed);
        if !is_done() {
            let waited = opened.and_then(|()| wait_until(is_done, "it has not appeared"));
            waited.with_context(|| format!("cannot open {} again", names(&closed)))?;
        }
    }
    settle_udev();
    Ok(())
}

/// Logical volumes that follow each other go together, since each run of LVM reads every disk.
fn batches(mappings: &[Mapping]) -> Vec<Vec<&Mapping>> {
    let own: Vec<&Mapping> =
        mappings.iter().filter(|it| it.kind != MappingKind::Internal).collect();
    let is_lvm = |it: &Mapping| matches!(it.kind, MappingKind::Lvm { .. });
    own.chunk_by(|one, next| is_lvm(one) && is_lvm(next)).map(<[&Mapping]>::to_vec).collect()
}

fn close_batch(batch: &[&Mapping], stop_phase: bool) -> Result<()> {
    let Some(Mapping { device, kind, beneath, .. }) = batch.first() else { return Ok(()) };
    let (path, name) = (device.path.as_path(), device.name.clone().unwrap_or_default());
    match kind {
        MappingKind::Lvm { .. } => run(lvchange("n", batch))?,
        MappingKind::Crypt { unit } => {
            // The unit knows nothing of a mapping that was opened by hand under its name.
            if let Some(unit) = unit.as_ref().filter(|_| !stop_phase) {
                let _ = run(stop_alone(unit));
            }
            if is_present(device) {
                run(tool("cryptsetup", ["close".as_ref(), "--".as_ref(), name.as_path()]))?;
            }
        }
        MappingKind::Multipath => run(tool("multipath", ["-f".as_ref(), name.as_path()]))?,
        MappingKind::Table { .. } => {
            run(tool("dmsetup", ["remove".as_ref(), "--retry".as_ref(), path]))?
        }
        MappingKind::Md => run(tool("mdadm", ["--stop".as_ref(), path]))?,
        MappingKind::Loop { .. } => run(tool("losetup", ["--detach".as_ref(), path]))?,
        MappingKind::Bcache => stop_bcache(device, beneath)?,
        MappingKind::Internal | MappingKind::Unknown => bail!("no tool is known that closes it"),
    }
    wait_until(|| !batch.iter().any(|it| is_present(&it.device)), "it is still there")
}

/// Stopping keeps what is in the cache, as a shutdown does. A cache stops with its last user.
fn stop_bcache(device: &BlockDevice, beneath: &[BlockDevice]) -> Result<()> {
    let dir = |device: &BlockDevice| devices::sysfs(device.number).join("bcache");
    fs::write(dir(device).join("stop"), "1")?;
    wait_until(|| !is_present(device), "it is still there")?;
    for part in beneath.iter().filter(|it| devices::stacked_on(it).is_empty()) {
        if dir(part).join("set").exists() {
            fs::write(dir(part).join("set/stop"), "1")?;
        }
        wait_until(|| !dir(part).exists(), "bcache does not let go of its devices")?;
    }
    Ok(())
}

fn open_batch(batch: &[&Mapping], disks: &[Disk]) -> Result<()> {
    let Some(Mapping { device, kind, beneath, reopens }) = batch.first() else { return Ok(()) };
    let now = |old: &BlockDevice| {
        let found =
            Some(old.clone()).filter(is_present).or_else(|| identity::instances(old, disks).pop());
        found.with_context(|| format!("{}, which it lay on, is not there", old.path))
    };
    let parts = || beneath.iter().map(now).collect::<Result<Vec<BlockDevice>>>();
    let name = device.name.clone().unwrap_or_default();
    let with_parts = |mut command: Command| {
        command.arg(device.path.as_path()).args(parts()?.iter().map(|it| it.path.as_path()));
        run(command)
    };
    match kind {
        MappingKind::Lvm { .. } => run(lvchange("y", batch)),
        MappingKind::Crypt { unit: Some(unit) } if *reopens => {
            // It is still active if its mapping was closed behind its back.
            run(stop_alone(unit))?;
            run(tool("systemctl", ["start".as_ref(), "--no-ask-password".as_ref(), unit.as_path()]))
        }
        MappingKind::Crypt { .. } => {
            let on = listed(parts()?.iter().map(|it| it.path.quoted()));
            bail!("it needs its key: run `cryptsetup open {on} {}`", name.quoted())
        }
        MappingKind::Multipath => {
            let wwid = device.wwid.as_ref().map(Text::as_str).unwrap_or_default();
            run(tool("multipathd", ["add", "map", wwid.trim_start_matches("mpath-")]))
        }
        MappingKind::Table { table, read_only } if *reopens => {
            let numbers: Vec<(DeviceNumber, DeviceNumber)> =
                beneath.iter().zip(parts()?).map(|(old, new)| (old.number, new.number)).collect();
            let mut command = tool("dmsetup", ["create".as_ref(), name.as_path()]);
            command.args(device.wwid.iter().flat_map(|it| ["--uuid".as_ref(), it.as_path()]));
            command.args(read_only.then_some("--readonly"));
            output(command, &renumbered(table, &numbers)).map(drop)
        }
        MappingKind::Md if *reopens => with_parts(tool("mdadm", ["--assemble"])),
        MappingKind::Loop { options } => with_parts(tool("losetup", options)),
        MappingKind::Bcache => {
            // A cache that udev or another volume has registered already is refused.
            let is_new = |it: &BlockDevice| !devices::sysfs(it.number).join("bcache").exists();
            let register =
                |it: BlockDevice| fs::write("/sys/fs/bcache/register", it.path.as_bytes());
            Ok(parts()?.into_iter().filter(is_new).try_for_each(register)?)
        }
        _ => bail!("only whoever set it up knows how"),
    }
}

/// A table names the devices beneath it by number, which those may not have got back.
fn renumbered(table: &str, numbers: &[(DeviceNumber, DeviceNumber)]) -> String {
    let word = |word: &str| {
        let found = numbers.iter().find(|(old, _)| DeviceNumber::parse(word) == Some(*old));
        found.map_or_else(|| word.to_owned(), |(_, new)| new.to_string())
    };
    table
        .lines()
        .map(|line| line.split(' ').map(word).collect::<Vec<String>>().join(" ") + "\n")
        .collect()
}

pub(super) fn table_of(name: &Text) -> Result<String> {
    output(tool("dmsetup", ["table".as_ref(), "--".as_ref(), name.as_path()]), "")
}

pub(super) fn has_multipathd() -> bool {
    procfs::list().unwrap_or_default().iter().any(|it| it.name.as_str() == "multipathd")
}

fn lvchange(activate: &str, batch: &[&Mapping]) -> Command {
    let mut command = tool("lvchange", ["--yes", "--ignoreactivationskip", "--activate", activate]);
    command.args(batch.iter().filter_map(|it| match &it.kind {
        MappingKind::Lvm { volume } => Some(volume.as_path()),
        _ => None,
    }));
    command
}

/// cryptsetup.target requires the unit, and would take all that needs any encrypted disk along.
fn stop_alone(unit: &Text) -> Command {
    tool("systemctl", ["stop".as_ref(), "--job-mode=ignore-dependencies".as_ref(), unit.as_path()])
}

/// Where there is no udev, there is nothing to wait for.
fn settle_udev() {
    if Path::new("/run/udev/control").exists() {
        let _ = run(tool("udevadm", ["settle", "--timeout=10"]));
    }
}

fn wait_until(is_done: impl Fn() -> bool, otherwise: &str) -> Result<()> {
    let give_up = Instant::now() + DEVICE_TIMEOUT;
    while !is_done() {
        ensure!(Instant::now() < give_up, "{otherwise}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn names(batch: &[&Mapping]) -> String {
    listed(batch.iter().map(|it| it.name()))
}

fn tool<T: AsRef<OsStr>>(program: &str, arguments: impl IntoIterator<Item = T>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin").args(arguments);
    command
}

fn run(command: Command) -> Result<()> {
    output(command, "").map(drop)
}

fn output(mut command: Command, input: &str) -> Result<String> {
    let program = Text::from(Path::new(command.get_program()));
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("running {program}"))?;
    child.stdin.take().context("no pipe")?.write_all(input.as_bytes())?;
    let done = child.wait_with_output()?;
    let complaint = one_line(String::from_utf8_lossy(&done.stderr));
    ensure!(done.status.success(), "{program} ended with {}: {complaint}", done.status);
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_follows_devices_that_have_swapped_their_numbers() {
        let [a, b] = ["253:1", "253:10"].map(|it| DeviceNumber::parse(it).unwrap());
        let table = "0 8 linear 253:1 0\n8 8 striped 2 8 253:10 0 254:1 0\n";
        let expected = "0 8 linear 253:10 0\n8 8 striped 2 8 253:1 0 254:1 0\n";
        assert_eq!(renumbered(table, &[(a, b), (b, a)]), expected);
    }
}
