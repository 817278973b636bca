//! A FUSE filesystem's server, which may still be writing after the kernel has let go.

use std::fs;
use std::path::Path;

use facts::process::Pid;
use model::storage::inspection::Subject;
use model::storage::mounts::Server;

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
    let server = |(pid, _): (Pid, Vec<u32>)| {
        Some(Server {
            process: procfs::sight(pid).ok()??.id,
            command: crc32fast::hash(&command(pid)),
        })
    };
    found.into_iter().filter_map(server).collect()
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
