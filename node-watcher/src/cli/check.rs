//! `check`. It needs no daemon. Where one runs, it knows what used to be mounted at a path, and
//! records what is proven.

use std::ffi::OsStr;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::client::{Client, ClientError};
use super::output::Output;
use crate::config::Config;
use crate::daemon::protocol::{Question, Reply};
use crate::host::ebpf::Probes;
use crate::host::worker::{Job, Workers};
use crate::host::{devices, mounts};
use crate::model::storage::{BlockDevice, MountTable, Storage};
use crate::model::task::Subject;
use crate::model::verdict::{Holder, Verdict};
use crate::model::volume::VolumeReport;
use crate::text::{Text, listed, one_line};

pub const UNKNOWN: u8 = 3;
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Serialize)]
struct Finding {
    target: Text,
    devices: Vec<BlockDevice>,
    mount_points: Vec<Text>,
    #[serde(flatten)]
    verdict: Verdict,
}

struct Checker<'a> {
    client: &'a Client,
    config: &'a Config,
    target: Text,
    runtime: tokio::runtime::Runtime,
    probes: Option<Probes>,
    /// What the target was last seen to be made of, so that `--wait` can follow it once unmounted.
    seen: Option<Storage>,
}

pub fn run(
    client: &Client,
    config: &Config,
    target: &OsStr,
    wait: Option<Duration>,
    out: Output,
) -> Result<ExitCode> {
    if target.is_empty() {
        return Ok(out.fail("the target is empty", super::USAGE));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let target = Text::from(Path::new(target));
    let mut checker = Checker { client, config, target, runtime, probes: None, seen: None };
    let give_up = Instant::now() + wait.unwrap_or_default();
    let mut second_chances = 0..3;
    let finding = loop {
        let finding =
            checker.look().unwrap_or_else(|it| checker.finding(Verdict::unknown(one_line(it))));
        let again = Instant::now() < give_up
            || is_fleeting(&finding.verdict) && second_chances.next().is_some();
        if finding.verdict.is_gone() || !again {
            break finding;
        }
        std::thread::sleep(PAUSE);
    };
    out.show(&finding, || describe(&finding))?;
    Ok(ExitCode::from(match finding.verdict {
        Verdict::Gone { .. } => 0,
        Verdict::Mounted | Verdict::Held { .. } => 1,
        Verdict::Unknown { .. } => UNKNOWN,
    }))
}

/// udev opens a device for a moment after every change, and so does another `check`.
fn is_fleeting(verdict: &Verdict) -> bool {
    let passing = |holder: &Holder| {
        holder
            .name
            .as_ref()
            .is_some_and(|it| it.as_str().contains("udev") || it.as_str() == "node-watcher")
    };
    matches!(verdict, Verdict::Held { holders } if holders.iter().all(passing))
}

impl Checker<'_> {
    fn look(&mut self) -> Result<Finding> {
        let known = self.client.status().map(|status| status.volumes).unwrap_or_default();
        if let Some(volume) = known.iter().find(|volume| volume.id.0 == self.target) {
            return self.ask_daemon(&[volume]);
        }
        // The caller's own table counts too: it may be a container's.
        let own = mounts::read(Path::new(mounts::OWN_TABLE)).context("reading the mount table")?;
        let tables = [mounts::read(Path::new("/proc/1/mountinfo")).unwrap_or_default(), own];

        // The path as given is tried first, because following it could hang on a dead mount.
        let given: Text = std::path::absolute(self.target.as_path())?
            .components()
            .collect::<std::path::PathBuf>()
            .into();
        if let Some(finding) = self.mounted_at(&given, &tables) {
            return Ok(finding);
        }
        let resolved = self.work::<Text>(Job::Resolve(given.clone()));
        let path = resolved.as_ref().unwrap_or(&given);
        if let Some(finding) = self.mounted_at(path, &tables) {
            return Ok(finding);
        }
        if let Some(device) = devices::by_node(path.as_path()) {
            return self.device(device, &known, &tables);
        }
        let named = |it: &&VolumeReport| {
            it.mount_points.contains(path) || it.devices.iter().any(|it| it.path == *path)
        };
        let former: Vec<&VolumeReport> = known.iter().filter(named).collect();
        match (former.as_slice(), self.seen.clone(), &resolved) {
            ([_, ..], ..) => self.ask_daemon(&former),
            (_, Some(storage), _) => self.judge(storage, &tables),
            (.., Ok(_)) => {
                bail!("nothing is mounted there, and what was is not known; name the device")
            }
            (.., Err(error)) => bail!("it is no volume id, and as a path: {error}"),
        }
    }

    fn mounted_at(&mut self, path: &Text, tables: &[MountTable]) -> Option<Finding> {
        let mount = tables.iter().flat_map(|table| &table.mounts).rfind(|it| it.point == *path)?;
        self.seen = mounts::identify(mount);
        let devices = self.seen.iter().flat_map(|storage| storage.devices.clone()).collect();
        Some(Finding {
            devices,
            mount_points: vec![path.clone()],
            ..self.finding(Verdict::Mounted)
        })
    }

    fn device(
        &mut self,
        device: BlockDevice,
        known: &[VolumeReport],
        tables: &[MountTable],
    ) -> Result<Finding> {
        let on_it =
            |it: &&VolumeReport| it.devices.contains(&device) && it.verdict != Verdict::Mounted;
        let volumes: Vec<&VolumeReport> = known.iter().filter(on_it).collect();
        let storage = devices::raw(device.clone());
        if volumes.is_empty() || !points(&storage, tables).is_empty() {
            return self.judge(storage, tables);
        }
        self.ask_daemon(&volumes)
    }

    fn judge(&mut self, storage: Storage, tables: &[MountTable]) -> Result<Finding> {
        let (devices, mount_points) = (storage.devices.clone(), points(&storage, tables));
        let mut verdict = Verdict::Mounted;
        if mount_points.is_empty() {
            let load = || {
                if self.config.ebpf { Probes::counter_only() } else { Probes::none("turned off") }
            };
            let counter = self.probes.get_or_insert_with(load).openers.clone().ok();
            verdict = self.work(Job::Prove(Box::new(Subject::unmounted(storage)), counter))?;
        }
        Ok(Finding { devices, mount_points, ..self.finding(verdict) })
    }

    /// Several volumes may have been at one path. It is free only if all of them are.
    fn ask_daemon(&self, volumes: &[&VolumeReport]) -> Result<Finding> {
        let mut finding = self.finding(Verdict::unknown("no volume matches"));
        for volume in volumes {
            let Reply::Volume(now) = self.client.ask(Question::Check(volume.id.clone()))? else {
                bail!(ClientError::Garbled);
            };
            finding = Finding {
                devices: now.devices,
                mount_points: now.mount_points,
                ..self.finding(now.verdict)
            };
            if !finding.verdict.is_gone() {
                break;
            }
        }
        Ok(finding)
    }

    fn work<T: serde::de::DeserializeOwned>(&self, job: Job) -> Result<T> {
        self.runtime.block_on(Workers::default().run(job))
    }

    fn finding(&self, verdict: Verdict) -> Finding {
        Finding {
            target: self.target.clone(),
            devices: Vec::new(),
            mount_points: Vec::new(),
            verdict,
        }
    }
}

