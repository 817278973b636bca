//! A gate as facts and `--json` show it.

use crate::words;
use serde::{Deserialize, Serialize};
use std::fmt;

words! {
    GateState {
        Waiting = "waiting",
        Passed = "passed",
        /// It cannot pass, and waiting would not help.
        Failed = "failed",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gate {
    /// Such as `cordon`, `stop:UNIT`, `volume:ID` or `publish`.
    pub name: String,
    pub state: GateState,
    /// What it waits for, or how it ended.
    pub detail: String,
}

impl Gate {
    pub fn new(name: impl Into<String>, (state, detail): (GateState, String)) -> Self {
        Self { name: name.into(), state, detail }
    }

    pub fn is_waiting(&self) -> bool {
        self.state == GateState::Waiting
    }

    /// Whether it is itself a reason for the drain not having finished.
    pub fn blocks(&self) -> bool {
        self.state != GateState::Passed && self.name != PUBLISH
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.name, self.detail)
    }
}

pub const PUBLISH: &str = "publish";
