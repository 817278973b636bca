//! The controller's loop: lead, look at every node, and act on the rulings.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use futures_util::StreamExt;
use ring::rand::{SystemRandom, generate};
use tokio::time::{Instant, sleep, timeout};

use super::dossier::{self, Deletion, Dossier, Order};
use super::metrics::Metrics;
use super::platform::{Level, Member, Platform, Remains};
use super::power::{self, Power};
use super::ruling::{Ruling, judge};
use crate::config::ControllerConfig;
use crate::text::{Text, one_line};

/// The lead lasts for 15 seconds. One who cannot renew it has stopped acting well before that.
const RENEW: Duration = Duration::from_secs(3);
const RENEW_PATIENCE: Duration = Duration::from_secs(7);
/// The time between two looks at a node that is down.
const AGAIN: Duration = Duration::from_secs(5);
const KEEP_DELETED: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Controller {
    config: ControllerConfig,
    metrics: Metrics,
    dry_run: bool,
    name: String,
}

/// What a leader knows. The next one begins afresh from the dossiers.
#[derive(Default)]
pub(super) struct Term {
    pub dossiers: BTreeMap<String, Dossier>,
    /// Since when each node has been seen down, and when to look at it again.
    down: BTreeMap<String, (Instant, Instant)>,
    said: BTreeMap<String, String>,
    held_back: BTreeSet<String>,
}

struct Finding {
    ruling: Ruling,
    remains: Remains,
    by_power: bool,
}

impl Controller {
    pub fn new(config: ControllerConfig, metrics: Metrics, dry_run: bool) -> Result<Self> {
        let Ok(random) = generate::<[u8; 6]>(&SystemRandom::new()) else {
            bail!("no random numbers")
        };
        let name =
            format!("{}-{}", nix::unistd::gethostname()?.display(), hex::encode(random.expose()));
        Ok(Self { config, metrics, dry_run, name })
    }

    pub async fn run<P: Platform>(&self, open: impl AsyncFn() -> Result<P>) -> Result<()> {
        let mut last = String::new();
        loop {
            let Err(error) = async { self.serve(&open().await?).await }.await;
            self.metrics.leader.set(0);
            self.metrics.errors.inc();
            let error = one_line(error);
            if std::mem::replace(&mut last, error.clone()) != error {
                tracing::warn!("Starting over: {error}");
            }
            sleep(RENEW).await;
        }
    }

    async fn serve(&self, platform: &impl Platform) -> Result<Infallible> {
        // A dry run takes no lead, so that it can run beside the real one.
        while !self.dry_run && !platform.lead(&self.name).await? {
            sleep(RENEW).await;
        }
        self.metrics.leader.set((!self.dry_run).into());
        tracing::info!("{}", if self.dry_run { "Dry run: nothing is changed" } else { "Leading" });
        let renew = async {
            loop {
                sleep(RENEW).await;
                ensure!(
                    timeout(RENEW_PATIENCE, platform.lead(&self.name)).await??,
                    "another has the lead"
                );
            }
        };
        let work = async {
            let mut term = Term { dossiers: platform.dossiers().await?, ..Term::default() };
            loop {
                self.pass(platform, &mut term).await?;
            }
        };
        tokio::select! {
            lost = renew, if !self.dry_run => lost,
            failed = work => failed,
        }
    }

    pub(super) async fn pass(&self, platform: &impl Platform, term: &mut Term) -> Result<()> {
        let members = self.file(platform, platform.members().await?, term).await?;
        let now = Instant::now();
        let is_down = |id: &String| members.iter().any(|it| it.id == *id && !it.up);
        term.down.retain(|id, _| is_down(id));
        term.held_back.retain(is_down);
        let mut due = Vec::new();
        for member in &members {
            let lifted = self.lift(platform, member, term).await;
            self.note_error(member, lifted, term);
            if member.up {
                continue;
            }
            let (since, next) = term.down.entry(member.id.clone()).or_insert((now, now));
            if *next <= now {
                *next = now + AGAIN;
                due.push((member, now - *since >= self.config.return_timeout));
            }
        }
        let dossiers = &term.dossiers;
        let examine = async |(member, overdue)| {
            (member, self.examine(platform, member, &dossiers[&member.id], overdue).await)
        };
        let findings: Vec<(&Member, Result<Finding>)> =
            futures_util::stream::iter(due).map(examine).buffer_unordered(16).collect().await;
        for (member, finding) in findings {
            let acted = async { self.act(platform, member, finding?, term).await }.await;
            self.note_error(member, acted, term);
        }
        for level in Level::ALL {
            let count = members.iter().filter(|it| !it.up && it.level == *level).count();
            self.metrics.down.with_label_values(&[level.word()]).set(count as i64);
        }
        let distrusted =
            term.dossiers.values().filter(|it| it.distrust.is_some() && it.deleted.is_none());
        self.metrics.distrusted.set(distrusted.count() as i64);
        self.metrics.held_back.set(term.held_back.len() as i64);
        Ok(())
    }

