//! The kernel, and what runs and is mounted on it.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use facts::text::{Text, listed};
use fleet::finding::{Check, Finding};
use host::ebpf::KERNEL_BTF;
use host::processes::orchestrator_agent;
use host::systemctl::Properties;
use host::systemd::mount_unit;
use host::{inspect, mounts};
use model::process::ProcessTree;
use model::settings::OrchestratorKind;
use model::storage::inspection::Subject;

use crate::config::Config;
use crate::report::status::Status;

const OLDEST_KERNEL: [u32; 2] = [5, 10];

/// A probe that is missing is among the daemon's own findings.
pub fn kernel(status: Option<&Status>) -> Result<Vec<Finding>> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let release = release.trim();
    let version: Vec<u32> = release.split(['.', '-']).take(2).flat_map(str::parse).collect();
    let fix = "boot Linux 5.10 or later, with CONFIG_DEBUG_INFO_BTF";
    Ok(vec![if version.as_slice() < OLDEST_KERNEL.as_slice() {
        Check::Kernel.warning(format!("Linux {release} is too old for the probes"), fix)
    } else if !Path::new(KERNEL_BTF).exists() {
        Check::Kernel.warning(format!("Linux {release} has no BTF, which the probes need"), fix)
    } else {
        let probes = status.map(|it| {
            format!(
                ", with {} of {} probes",
                it.probes.values().filter(|up| **up).count(),
                it.probes.len()
            )
        });
        Check::Kernel.ok(format!("Linux {release}{}", probes.unwrap_or_default()))
    }])
}

pub fn orchestrator(config: &Config, status: Option<&Status>, tree: &ProcessTree) -> Finding {
    let wanted = config.orchestrator.kind.unwrap_or(OrchestratorKind::Standalone);
    if let Some(kind) = status.map(|it| it.orchestrator).filter(|kind| *kind != wanted) {
        let message =
            format!("the configuration says {wanted}, and the daemon still runs as {kind}");
        return Check::Orchestrator.failure(message, "systemctl reload node-watcher");
    }
    let Some(agent) = orchestrator_agent(tree).map(|it| &it.name) else {
        return match wanted {
            kind if kind.is_cluster() => Check::Orchestrator.warning(
                format!("orchestrator.kind is {kind}, and no agent of it is seen here"),
                format!("systemctl start {}", kind.usual_unit()),
            ),
            kind => Check::Orchestrator.ok(format!("{kind}; no cluster's agent runs here")),
        };
    };
    let its = if agent.as_str() == "nomad" {
        OrchestratorKind::Nomad
    } else {
        OrchestratorKind::Kubernetes
    };
    let fix = format!(
        "set orchestrator.kind = \"{its}\" in /etc/node-watcher/config.toml, then `systemctl reload node-watcher`"
    );
    match config.orchestrator.kind {
        None => Check::Orchestrator
            .failure(format!("{agent} runs here, and orchestrator.kind is not set"), fix),
        Some(kind) if kind == its || kind == OrchestratorKind::External => {
            Check::Orchestrator.ok(format!("{kind}; {agent} runs here"))
        }
        Some(kind) => Check::Orchestrator.failure(
            format!("{agent} runs here, but orchestrator.kind is {kind}, so its work is not moved"),
            fix,
        ),
    }
}

/// `units` are those that a drain would stop.
pub fn grace(units: &[Text], deadline: Duration) -> Result<Vec<Finding>> {
    let mut slow = Vec::new();
    // A name with a slash is not that of one of the system's units.
    for unit in units.iter().filter(|it| !it.as_str().contains('/')) {
        let properties = Properties::of(unit.as_str(), "TimeoutStopUSec")?;
        let timeout = properties.get("TimeoutStopUSec");
        if timeout == "infinity" || humantime::parse_duration(timeout).is_ok_and(|it| it > deadline)
        {
            slow.push(format!("{unit} ({timeout})"));
        }
    }
    Ok(vec![Finding::of_slow_workloads(&listed(slow), deadline)])
}

/// systemd takes a mount of iSCSI, nbd or rbd for a local one, and may end the network first.
pub fn netdev(status: Option<&Status>) -> Result<Vec<Finding>> {
    let table = mounts::read(Path::new(mounts::OWN_TABLE))?;
    let claimed = status.iter().flat_map(|it| &it.volumes).filter(|it| !it.claims.is_empty());
    let claimed: Vec<_> = claimed.map(|it| &it.id).collect();
    let mut findings = Vec::new();
    for storage in table.storage.iter().filter(|it| !claimed.contains(&&it.id)) {
        let devices = inspect::learn(&Subject::unmounted(storage.clone())).devices;
        let Some(transport) = devices.iter().find_map(|it| it.mapped) else { continue };
        let first = table.mounts.iter().find(|it| Some(it.filesystem) == storage.filesystem);
        let Some(point) = first.map(|it| &it.point).filter(|it| it.as_bytes() != b"/") else {
            continue;
        };
        if !Properties::of(mount_unit(point).as_str(), "After")?
            .lists("After", "remote-fs-pre.target")
        {
            findings.push(Check::Netdev.warning(
                format!("{point} is on {transport} without _netdev, so systemd may end the network under it"),
                "add _netdev to its options in /etc/fstab or its mount unit, run `systemctl daemon-reload`, then unmount it and mount it again",
            ));
        }
    }
    if findings.is_empty() {
        findings.push(Check::Netdev.ok("no network-backed device is mounted without _netdev"));
    }
    Ok(findings)
}
