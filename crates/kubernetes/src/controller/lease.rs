//! Leader election by Lease. Expiry is judged by our own clock, from when the Lease last changed.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::time::Instant;

use crate::client::{ask, code_of};

const NAME: &str = "node-watcher-controller";
const LEASE_DURATION: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Election {
    /// The Lease's version, and when it was first seen.
    seen: Option<(Option<String>, Instant)>,
    won: bool,
}

impl Election {
    pub fn is_won(&self) -> bool {
        self.won
    }

    pub async fn run(&mut self, leases: &Api<Lease>, candidate: &str) -> Result<bool> {
        self.won = false;
        let found = ask(leases.get_opt(NAME)).await?;
        let mut lease = found.clone().unwrap_or_default();
        let version = lease.resource_version();
        let same = self.seen.take().filter(|(seen, _)| *seen == version);
        let (_, since) = self.seen.insert(same.unwrap_or((version, Instant::now())));
        let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref());
        if holder.is_some_and(|holder| holder != candidate) && since.elapsed() < LEASE_DURATION {
            return Ok(false);
        }
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        lease.metadata.name = Some(NAME.to_owned());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(candidate.to_owned()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            renew_time: Some(serde_json::from_value(now.into())?),
            ..LeaseSpec::default()
        });
        let written = match found {
            Some(_) => ask(leases.replace(NAME, &PostParams::default(), &lease)).await,
            None => ask(leases.create(&PostParams::default(), &lease)).await,
        };
        self.won = match written {
            Err(error) if code_of(&error) == Some(409) => false,
            other => other.map(|_| true)?,
        };
        Ok(self.won)
    }
}
