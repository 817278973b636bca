//! Why the model does not do what an operator asks.

use facts::text::Text;
use facts::volume::VolumeId;

use crate::settings::OrchestratorKind;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the daemon only observes, so it changes nothing; try `drain --dry-run`, or run `node-watcher doctor` to see how to leave observe mode"
    )]
    Observing,
    #[error("no drain is under way")]
    NoDrain,
    #[error("a shutdown is under way, and logind offers no way to call it off")]
    ShuttingDown,
    #[error("only the external orchestrator confirms; this node's is {0}")]
    NotExternal(OrchestratorKind),
    #[error("this node's orchestrator is {0}, so there is no cluster to leave")]
    NoCluster(OrchestratorKind),
    #[error("the last drain is just ending; try again in a moment")]
    Ending,
    #[error("{0} is not a volume that the daemon manages")]
    NotManaged(VolumeId),
    #[error("other volumes are mounted inside it: {0}")]
    Nested(String),
    #[error(
        "{0} was mounted by the orchestrator; stop the pod or allocation that uses it, and the orchestrator unmounts it"
    )]
    Orchestrated(Text),
    #[error("the whole node is drained or being drained; `resume` undoes that")]
    NodeDrained,
    #[error("{0} is being taken out or put back; try again when that has ended")]
    Busy(Text),
    #[error("no `drain --volume` has taken {0} out")]
    NotTakenOut(Text),
}