    /// Brings the dossiers up to date. Returns the nodes, with the deleted ones that are not settled.
    async fn file(
        &self,
        platform: &impl Platform,
        mut members: Vec<Member>,
        term: &mut Term,
    ) -> Result<Vec<Member>> {
        let enrolled = dossier::enrolled(&self.config)?;
        for member in &members {
            let mut dossier = term.dossiers.get(&member.id).cloned().unwrap_or_else(Dossier::new);
            let before = dossier.distrust.clone();
            dossier.take(member, &enrolled, self.config.trust_on_first_use);
            let deletion = || Deletion {
                at: SystemTime::now(),
                in_use: member.in_use.clone(),
                settled: false,
            };
            dossier.deleted = member.deleted.then(deletion);
            if let Some(reason) =
                dossier.distrust.as_ref().filter(|it| Some(*it) != before.as_ref())
            {
                self.warn(platform, member, "FactNotVerified", reason).await;
            }
            self.keep(platform, &member.id, dossier, term).await?;
        }
        let listed: BTreeSet<String> = members.iter().map(|it| it.id.clone()).collect();
        members.retain(|it| !it.deleted);
        let names: BTreeSet<String> = members.iter().map(|it| it.name.clone()).collect();
        let absent =
            term.dossiers.iter().filter(|(id, it)| it.deleted.is_some() || !listed.contains(*id));
        for (id, mut dossier) in absent.map(|(id, it)| (id.clone(), it.clone())).collect::<Vec<_>>()
        {
            if dossier.deleted.is_none() {
                // It went while nobody looked, and may have booted or spoken again before that.
                dossier.fact = None;
            }
            let deletion = dossier.deleted.get_or_insert(Deletion {
                at: SystemTime::now(),
                in_use: Vec::new(),
                settled: false,
            });
            // What is attached under its name is now another node's.
            deletion.settled |= names.contains(&dossier.name);
            if deletion.settled && deletion.at.elapsed().is_ok_and(|age| age > KEEP_DELETED) {
                term.dossiers.remove(&id);
                if !self.dry_run {
                    platform.store(&id, None).await?;
                }
                continue;
            }
            if !deletion.settled {
                members.push(dossier.member(&id));
            }
            self.keep(platform, &id, dossier, term).await?;
        }
        Ok(members)
    }

    async fn examine(
        &self,
        platform: &impl Platform,
        member: &Member,
        dossier: &Dossier,
        overdue: bool,
    ) -> Result<Finding> {
        let remains = platform.remains(member).await?;
        let mut ruling = judge(member, dossier.fact.as_ref(), &remains, overdue);
        let mut by_power = false;
        if ruling.if_off > ruling.level.max(member.level) && !self.config.power_command.is_empty() {
            let (power, answer) = power::ask(&self.config.power_command, member).await;
            self.metrics.power.with_label_values(&[power.word()]).inc();
            ruling.why += &format!(", and {answer}");
            if power == Power::Off {
                (ruling.level, ruling.seq, by_power) = (ruling.if_off, None, true);
            }
        }
        Ok(Finding { ruling, remains, by_power })
    }

    async fn act(
        &self,
        platform: &impl Platform,
        member: &Member,
        finding: Finding,
        term: &mut Term,
    ) -> Result<()> {
        let Finding { ruling: Ruling { level, seq, why, .. }, remains, by_power } = finding;
        let mut dossier = term.dossiers[&member.id].clone();
        term.held_back.remove(&member.id);
        if let Some(deletion) = dossier.deleted.as_mut().filter(|_| !remains.has_work) {
            deletion.settled = true;
            return self.keep(platform, &member.id, dossier, term).await;
        }
        if level <= member.level {
            if member.level == Level::None && self.is_news(member, &why, term) {
                tracing::info!(
                    "Node {} is down, and is left alone: {why}",
                    Text::new(&member.name)
                );
            }
            return Ok(());
        }
        let is_dead = |(id, it): &(&String, &Dossier)| {
            **id != member.id
                && !it.deleted.as_ref().is_some_and(|it| it.settled)
                && it.order.as_ref().is_some_and(|it| it.seq.is_none())
        };
        if by_power && term.dossiers.iter().filter(is_dead).count() >= self.config.max_dead_nodes {
            term.held_back.insert(member.id.clone());
            let message =
                "it is off, and is left alone because controller.max_dead_nodes are marked already";
            if self.is_news(member, message, term) {
                self.warn(platform, member, "TooManyDeadNodes", message).await;
            }
            return Ok(());
        }
        let attachments = if level == Level::Freed { remains.attachments } else { Vec::new() };
        dossier.order = Some(Order { boot: member.boot.clone(), seq, attachments });
        self.keep(platform, &member.id, dossier, term).await?;
        self.set_level(platform, member, level, &why, term).await
    }

