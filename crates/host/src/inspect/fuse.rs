//! A FUSE filesystem's server, which may still be writing after the kernel has let go.

use std::fs;
use std::path::Path;

use facts::process::Pid;
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, Server};

use crate::{devices, procfs};

fn command(pid: Pid) -> Vec<u8> {
    fs::read(procfs::dir(pid).join("cmdline")).unwrap_or_default()
}

/// Those that have /dev/fuse open, each with its connections where the kernel tells (Linux 6.16).
fn candidates() -> Vec<(Pid, Vec<u32>)> {
    let connections = |pid: Pid| {
        let dir = procfs::dir(pid);
        let is_fuse = |link: &std::path::PathBuf| {
            fs::read_link(link).is_ok_and(|it| it == Path::new("/dev/fuse"))
        };
        let links: Vec<_> = devices::entries(&dir.join("fd")).filter(is_fuse).collect();
        let numbers = links.iter().filter_map(|link| {
            let info = fs::read_to_string(dir.join("fdinfo").join(link.file_name()?)).ok()?;
            info.lines().find_map(|line| line.strip_prefix("fuse_connection:")?.trim().parse().ok())
        });
        (!links.is_empty()).then(|| (pid, numbers.collect()))
    };
    procfs::pids(Path::new("/proc"))
        .unwrap_or_default()
        .into_iter()
        .filter_map(connections)
        .collect()
}

/// Errs towards too many: one server too many only delays a `gone`.
pub fn servers(subject: &Subject) -> Vec<Server> {
    let server = |pid: Pid| {
        Some(Server {
            process: procfs::sight(pid).ok()??.id,
            command: crc32fast::hash(&command(pid)),
        })
    };
    possible_servers(subject).0.into_iter().filter_map(server).collect()
}

/// Errs towards too few, since a drain may stop their units.
pub fn certain_servers(subject: &Subject, mounts: &[Mount]) -> Vec<Pid> {
    let (pids, is_certain) = possible_servers(subject);
    let is_fuse =
        |it: &&Mount| matches!(it.fstype.as_str().split('.').next(), Some("fuse" | "fuseblk"));
    // If its own server has died, the one that is left may be another filesystem's.
    let is_alone =
        mounts.iter().filter(is_fuse).all(|it| Some(it.filesystem) == subject.storage.filesystem);
    if is_certain || is_alone && pids.len() == 1 { pids } else { Vec::new() }
}

/// With whether no other filesystem's server is among them.
fn possible_servers(subject: &Subject) -> (Vec<Pid>, bool) {
    let mut found = candidates();
    let number = subject.storage.filesystem.map_or(0, |number| number.minor);
    found.retain(|(_, connections)| connections.is_empty() || connections.contains(&number));
    let names_it = |pid: Pid| {
        let command = command(pid);
        let mut words = command.split(|byte| *byte == 0);
        words.any(|word| subject.points.iter().any(|point| point.as_bytes() == word))
    };
    if found.iter().any(|(pid, _)| names_it(*pid)) {
        found.retain(|(pid, connections)| !connections.is_empty() || names_it(*pid));
    }
    let is_certain =
        found.iter().all(|(pid, connections)| !connections.is_empty() || names_it(*pid));
    (found.into_iter().map(|(pid, _)| pid).collect(), is_certain)
}

/// The servers that still run. Most fork into the background after mounting, so a later process
/// with the same command line is the same server.
pub fn survivors(servers: &[Server]) -> std::io::Result<Vec<Pid>> {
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
