//! What the controller asks of a silent node's daemon, through the cluster, and what that answers.

use std::time::Duration;

use anyhow::Result;
use facts::words;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    /// The node's boot and last heartbeat. The request is void once there has been another of either.
    pub boot: String,
    pub heartbeat: String,
    /// With a deadline, the node is to be evacuated. Without, the daemon only answers.
    pub evacuate_within: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// That of the request.
    pub id: String,
    pub state: DaemonState,
}

words! {
    DaemonState {
        /// It would evacuate the node if it were asked to.
        Ready = "ready",
        /// It is evacuating the node, or has done so.
        Evacuating = "evacuating",
        ShuttingDown = "shutting-down",
        /// An operator has had the node drained in place, which stops its agent on purpose.
        DrainedInPlace = "drained-in-place",
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    message: T,
}

pub fn encode(message: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(&Versioned { version: FORMAT, message })?)
}

/// None if it cannot be read, or is of a newer format.
pub fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    let Versioned { version, message } = serde_json::from_str(text).ok()?;
    (version == FORMAT).then_some(message)
}
