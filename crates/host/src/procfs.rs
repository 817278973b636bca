//! Processes as /proc shows them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use facts::process::{Pid, ProcessId};
use facts::text::Text;
use facts::workload::Workload;
use model::process::ProcessInfo;
use nix::errno::Errno;

const EXITING: u64 = 0x4;
const KERNEL_THREAD: u64 = 0x0020_0000;

/// /proc counts in hundredths of a second on every architecture that Rust and eBPF share.
pub fn ticks(nanoseconds: u64) -> u64 {
    nanoseconds / 10_000_000
}

/// Whether this process is in the first PID namespace, whose inode number is fixed.
pub fn sees_every_process() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == 0xefff_fffc)
}

pub fn dir(pid: Pid) -> PathBuf {
    PathBuf::from(format!("/proc/{pid}"))
}

/// The numbered entries of /proc, or of a process's `task` directory.
pub fn pids(dir: &Path) -> io::Result<Vec<Pid>> {
    let mut pids = Vec::new();
    for entry in fs::read_dir(dir)? {
        pids.extend(entry?.file_name().to_str().and_then(|name| name.parse().ok()).map(Pid));
    }
    Ok(pids)
}

/// Whether an error only means that the process, or the descriptor, has gone meanwhile.
pub fn has_vanished(error: &io::Error) -> bool {
    matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::ENOENT | Errno::ESRCH))
}

/// Every live process, or an error: a partial listing must not look complete.
pub fn list() -> io::Result<Vec<ProcessInfo>> {
    let mut listing = Vec::new();
    for pid in pids(Path::new("/proc"))? {
        listing.extend(sight(pid)?);
    }
    Ok(listing)
}

/// None if the process has exited, even if nobody has reaped it yet.
pub fn sight(pid: Pid) -> io::Result<Option<ProcessInfo>> {
    match read(pid) {
        Err(error) if has_vanished(&error) => Ok(None),
        result => result,
    }
}

/// Any process can take a name, but not root's uid with it.
pub fn is_roots_and_named(pid: Pid, names: &[&str]) -> bool {
    let name = fs::read_to_string(dir(pid).join("comm")).unwrap_or_default();
    names.contains(&name.trim_end_matches('\n'))
        && dir(pid).metadata().is_ok_and(|it| it.uid() == 0)
}

/// The first number of a line of `status`, such as `Uid:` or `Tgid:`.
pub fn status_number(pid: Pid, line: &str) -> Option<u32> {
    let status = fs::read(dir(pid).join("status")).ok()?;
    let found =
        status.split(|byte| *byte == b'\n').find_map(|it| it.strip_prefix(line.as_bytes()))?;
    str::from_utf8(found).ok()?.split_whitespace().next()?.parse().ok()
}

/// Reading it can block, so only a worker does.
pub fn command_line(pid: Pid) -> Vec<Text> {
    let words = fs::read(dir(pid).join("cmdline")).unwrap_or_default();
    words.split(|byte| *byte == 0).filter(|it| !it.is_empty()).map(Text::new).collect()
}

pub fn started(pid: Pid) -> io::Result<u64> {
    Ok(Stat::read(&dir(pid))?.started)
}

/// Whether a process has not only begun to exit, but has closed all that it had open.
pub fn has_finished(process: ProcessId) -> io::Result<bool> {
    match Stat::read(&dir(process.pid)) {
        Ok(stat) => Ok(stat.zombie || stat.started != process.started),
        Err(error) if has_vanished(&error) => Ok(true),
        Err(error) => Err(error),
    }
}

fn read(pid: Pid) -> io::Result<Option<ProcessInfo>> {
    let dir = dir(pid);
    let stat = Stat::read(&dir)?;
    if stat.flags & EXITING != 0 {
        let lives = |thread: &Pid| {
            Stat::read(&dir.join(format!("task/{thread}"))).is_ok_and(|it| it.flags & EXITING == 0)
        };
        if !pids(&dir.join("task"))?.iter().any(lives) {
            return Ok(None);
        }
    }
    let workload = match stat.flags & KERNEL_THREAD {
        0 => workload(&fs::read(dir.join("cgroup"))?),
        _ => Some(Workload::kernel()),
    };
    let id = ProcessId { pid, started: stat.started };
    Ok(Some(ProcessInfo { id, parent: stat.parent, name: stat.name, workload }))
}

/// Under cgroup v1 the hierarchies can disagree; the most specific kind of workload wins.
fn workload(cgroups: &[u8]) -> Option<Workload> {
    let paths = cgroups
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.splitn(3, |byte| *byte == b':').nth(2));
    paths.filter_map(Workload::of_cgroup).max_by_key(|workload| workload.kind)
}

#[derive(Debug, PartialEq)]
struct Stat {
    name: Text,
    zombie: bool,
    parent: Pid,
    flags: u64,
    started: u64,
}

impl Stat {
    fn read(dir: &Path) -> io::Result<Self> {
        let line = fs::read(dir.join("stat"))?;
        Self::parse(&line)
            .ok_or_else(|| io::Error::other(format!("{}/stat is malformed", dir.display())))
    }

    /// The name is not escaped and may hold anything, so the last ")" is the one that ends it.
    fn parse(line: &[u8]) -> Option<Self> {
        let open = line.iter().position(|byte| *byte == b'(')?;
        let close = line.iter().rposition(|byte| *byte == b')')?;
        let fields: Vec<&str> =
            str::from_utf8(&line[close + 1..]).ok()?.split_whitespace().collect();
        Some(Self {
            name: Text::new(line.get(open + 1..close)?),
            zombie: *fields.first()? == "Z",
            parent: Pid(fields.get(1)?.parse().ok()?),
            flags: fields.get(6)?.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let line = b"7 (a) Z 1 \n\xff) S 5 7 7 0 -1 64 1 0 0 0 0 0 0 0 20 0 1 0 991 0\n";
        let name = Text::new(b"a) Z 1 \n\xff");
        assert_eq!(
            Stat::parse(line),
            Some(Stat { name, zombie: false, parent: Pid(5), flags: 64, started: 991 })
        );
    }
}
