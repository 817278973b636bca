//! What `check` and `release` print about a target.

use std::process::ExitCode;
use std::time::SystemTime;

use facts::device::BlockDevice;
use facts::disk::Disk;
use facts::text::{Text, listed};
use facts::verdict::{HoldKind, Holder, Verdict, Writeback};
use facts::volume::{StorageKind, VolumeReport};
use facts::workload::Workload;
use host::clock;
use model::storage::history::{History, MountEvent};
use serde::Serialize;

pub const UNKNOWN: u8 = 3;

#[derive(Serialize)]
pub struct Finding {
    pub target: Text,
    pub devices: Vec<BlockDevice>,
    pub mount_points: Vec<Text>,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub fenced: bool,
    pub writeback: Writeback,
    pub path_lost: Option<String>,
    pub mounted_by: Option<Actor>,
    pub lazily_unmounted_by: Option<Actor>,
    /// The disks that it lies on. Those that are `free` are covered by the verdict.
    pub disks: Vec<Disk>,
    /// The mappings that `release` has closed on them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closed: Vec<Text>,
    /// Why `release` has left them in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disks_in_use: Option<String>,
}

#[derive(Serialize)]
pub struct Actor {
    time: String,
    ancestry: Vec<String>,
    workload: Option<Workload>,
}

impl Finding {
    pub fn new(target: &Text, verdict: Verdict) -> Self {
        Self {
            target: target.clone(),
            devices: Vec::new(),
            mount_points: Vec::new(),
            verdict,
            fenced: false,
            writeback: Writeback::Unknown,
            path_lost: None,
            mounted_by: None,
            lazily_unmounted_by: None,
            disks: Vec::new(),
            closed: Vec::new(),
            disks_in_use: None,
        }
    }

    /// `point` is the mount point that was asked about.
    pub fn of_volume(target: &Text, volume: VolumeReport, point: Option<&Text>) -> Self {
        let VolumeReport {
            devices,
            mount_points,
            fenced,
            writeback,
            path_lost,
            disks,
            closed,
            mut verdict,
            ..
        } = volume;
        if volume.kind == StorageKind::Network
            && point.is_some_and(|it| !mount_points.contains(it))
            && verdict == Verdict::Mounted
        {
            let sharer = |it: &Text| {
                Holder::new(HoldKind::Shared, it.clone(), format!("umount {}", it.quoted()))
            };
            verdict = Verdict::Held { holders: mount_points.iter().map(sharer).collect() };
        }
        Self {
            devices,
            mount_points,
            fenced,
            writeback,
            path_lost,
            disks,
            closed,
            ..Self::new(target, verdict)
        }
    }

    pub fn add_history(&mut self, history: History) {
        let actor = |MountEvent { at, ancestry, workload }: MountEvent| {
            let time =
                humantime::format_rfc3339_seconds(SystemTime::now() - clock::now().since(at));
            Actor { time: time.to_string(), ancestry, workload }
        };
        self.mounted_by = history.mounted.map(actor);
        self.lazily_unmounted_by = history.lazily_unmounted.map(actor);
    }

    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self.verdict {
            Verdict::Gone { .. } => 0,
            Verdict::Mounted | Verdict::Held { .. } => 1,
            Verdict::Unknown { .. } => UNKNOWN,
        })
    }

    pub fn describe(&self) -> String {
        let Self { target, devices, .. } = self;
        let mut name = target.to_string();
        if devices.iter().any(|device| device.path != *target) {
            name += &format!(" ({})", listed(devices.iter().map(|device| &device.path)));
        }
        let mut lines = match &self.verdict {
            Verdict::Mounted => {
                vec![format!("{name} is mounted at {}", listed(&self.mount_points))]
            }
            Verdict::Held { holders } if holders.iter().any(|it| it.how != HoldKind::Shared) => {
                [format!("{name} is held by:")]
                    .into_iter()
                    .chain(holders.iter().flat_map(holder))
                    .collect()
            }
            verdict => vec![format!("{name} is {verdict}")],
        };
        if self.fenced {
            lines.push(format!(
                "It is fenced by node-watcher; `node-watcher unfence {}` drops that.",
                target.quoted()
            ));
        }
        if !self.closed.is_empty() {
            lines.push(format!("Closed {}.", listed(&self.closed)));
        }
        let disks = listed(&self.disks);
        if let Some(reason) = &self.disks_in_use {
            lines.push(format!("Its {disks} must not be detached: {reason}."));
        } else if self.fenced && !self.disks.is_empty() && self.disks.iter().all(|it| it.free) {
            lines.push(format!("All of {disks} is free."));
        }
        if self.writeback == Writeback::Failed {
            lines.push(
                "WRITE-BACK FAILED: not all that was written has reached the storage.".to_owned(),
            );
        }
        let mapped = devices.iter().filter(|_| self.verdict.is_gone());
        lines.extend(
            mapped.filter_map(|it| {
                Some(format!("{} is still mapped here by {}.", it.path, it.mapped?))
            }),
        );
        lines.extend(self.path_lost.iter().map(|reason| format!("Storage path lost: {reason}")));
        for (verb, actor) in
            [("Mounted", &self.mounted_by), ("Lazily unmounted", &self.lazily_unmounted_by)]
        {
            if let Some(Actor { time, ancestry, workload }) = actor {
                let workload = workload.as_ref().map(|it| format!(", in {it}")).unwrap_or_default();
                lines.push(format!("{verb} at {time} by {}{workload}", ancestry.join(" < ")));
            }
        }
        lines.join("\n")
    }
}

fn holder(holder: &Holder) -> Vec<String> {
    let mut lines = vec![format!("  {holder}")];
    if !holder.ancestry.is_empty() {
        lines.push(format!("      ancestry:   {}", holder.ancestry.join(" < ")));
    }
    lines.extend(holder.namespace.map(|inode| format!("      namespace:  mnt:[{inode}]")));
    lines.push(format!("      to free it: {}", holder.remedy));
    lines
}