    /// Takes our marks off a node that is back.
    async fn lift(&self, platform: &impl Platform, member: &Member, term: &mut Term) -> Result<()> {
        let dossier = &term.dossiers[&member.id];
        // A node that has taken over a stand-in has our marks, and no order of its own.
        let of_name =
            |it: &&Dossier| it.deleted.is_some() && it.name == member.name && it.order.is_some();
        let earlier =
            || term.dossiers.values().find(of_name).filter(|_| member.level > Level::None);
        let order = dossier.order.as_ref().or_else(|| earlier()?.order.as_ref());
        let Some(order) = order.filter(|_| !member.deleted) else { return Ok(()) };
        let rebooted = member.boot != order.boot || member.boot.is_none() && member.up;
        let retracted =
            member.up && order.seq.zip(dossier.fact.as_ref()).is_some_and(|(seq, it)| it.seq > seq);
        if !rebooted && !retracted && !(member.up && member.level < Level::Freed) {
            let message = "it is up in the boot in which it was freed, and may have its volumes mounted: reboot it";
            if member.up && self.is_news(member, message, term) {
                self.warn(platform, member, "AliveAfterFreed", message).await;
            }
            return Ok(());
        }
        if !platform.is_cleared(member, &order.attachments).await? {
            return Ok(());
        }
        let dossier = Dossier { order: None, ..dossier.clone() };
        if member.level > Level::None {
            self.set_level(
                platform,
                member,
                Level::None,
                "it is back, and its old attachments are cleared",
                term,
            )
            .await?;
        }
        self.keep(platform, &member.id, dossier, term).await
    }

    async fn set_level(
        &self,
        platform: &impl Platform,
        member: &Member,
        level: Level,
        why: &str,
        term: &mut Term,
    ) -> Result<()> {
        if !self.dry_run {
            platform.set_level(member, level, why).await?;
        }
        let what = match level {
            Level::None => "back in service",
            Level::ShutDown => "shut down",
            Level::Freed => "out of service, so that its volumes are detached",
        };
        let verb = if self.dry_run { "would be" } else { "is" };
        let message = format!("Node {} {verb} marked {what}: {why}", Text::new(&member.name));
        if self.is_news(member, &message, term) {
            self.metrics.changes.with_label_values(&[level.word()]).inc_by((!self.dry_run).into());
            tracing::info!("{message}");
        }
        Ok(())
    }

    /// Nothing is done on the strength of a dossier before it is stored.
    async fn keep(
        &self,
        platform: &impl Platform,
        id: &str,
        dossier: Dossier,
        term: &mut Term,
    ) -> Result<()> {
        if term.dossiers.get(id) != Some(&dossier) && !self.dry_run {
            platform.store(id, Some(&dossier)).await?;
        }
        term.dossiers.insert(id.to_owned(), dossier);
        Ok(())
    }

    async fn warn(
        &self,
        platform: &impl Platform,
        member: &Member,
        reason: &'static str,
        message: &str,
    ) {
        tracing::error!("Node {}: {message}", Text::new(&member.name));
        if !self.dry_run {
            platform.warn(member, reason, message).await;
        }
    }

    fn is_news(&self, member: &Member, message: &str, term: &mut Term) -> bool {
        term.said.insert(member.id.clone(), message.to_owned()).as_deref() != Some(message)
    }

    /// One node's trouble must not keep the others waiting.
    fn note_error(&self, member: &Member, result: Result<()>, term: &mut Term) {
        let Err(error) = result.map_err(one_line) else { return };
        self.metrics.errors.inc();
        if self.is_news(member, &error, term) {
            tracing::warn!("Node {}: {error}", Text::new(&member.name));
        }
    }
}
