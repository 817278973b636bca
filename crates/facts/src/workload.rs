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
    /// If `unit` is a user's systemd, the unit of that one which contains it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_unit: Option<Text>,
    /// What its orchestrator calls it. Only a holder's workload has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<Text>,
}

impl Workload {
    pub fn kernel() -> Self {
        Self::new(WorkloadKind::Kernel, "kernel".into(), None)
    }

    pub fn new(kind: WorkloadKind, name: Text, unit: Option<Text>) -> Self {
        Self { kind, name, unit, user_unit: None, title: None }
    }

    /// The name under which a drain stops it: `UNIT`, `user@UID.service/UNIT`, or for a container
    /// that has no scope, `container/NAME`.
    pub fn stop_name(&self) -> Option<Text> {
        Some(match self.stop_name_parts()? {
            (Some(owner), own) => Text::new([owner, own].join(&b'/')),
            (None, own) => Text::new(own),
        })
    }

    /// Whether stopping what has this name ends it.
    pub fn is_in(&self, stop_name: &Text) -> bool {
        let name = stop_name.as_bytes();
        let is_qualified = |(owner, own): (Option<&[u8]>, &[u8])| {
            owner.and_then(|it| name.strip_prefix(it)?.strip_prefix(b"/")) == Some(own)
        };
        self.unit.as_ref() == Some(stop_name) || self.stop_name_parts().is_some_and(is_qualified)
    }

    /// A user's containers count too.
    pub fn is_container(&self) -> bool {
        self.kind == WorkloadKind::Container
            || self.user_unit.as_ref().is_some_and(|it| container_id(it.as_str()).is_some())
    }

    /// Whether stopping it could end somebody's login. A user's scope may be a terminal.
    pub fn is_login(&self) -> bool {
        let is_service =
            self.user_unit.as_ref().is_some_and(|it| it.as_str().ends_with(".service"));
        self.kind == WorkloadKind::Session && !is_service && !self.is_container()
    }

    fn stop_name_parts(&self) -> Option<(Option<&[u8]>, &[u8])> {
        match (&self.unit, &self.user_unit) {
            (Some(manager), Some(own)) => Some((Some(manager.as_bytes()), own.as_bytes())),
            (Some(unit), None) => Some((None, unit.as_bytes())),
            (None, _) => (self.kind == WorkloadKind::Container)
                .then(|| (Some(&b"container"[..]), self.name.as_bytes())),
        }
    }

    /// Reads a cgroup path from the top, because whoever owns a subtree names what is below it.
    pub fn of_cgroup(path: &[u8]) -> Option<Self> {
        let path = String::from_utf8_lossy(path);
        let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        let mut leaves = parts.iter().copied().filter(|part| !part.ends_with(".slice"));
        let unit = unit_name(leaves.next()?);
        let workload = |kind: WorkloadKind, name: &str| {
            Some(Self::new(kind, name.into(), unit.map(Text::from)))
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
            "user.slice" => {
                let is_manager = unit?.starts_with("user@");
                let own = leaves
                    .next()
                    .and_then(unit_name)
                    .filter(|it| is_manager && *it != "init.scope");
                return Some(Self {
                    user_unit: own.map(Text::from),
                    ..workload(WorkloadKind::Session, unit?)?
                });
            }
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
        workload(
            if is_login_service(unit) { WorkloadKind::Session } else { WorkloadKind::Unit },
            unit,
        )
    }
}

pub fn is_login_service(unit: &str) -> bool {
    let logins = ["ssh.service", "sshd.service", "ssh@", "sshd@", "getty@", "serial-getty@"];
    logins.iter().any(|prefix| unit.starts_with(prefix))
}

/// systemd puts "_" before a name that could clash with a cgroup file.
fn unit_name(cgroup: &str) -> Option<&str> {
    Some(cgroup.strip_prefix('_').unwrap_or(cgroup))
        .filter(|name| name.ends_with(".service") || name.ends_with(".scope"))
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
            WorkloadKind::Unit | WorkloadKind::Session | WorkloadKind::Kernel => {
                match &self.user_unit {
                    Some(own) => write!(out, "{}/{own}", self.name),
                    None => self.name.fmt(out),
                }
            }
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
            (
                "/user.slice/user-0.slice/user@0.service/a.service".into(),
                "user@0.service/a.service".into(),
            ),
            ("/user.slice/user-0.slice/user@0.service/init.scope".into(), "user@0.service".into()),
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
