//! What a process belongs to, as told by its cgroup.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::Text;
use crate::words;

words! {
    WorkloadKind {
        Unit = "unit",
        /// Somebody's login.
        Session = "session",
        Container = "container",
        Allocation = "allocation",
        Pod = "pod",
        Kernel = "kernel",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub name: Text,
    /// The unit of the system's systemd that contains it.
    pub unit: Option<Text>,
    /// What its orchestrator calls it. Only a holder's workload has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<Text>,
}

impl Workload {
    pub fn kernel() -> Self {
        Self { kind: WorkloadKind::Kernel, name: "kernel".into(), unit: None, title: None }
    }

    /// Reads a cgroup path from the top, because whoever owns a subtree names what is below it.
    pub fn of_cgroup(path: &[u8]) -> Option<Self> {
        let path = String::from_utf8_lossy(path);
        let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        let leaf = parts.iter().copied().find(|part| !part.ends_with(".slice"))?;
        // systemd puts "_" before a name that could clash with a cgroup file.
        let unit = Some(leaf.strip_prefix('_').unwrap_or(leaf))
            .filter(|name| name.ends_with(".service") || name.ends_with(".scope"));
        let workload = |kind: WorkloadKind, name: &str| {
            Some(Self { kind, name: name.into(), unit: unit.map(Text::from), title: None })
        };
        match parts[0] {
            "kubepods" | "kubepods.slice" | "kubelet.slice" => {
                if let Some(uid) = parts.iter().find_map(|part| pod_uid(part)) {
                    return workload(WorkloadKind::Pod, &uid);
                }
            }
            "nomad" | "nomad.slice" => {
                if let Some(id) = parts.iter().find_map(|part| allocation_id(part)) {
                    // Nomad names these like scopes, but systemd does not know them.
                    return Some(Self { unit: None, ..workload(WorkloadKind::Allocation, id)? });
                }
            }
            "user.slice" => return workload(WorkloadKind::Session, unit?),
            _ => {}
        }
        let container = match unit {
            Some(unit) => container_id(unit),
            None => parts.iter().find_map(|part| container_id(part)),
        };
        if let Some(id) = container {
            return workload(WorkloadKind::Container, id);
        }
        let unit = unit?;
        let logins = ["ssh.service", "sshd.service", "ssh@", "sshd@", "getty@", "serial-getty@"];
        let login = logins.iter().any(|prefix| unit.starts_with(prefix));
        workload(if login { WorkloadKind::Session } else { WorkloadKind::Unit }, unit)
    }
}

pub fn is_id(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// `podUID` or `kubepods-burstable-podUID.slice`. A static pod's uid is a bare hash.
fn pod_uid(part: &str) -> Option<String> {
    let uid = part.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
    (is_id(&uid, 36) || is_id(&uid, 32)).then_some(uid)
}

/// `ALLOCATION.TASK.scope`
pub fn allocation_id(part: &str) -> Option<&str> {
    part.split('.').next().filter(|id| is_id(id, 36))
}

/// `ID`, or `RUNTIME-ID.scope`; shortened as the runtimes show it.
fn container_id(part: &str) -> Option<&str> {
    let id = part.trim_end_matches(".scope").rsplit('-').next()?;
    is_id(id, 64).then(|| &id[..12])
}

impl fmt::Display for Workload {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            WorkloadKind::Unit | WorkloadKind::Session | WorkloadKind::Kernel => self.name.fmt(out),
            kind => write!(out, "{kind} {}", self.title.as_ref().unwrap_or(&self.name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroups_name_their_workload() {
        let uid = "0f3a9c52-7d1e-4b8a-9c3d-5e6f7a8b9c0d";
        let id = "ab".repeat(32);
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        let cases = [
            ("/system.slice/app.service/sub".to_owned(), "app.service".to_owned()),
            ("/init.scope".into(), "init.scope".into()),
            ("/user.slice/user-0.slice/user@0.service/a.service".into(), "user@0.service".into()),
            (format!("/system.slice/docker-{id}.scope"), "container abababababab".into()),
            (format!("/docker/{id}"), "container abababababab".into()),
            (format!("/kubepods/besteffort/pod{uid}/{id}"), format!("pod {uid}")),
            (format!("/kubepods.slice/{slice}/crio-{id}.scope"), format!("pod {uid}")),
            (format!("/nomad.slice/share.slice/{uid}.web.scope"), format!("allocation {uid}")),
            // A delegated subtree cannot pass itself off as something else.
            (format!("/system.slice/a.service/kubepods/pod{uid}/{id}"), "a.service".into()),
        ];
        for (path, expected) in cases {
            assert_eq!(Workload::of_cgroup(path.as_bytes()).unwrap().to_string(), expected);
        }
        for path in ["", "/", "/system.slice", "/made-by-hand"] {
            assert_eq!(Workload::of_cgroup(path.as_bytes()), None);
        }
    }
}
