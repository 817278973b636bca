//! Why a drain began, and how it ended.

use crate::words;
use serde::{Deserialize, Serialize};
use std::fmt;

words! {
    ShutdownKind {
        Poweroff = "poweroff",
        Reboot = "reboot",
        Halt = "halt",
        Kexec = "kexec",
        SoftReboot = "soft-reboot",
        Unknown = "unknown",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "trigger", content = "shutdown", rename_all = "lowercase")]
pub enum Trigger {
    Command,
    Shutdown(ShutdownKind),
}

words! {
    /// A drain that is no shutdown, and yet goes on as one does.
    DrainMode {
        /// The machine is about to be taken away.
        Terminating = "terminating",
        /// Stop everything here, and move nothing.
        InPlace = "in-place",
    }
}

words! {
    Outcome {
        /// Every gate passed.
        Drained = "drained",
        /// Nothing was left to wait for, but some gate had failed.
        Incomplete = "incomplete",
        Deadline = "deadline",
        /// A commanded drain stopped short, and left the rest running.
        Aborted = "aborted",
        Bypassed = "bypassed",
        Observed = "observed",
        /// The machine went down without the daemon being able to delay it.
        Unheld = "unheld",
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command => write!(out, "drain"),
            Self::Shutdown(ShutdownKind::Unknown) => write!(out, "shutdown"),
            Self::Shutdown(kind) => kind.fmt(out),
        }
    }
}
