//! Withdraws the extra instance of a surge. It runs on another node, so the evidence is not its
//! sockets but the requests that HAProxy counts.

use std::collections::BTreeSet;
use std::time::Duration;

use async_trait::async_trait;
use facts::text::Text;
use fleet::surge::Withdrawer;
use model::traffic::{Target, Withdrawal, WithdrawalOptions};
use tokio::time::{Instant, sleep, timeout};

use super::Balancers;

const PAUSE: Duration = Duration::from_millis(500);

#[async_trait]
impl Withdrawer for Balancers {
    async fn withdraw(&self, target: &Target) {
        self.remote.lock().await.insert(target.id.clone());
        let policy = &target.exposure.policy;
        let limit = policy.timeout.unwrap_or(self.config.timeout);
        let give_up = Instant::now() + limit;
        let from = loop {
            let last = Instant::now() < give_up;
            let options = WithdrawalOptions { last, surged: true, ..WithdrawalOptions::default() };
            match Balancers::withdraw(self, target, BTreeSet::new(), options, None).await {
                Ok(Withdrawal::Last(_)) if last => sleep(PAUSE).await,
                Ok(Withdrawal::Made { from, .. }) => break from,
                _ => return,
            }
        };
        if from.is_empty() {
            return;
        }
        let until_quiet = async {
            sleep(policy.quiet.unwrap_or(self.config.quiet)).await;
            while self.keep_out(&target.id).await > 0 {
                sleep(PAUSE).await;
            }
        };
        let _ = timeout(limit, until_quiet).await;
    }

    async fn release(&self, id: &Text, has_stopped: bool) {
        // What cannot be handed back now stays in the ledger, and is put back like any other entry.
        if has_stopped {
            let _ = self.hand_back(id).await;
        }
        self.remote.lock().await.remove(id);
    }
}
