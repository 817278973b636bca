//! `check`. It needs no daemon. Where one runs, it knows what used to be mounted at a path and
//! who mounted it, and records what is proven.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use facts::text::{Text, one_line};
use facts::verdict::Verdict;
use host::ebpf::Probes;
use host::proofs::Proofs;
use host::worker::Workers;
use model::storage::inspection::{Judgement, Subject};
use model::storage::mounts::Storage;

use super::client::Client;
use super::finding::Finding;
use super::output::Output;
use super::target::Target;
use crate::config::Config;
use crate::daemon::protocol::{Question, Reply};

pub const PAUSE: Duration = Duration::from_millis(200);

pub struct Checker<'a> {
    client: &'a Client,
    ebpf: bool,
    probes: Option<Probes>,
    /// What the target was last seen to be made of, so that `--wait` can follow it once unmounted.
    seen: Option<Storage>,
}

pub fn run(
    client: &Client,
    config: &Config,
    name: &Text,
    wait: Option<Duration>,
    out: Output,
) -> Result<ExitCode> {
    let mut checker = Checker::new(client, config);
    let give_up = Instant::now() + wait.unwrap_or_default();
    let mut second_chances = 0..3;
    let finding = loop {
        let finding = checker
            .look(name)
            .unwrap_or_else(|it| Finding::new(name, Verdict::unknown(one_line(it))));
        let again = Instant::now() < give_up
            || finding.verdict.is_fleeting() && second_chances.next().is_some();
        if finding.verdict.is_gone() || !again {
            break finding;
        }
        std::thread::sleep(PAUSE);
    };
    out.show(&finding, || finding.describe())?;
    Ok(finding.exit_code())
}

impl<'a> Checker<'a> {
    pub fn new(client: &'a Client, config: &Config) -> Self {
        Self { client, ebpf: config.daemon.ebpf, probes: None, seen: None }
    }

    fn look(&mut self, name: &Text) -> Result<Finding> {
        let target = Target::resolve(name, self.client, self.seen.as_ref())?;
        self.seen = target.storage.clone().or(self.seen.take());
        let volumes = target.covering_volumes();
        let mut finding = Finding::new(name, Verdict::Mounted);
        if !target.mounted_at.is_empty() {
            finding.mount_points.clone_from(&target.mounted_at);
            finding.devices = target.storage.iter().flat_map(|it| it.devices.clone()).collect();
            finding.path_lost = volumes.iter().find_map(|volume| volume.path_lost.clone());
        } else if volumes.is_empty() {
            let storage = target.storage.clone().context("nothing is known of it")?;
            let Judgement { verdict, fence, storage, .. } = self.judge(storage)?;
            finding.fenced = fence.is_some() && verdict.is_gone();
            let Storage { devices, disks, .. } = storage.unwrap_or_default();
            (finding.verdict, finding.devices, finding.disks) = (verdict, devices, disks);
        }
        // Several volumes may have been at one path. It is free only if all of them are.
        for volume in volumes.iter().filter(|_| target.mounted_at.is_empty()) {
            let now =
                self.client.volume(Question::Check { volume: volume.id.clone(), fence: false })?;
            finding = Finding::of_volume(name, now, target.point.as_ref());
            if !finding.verdict.is_gone() {
                break;
            }
        }
        let volume = target.volumes.first().map(|volume| volume.id.clone());
        let device = finding.devices.first().map(|device| device.number);
        if !finding.verdict.is_gone()
            && let Ok(Reply::History(history)) =
                self.client.ask(Question::History { volume, device })
        {
            finding.add_history(history);
        }
        Ok(finding)
    }

    /// A proof made here, without the daemon.
    pub fn judge(&mut self, storage: Storage) -> Result<Judgement> {
        let load = || if self.ebpf { Probes::reader_only() } else { Probes::none("turned off") };
        let reader = self.probes.get_or_insert_with(load).openers.clone().ok();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (proofs, workers) = (Proofs::default(), Workers::default());
        runtime.block_on(proofs.prove(&workers, Subject::unmounted(storage), reader, false))
    }
}
