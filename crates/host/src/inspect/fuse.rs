//! A FUSE filesystem's server, which may still be writing after the kernel has let go.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use facts::process::{Pid, ProcessId};
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, Server};

use crate::{devices, procfs};

fn command(pid: Pid) -> Vec<u8> {
    fs::read(procfs::dir(pid).join("cmdline")).unwrap_or_default()
}

/// A server that forks into the background, and then once more, can escape two listings of /proc.
const LISTINGS: usize = 3;
/// Before each look for the server. `fusermount` gets their sum to hand /dev/fuse to it.
const HANDOVER_PAUSES_MS: [u64; 5] = [0, 10, 40, 150, 300];

/// A process that has /dev/fuse open.
#[derive(PartialEq)]
struct Candidate {
    process: ProcessId,
    command: Vec<u8>,
    /// Known from Linux 6.16 on.
    connections: Vec<u32>,
}

impl Candidate {
    fn of(pid: Pid) -> Option<Self> {
        let dir = procfs::dir(pid);
        let is_fuse = |link: &std::path::PathBuf| {
            fs::read_link(link).is_ok_and(|it| it == Path::new("/dev/fuse"))
        };
        let links: Vec<_> = devices::entries(&dir.join("fd")).filter(is_fuse).collect();
        if links.is_empty() {
            return None;
        }
        let numbers = links.iter().filter_map(|link| {
            let info = fs::read_to_string(dir.join("fdinfo").join(link.file_name()?)).ok()?;
            info.lines().find_map(|line| line.strip_prefix("fuse_connection:")?.trim().parse().ok())
        });
        let (connections, command) = (numbers.collect(), command(pid));
        Some(Self { process: procfs::sight(pid).ok()??.id, command, connections })
    }

    /// Whether it is the helper that mounts for a server, or is in the middle of an exec.
    fn is_transient(&self) -> bool {
        let program = self.command.split(|byte| *byte == 0).next().unwrap_or_default();
        let name = program.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        self.command.is_empty() || matches!(name, b"fusermount" | b"fusermount3")
    }
}

/// Those of the processes that may serve the filesystem, with whether its server is known.
fn narrowed(mut found: Vec<Candidate>, subject: &Subject) -> (Vec<Candidate>, bool) {
    let number = subject.storage.filesystem.map_or(0, |number| number.minor);
    found.retain(|it| it.connections.is_empty() || it.connections.contains(&number));
    let names_it = |it: &Candidate| {
        let mut words = it.command.split(|byte| *byte == 0);
        words.any(|word| subject.points.iter().any(|point| point.as_bytes() == word))
    };
    let is_own = |it: &Candidate| !it.connections.is_empty() || names_it(it);
    let is_certain = found.iter().any(|it| is_own(it) && !it.is_transient());
    if is_certain {
        // One that is in an exec may be the server's child.
        found.retain(|it| is_own(it) || it.command.is_empty());
    }
    (found, is_certain)
}

/// The server, or else all that `look` finds while a new mount may still be on its way to it. A
/// list without the server would be worse than none: their exit would count as the server's.
fn after_handover(
    subject: &Subject,
    mut look: impl FnMut() -> Vec<Candidate>,
) -> Result<Vec<Candidate>> {
    let mut possible: Vec<Candidate> = Vec::new();
    let (mut has_seen_handover, mut was_handing_over) = (false, false);
    for pause in HANDOVER_PAUSES_MS {
        std::thread::sleep(Duration::from_millis(pause));
        let (mut found, is_certain) = narrowed(look(), subject);
        let is_handing_over = found.iter().any(Candidate::is_transient);
        // Just after `fusermount` has let go, the descriptor may be in the socket between the two.
        if is_certain && !is_handing_over && !was_handing_over {
            return Ok(found);
        }
        was_handing_over = is_handing_over;
        has_seen_handover |= is_handing_over;
        found.retain(|it| !possible.contains(it));
        possible.extend(found);
    }
    ensure!(!has_seen_handover, "fusermount may have yet to hand the mount to its server");
    Ok(possible)
}

/// What `read` finds among the processes that `list` names. One that exits before it is read may
/// have left a child, which only a later listing has.
fn among_processes<T>(
    mut list: impl FnMut() -> Vec<Pid>,
    read: impl Fn(Pid) -> Option<T>,
) -> Vec<T> {
    let mut seen: BTreeSet<Pid> = BTreeSet::new();
    let pids = (0..LISTINGS).flat_map(|_| list());
    pids.filter(|pid| seen.insert(*pid)).filter_map(read).collect()
}

