//! Start before stop: one more instance is brought up on another node before a workload stops.

use crate::cluster::Replacement;

/// What the orchestrator says of one workload's surge. Each text is a whole clause.
#[derive(Clone, Debug, PartialEq)]
pub enum Surge {
    /// There is none, or none any more: the count is as it was.
    None,
    /// It must not run twice, or the cluster does not allow it. It is drained like any other.
    Impossible(String),
    /// The scheduler has said beforehand that the new instance would not fit.
    NoRoom(String),
    /// The state of the new instance.
    UnderWay(Replacement),
    /// The old instance has been told to stop, and the count has yet to go back.
    Returning(String),
}

/// Reads a workload's own setting. Returns what is wrong with it, if it is neither yes nor no.
pub fn setting(given: Option<&String>) -> Result<Option<bool>, String> {
    let Some(given) = given else { return Ok(None) };
    match given.trim().to_lowercase().as_str() {
        "true" => Ok(Some(true)),
        "false" => Ok(Some(false)),
        _ => Err(format!("{:?} is neither \"true\" nor \"false\"", facts::text::Text::new(given))),
    }
}
