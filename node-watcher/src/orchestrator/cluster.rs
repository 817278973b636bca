//! The one interface to Nomad and Kubernetes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::{broadcast, mpsc, watch};

use super::kubernetes::Kubernetes;
use super::nomad::Nomad;
use crate::config::Config;
use crate::doctor::Finding;
use crate::facts::Record;
use crate::model::cluster::{Eviction, Focus, Forecast, News, Standing, View};
use crate::model::event::Event;
use crate::model::roll::{Mail, Report};
use crate::model::settings::OrchestratorKind;
use crate::model::traffic::{Care, Target, Withdrawal};
use crate::text::{Text, one_line};

#[derive(Clone)]
pub enum Cluster {
    Nomad(Arc<Nomad>),
    Kubernetes(Arc<Kubernetes>),
}

/// Passes on what a watch has found, unless it is nothing new.
pub struct Reporter {
    news: mpsc::Sender<News>,
    last: Option<View>,
}

/// Ends a watch that has not failed.
#[derive(Debug, thiserror::Error)]
#[error("the watch begins again")]
pub struct StartOver;

impl Reporter {
    pub async fn tell(&mut self, news: News) {
        match &news {
            News::View(view) if self.last.as_ref() == Some(view) => return,
            News::View(view) => self.last = Some(View::clone(view)),
            News::Silent(_) => self.last = None,
            News::Root(_) => {}
        }
        let _ = self.news.send(news).await;
    }
}

impl Cluster {
    pub fn new(config: &Config, boot_id: &str) -> Option<Self> {
        match config.orchestrator? {
            OrchestratorKind::Standalone | OrchestratorKind::External => None,
            OrchestratorKind::Kubernetes => Some(Self::Kubernetes(Arc::new(Kubernetes::new(
                config.kubernetes.clone(),
                boot_id,
            )))),
            OrchestratorKind::Nomad => Some(Self::Nomad(Arc::new(Nomad::new(
                config.nomad.clone(),
                &config.state_dir,
                boot_id,
            )))),
        }
    }

    /// Keeps the model informed, and begins afresh after each failure and each change of focus.
    pub async fn follow(self, mut focus: watch::Receiver<Focus>, news: mpsc::Sender<News>) {
        let mut reporter = Reporter { news, last: None };
        let mut failures = 0;
        loop {
            let now = focus.borrow_and_update().clone();
            let session = async {
                let Err(error) = match &self {
                    Self::Nomad(nomad) => nomad.watch(&now, &mut reporter).await,
                    Self::Kubernetes(kubernetes) => kubernetes.watch(&now, &mut reporter).await,
                };
                if !error.is::<StartOver>() {
                    failures = if reporter.last.is_some() { 0 } else { failures + 1 };
                    reporter.tell(News::Silent(one_line(error))).await;
                    let longest = if now.draining { 2 } else { 6 };
                    tokio::time::sleep(Duration::from_millis(250 << failures.min(longest))).await;
                }
            };
            tokio::select! {
                () = session => {}
                changed = focus.changed() => if changed.is_err() { return },
            }
        }
    }

    pub async fn cordon(&self) -> Result<()> {
        match self {
            Self::Nomad(nomad) => nomad.cordon().await,
            Self::Kubernetes(kubernetes) => kubernetes.cordon().await,
        }
    }

    pub async fn uncordon(&self, only_forget: bool) -> Result<()> {
        match self {
            Self::Nomad(nomad) => nomad.uncordon(only_forget).await,
            Self::Kubernetes(kubernetes) => kubernetes.uncordon(only_forget).await,
        }
    }

    pub async fn evict(
        &self,
        tenant: &Text,
        name: &Text,
        force: bool,
        needs_room: bool,
    ) -> Result<Eviction> {
        match self {
            Self::Nomad(nomad) => nomad.evict(tenant.as_str(), force, needs_room).await,
            Self::Kubernetes(kubernetes) => {
                kubernetes.evict(tenant.as_str(), name.as_str(), force).await
            }
        }
    }

    /// Why a tenant's traffic may not be withdrawn now.
    pub async fn objection(&self, target: &Target, care: Care) -> Result<Option<Withdrawal>> {
        match self {
            _ if !care.budget => Ok(None),
            Self::Nomad(nomad) => nomad.objection(target.id.as_str(), care).await,
            Self::Kubernetes(kubernetes) => kubernetes.objection(target, care).await,
        }
    }

    /// Keeps other nodes from counting on a tenant whose traffic is leaving.
    pub async fn keep_turn(&self, tenant: &Text) {
        if let Self::Nomad(nomad) = self {
            nomad.keep_turn(tenant.as_str()).await;
        }
    }

    /// Passes on this node's order and report, whenever either may have changed.
    pub async fn follow_mail(&self, post: watch::Sender<Option<Mail>>) -> Result<Infallible> {
        let deliver = |mail: Mail| {
            if post.borrow().as_ref() != Some(&mail) {
                post.send_replace(Some(mail));
            }
        };
        match self {
            Self::Nomad(nomad) => nomad.follow_mail(deliver).await,
            Self::Kubernetes(kubernetes) => kubernetes.follow_mail(deliver).await,
        }
    }

    pub async fn report(&self, report: &Report) -> Result<()> {
        match self {
            Self::Nomad(nomad) => nomad.report(report).await,
            Self::Kubernetes(kubernetes) => kubernetes.report(report).await,
        }
    }

    pub fn nomad(&self) -> Result<&Nomad> {
        let Self::Nomad(nomad) = self else { bail!("only Nomad can do that") };
        Ok(nomad)
    }

    pub fn kubernetes(&self) -> Result<&Kubernetes> {
        let Self::Kubernetes(kubernetes) = self else { bail!("only Kubernetes can do that") };
        Ok(kubernetes)
    }

    pub async fn forecast(&self) -> Result<Forecast> {
        match self {
            Self::Nomad(nomad) => nomad.forecast().await,
            Self::Kubernetes(kubernetes) => kubernetes.forecast().await,
        }
    }

    /// Tries what a drain would do, in ways that change nothing.
    pub async fn examine(&self) -> Vec<Finding> {
        match self {
            Self::Nomad(nomad) => nomad.examine().await,
            Self::Kubernetes(kubernetes) => kubernetes.examine().await,
        }
    }

    /// `facts` are the latest ones, the newest last.
    pub async fn publish(&self, facts: &[Record], standing: &Standing) -> Result<()> {
        match self {
            Self::Nomad(nomad) => nomad.publish(facts).await,
            Self::Kubernetes(kubernetes) => kubernetes.publish(facts, standing).await,
        }
    }

    /// Passes the daemon's events on to a cluster that has a place for them.
    pub async fn relay(self, events: broadcast::Receiver<Arc<Event>>) {
        if let Self::Kubernetes(kubernetes) = self {
            kubernetes.relay(events).await;
        }
    }

    pub async fn leave(&self, stop_agent: impl Future<Output = Result<()>>) -> Result<()> {
        match self {
            Self::Nomad(nomad) => nomad.leave(stop_agent).await,
            Self::Kubernetes(kubernetes) => kubernetes.leave(stop_agent).await,
        }
    }

    /// Whether facts get to the cluster only through the agent on this node.
    pub fn needs_agent(&self) -> bool {
        matches!(self, Self::Nomad(_))
    }
}