/// Where the storage, or a partition of it, is mounted.
fn points(storage: &Storage, tables: &[MountTable]) -> Vec<Text> {
    let parts: Vec<BlockDevice> = storage
        .devices
        .iter()
        .flat_map(devices::partitions)
        .chain(storage.devices.clone())
        .collect();
    let mut points = Vec::new();
    for table in tables {
        let same = |it: &&Storage| {
            it.id == storage.id || it.devices.iter().any(|device| parts.contains(device))
        };
        for found in table.storage.iter().filter(same) {
            let mounts =
                table.mounts.iter().filter(|mount| Some(mount.filesystem) == found.filesystem);
            points.extend(mounts.map(|mount| mount.point.clone()));
        }
    }
    points.sort();
    points.dedup();
    points
}

fn describe(finding: &Finding) -> String {
    let Finding { target, devices, mount_points, verdict } = finding;
    let mut name = target.to_string();
    if devices.iter().any(|device| device.path != *target) {
        name += &format!(" ({})", listed(devices.iter().map(|device| &device.path)));
    }
    match verdict {
        Verdict::Mounted => format!("{name} is mounted at {}", listed(mount_points)),
        Verdict::Held { holders } if !holders.is_empty() => holders
            .iter()
            .fold(format!("{name} is held by:"), |text, holder| format!("{text}\n  {holder}")),
        verdict => format!("{name} is {verdict}"),
    }
}