/// Errs towards too many: one server too many only delays a `gone`.
pub fn servers(subject: &Subject) -> Result<Vec<Server>> {
    let server =
        |it: Candidate| Server { process: it.process, command: crc32fast::hash(&it.command) };
    Ok(after_handover(subject, candidates)?.into_iter().map(server).collect())
}

/// Errs towards too few, since a drain may stop their units.
pub fn certain_servers(subject: &Subject, mounts: &[Mount]) -> Vec<Pid> {
    let (found, is_certain) = narrowed(candidates(), subject);
    let pids: Vec<Pid> =
        found.iter().filter(|it| !it.is_transient()).map(|it| it.process.pid).collect();
    let is_fuse =
        |it: &&Mount| matches!(it.fstype.as_str().split('.').next(), Some("fuse" | "fuseblk"));
    // If its own server has died, the one that is left may be another filesystem's.
    let is_alone =
        mounts.iter().filter(is_fuse).all(|it| Some(it.filesystem) == subject.storage.filesystem);
    if is_certain || is_alone && pids.len() == 1 { pids } else { Vec::new() }
}

fn candidates() -> Vec<Candidate> {
    among_processes(|| procfs::pids(Path::new("/proc")).unwrap_or_default(), Candidate::of)
}

/// The servers that still run. Most fork into the background after mounting, so a later process
/// with the same command line is the same server.
pub fn survivors(servers: &[Server]) -> std::io::Result<Vec<Pid>> {
    let alive = listed_survivors(servers)?;
    // One that forked during the listing is in the next.
    if alive.is_empty() { listed_survivors(servers) } else { Ok(alive) }
}

fn listed_survivors(servers: &[Server]) -> std::io::Result<Vec<Pid>> {
    let mut alive = Vec::new();
    for process in procfs::list()? {
        let same = |server: &Server| {
            process.id == server.process
                || process.id.started >= server.process.started
                    && crc32fast::hash(&command(process.id.pid)) == server.command
        };
        if servers.iter().any(same) {
            alive.push(process.id.pid);
        }
    }
    Ok(alive)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const OTHER: &str = "lxcfs\0/var/lib/lxcfs\0";
    const HELPER: &str = "/bin/fusermount3\0--\0/mnt\0";

    /// The commands of the servers of /mnt, given those with /dev/fuse at each look. The last lasts.
    fn servers_after(looks: &[&[&str]]) -> Result<Vec<String>> {
        let process = procfs::sight(Pid(1)).unwrap().unwrap().id;
        let holding = |command: &&str| Candidate {
            process,
            command: (*command).into(),
            connections: Vec::new(),
        };
        let subject =
            Subject { points: vec!["/mnt".into()], ..Subject::unmounted(Default::default()) };
        let mut looks = looks.iter().chain(std::iter::repeat(looks.last().unwrap()));
        let found =
            after_handover(&subject, || looks.next().unwrap().iter().map(holding).collect())?;
        Ok(found.into_iter().map(|it| String::from_utf8(it.command).unwrap()).collect())
    }

    #[test]
    fn neither_fusermount_nor_a_process_in_an_exec_is_taken_for_the_server() {
        let server = "rclone\0/mnt\0";
        assert_eq!(servers_after(&[&[HELPER], &["", server], &[server]]).unwrap(), [server]);
    }

    #[test]
    fn other_servers_are_not_recorded_alone_while_the_mount_is_handed_over() {
        assert!(servers_after(&[&[OTHER, HELPER]]).is_err());
        assert!(servers_after(&[&[OTHER, HELPER], &[OTHER]]).is_err());
        assert_eq!(servers_after(&[&[OTHER], &[OTHER, "s3\0"]]).unwrap(), [OTHER, "s3\0"]);
    }

    #[test]
    fn an_earlier_server_of_the_same_point_is_not_recorded_alone() {
        let (old, new) = ("rclone\0a:\0/mnt\0", "rclone\0b:\0/mnt\0");
        assert_eq!(servers_after(&[&[old, HELPER], &[old], &[old, new]]).unwrap(), [old, new]);
    }

    #[test]
    fn the_fusermount_of_another_mount_does_not_hide_a_known_server() {
        let server = "rclone\0/mnt\0";
        assert_eq!(servers_after(&[&[server, "fusermount\0/other\0"]]).unwrap(), [server]);
    }

    #[test]
    fn a_server_that_forks_twice_while_proc_is_read_is_found() {
        let server = Cell::new(10);
        let list = || vec![Pid(1), Pid(server.get())];
        let read = |pid: Pid| {
            if pid.0 == server.get() && pid.0 < 12 {
                server.set(pid.0 + 1);
            }
            (pid.0 == server.get()).then_some(pid)
        };
        assert_eq!(among_processes(list, read), [Pid(12)]);
    }
}
