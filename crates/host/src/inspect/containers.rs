//! Which runtime a process's container belongs to, as the runtime's monitor above it shows.

use std::fs;
use std::os::unix::fs::MetadataExt;

use facts::process::Pid;
use facts::text::Text;
use facts::workload::WorkloadKind;
use model::process::ProcessInfo;
use model::unit::{Container, Runtime};
use serde::{Deserialize, Serialize};

use crate::procfs;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sighting {
    pub container: Container,
    /// Its conmon or its shim.
    pub monitor: Pid,
}

/// A command line that a service runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invocation {
    pub unit: Text,
    pub words: Vec<Text>,
    pub directory: Text,
    /// It can reach root's Docker, even if it is a user's.
    pub has_dockers_group: bool,
}

impl Invocation {
    /// Whether one of its words is the name of a runtime's command line.
    pub fn is_of_a_runtime(&self) -> bool {
        let names = ["ctr", "docker", "docker-compose", "nerdctl", "podman", "podman-compose"];
        self.words
            .iter()
            .filter_map(|it| it.as_path().file_name()?.to_str())
            .any(|it| names.contains(&it))
    }
}

/// The outermost monitor counts: a container can name its own processes as it likes.
pub fn around(pid: Pid) -> Option<Sighting> {
    let sight = |pid: Pid| procfs::sight(pid).ok().flatten();
    // Podman's monitor has a scope of its own, and would pass on a signal that was sent to that.
    let first = match sight(pid)? {
        it if it.name.as_str() == "conmon" => {
            procfs::list().ok()?.into_iter().find(|child| child.parent == pid)
        }
        it => Some(it),
    };
    let line: Vec<ProcessInfo> =
        std::iter::successors(first, |it| sight(it.parent)).take(64).collect();
    line.windows(2).rev().find_map(|pair| monitored(&pair[0], &pair[1]))
}

fn monitored(init: &ProcessInfo, monitor: &ProcessInfo) -> Option<Sighting> {
    if !["conmon", "containerd-shim"].contains(&monitor.name.as_str()) {
        return None;
    }
    let words = procfs::command_line(monitor.id.pid);
    let value =
        |flag: &str| words.windows(2).find(|it| it[0].as_str() == flag).map(|it| it[1].clone());
    // Whoever runs the monitor is the one whose runtime is asked, so a forged one gains nothing.
    let uid = procfs::status_number(monitor.id.pid, "Uid:")?;
    let namespace = value("-namespace").unwrap_or_default();
    let (runtime, id) = match namespace.as_str() {
        "" => (Runtime::Podman, value("-c")?),
        "moby" => (Runtime::Docker, value("-id")?),
        _ if uid != 0 || namespace.as_str() == "k8s.io" => return None,
        _ => (Runtime::Containerd, value("-id")?),
    };
    let is_plain = |name: &Text| {
        !name.as_bytes().starts_with(b"-")
            && name.as_bytes().iter().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(it))
    };
    let name = value("-n").unwrap_or_else(|| id.clone());
    (is_plain(&id) && is_plain(&namespace)).then_some(Sighting {
        container: Container {
            runtime,
            uid,
            namespace,
            id,
            name,
            init: init.id,
            run_by: None,
            starts_at_boot: false,
        },
        monitor: monitor.id.pid,
    })
}

/// The runtimes' command lines that a service's own process, or its script, is running now.
pub fn clients() -> Vec<Invocation> {
    let all = procfs::list().unwrap_or_default();
    let parent = |child: &ProcessInfo| {
        all.iter().find(|it| it.id.pid == child.parent && it.workload == child.workload)
    };
    let invocation = |process: &ProcessInfo| {
        let workload = process.workload.as_ref()?;
        let is_service = workload.kind == WorkloadKind::Unit
            || workload.user_unit.is_some() && !workload.is_login();
        let named = Invocation {
            unit: workload.stop_name()?,
            words: vec![process.name.clone()],
            directory: Text::default(),
            has_dockers_group: false,
        };
        (is_service && named.is_of_a_runtime() && parent(process).and_then(parent).is_none()).then(
            || Invocation {
                words: procfs::command_line(process.id.pid),
                directory: fs::read_link(procfs::dir(process.id.pid).join("cwd"))
                    .map(Text::from)
                    .unwrap_or_default(),
                has_dockers_group: has_dockers_group(process.id.pid),
                ..named
            },
        )
    };
    all.iter().filter_map(invocation).collect()
}

fn has_dockers_group(pid: Pid) -> bool {
    let Ok(socket) = fs::metadata("/run/docker.sock") else { return false };
    let status = fs::read(procfs::dir(pid).join("status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let groups = status.lines().find_map(|it| it.strip_prefix("Groups:")).unwrap_or_default();
    groups.split_whitespace().any(|it| it.parse() == Ok(socket.gid()))
}
