//! Runs proofs, each in a worker of its own. One scan of /proc then names the holders of all the
//! volumes that they have found held.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use facts::verdict::{HoldKind, Holder, Verdict};
use model::storage::inspection::{Judgement, Subject};
use tokio::sync::{Mutex, oneshot};

use crate::ebpf::KernelReader;
use crate::inspect::Proved;
use crate::worker::{Job, Workers};

/// The verdict on a fenced volume takes an authorising fact back, so it waits only this long for names.
const FENCED_SCAN: Duration = Duration::from_secs(5);

type Waiting = Vec<(Subject, oneshot::Sender<Vec<Holder>>)>;

#[derive(Clone, Default)]
pub struct Proofs {
    waiting: Arc<Mutex<Waiting>>,
    /// Held during a scan. Those that are found held meanwhile share the next one.
    scanning: Arc<Mutex<()>>,
}

impl Proofs {
    pub async fn prove(
        &self,
        workers: &Workers,
        subject: Subject,
        reader: Option<KernelReader>,
        fence: bool,
    ) -> Result<Judgement> {
        let job = Job::Prove { subject: Box::new(subject.clone()), reader, fence };
        let Proved { mut judgement, lacks_holders, has_own_fence } = workers.run(job).await?;
        if lacks_holders {
            let storage = judgement.storage.clone().unwrap_or(subject.storage.clone());
            let patience = if subject.fence.is_some() { FENCED_SCAN } else { Duration::MAX };
            let scan = self.holders(workers, Subject { storage, ..subject }, reader);
            let mut holders = tokio::time::timeout(patience, scan).await.unwrap_or_default();
            holders.retain(|holder| !has_own_fence || holder.how != HoldKind::Fence);
            judgement.verdict = Verdict::Held { holders };
        }
        Ok(judgement)
    }

    /// That it is held is certain already, so a scan that fails only leaves the holders unnamed.
    async fn holders(
        &self,
        workers: &Workers,
        subject: Subject,
        reader: Option<KernelReader>,
    ) -> Vec<Holder> {
        let (answer, answered) = oneshot::channel();
        self.waiting.lock().await.push((subject, answer));
        // A task of its own, because the others must not lose their scan if this proof is cancelled.
        let (proofs, workers) = (self.clone(), workers.clone());
        tokio::spawn(async move {
            let _scanning = proofs.scanning.lock().await;
            let mut waiting = std::mem::take(&mut *proofs.waiting.lock().await);
            waiting.retain(|(_, answer)| !answer.is_closed());
            if waiting.is_empty() {
                return;
            }
            let (subjects, answers): (Vec<Subject>, Vec<_>) = waiting.into_iter().unzip();
            let found: Result<Vec<Vec<Holder>>> = workers.run(Job::Holders(subjects, reader)).await;
            for (answer, holders) in answers.into_iter().zip(found.unwrap_or_default()) {
                let _ = answer.send(holders);
            }
        });
        answered.await.unwrap_or_default()
    }
}
