//! What a drain had to force.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::Text;
use crate::words;

words! {
    How {
        /// It got SIGKILL, from the daemon or from its owner at the end of its stop timeout.
        Killed = "killed",
        /// It was stopped although a disruption budget, or its job, could not spare it.
        BudgetOverridden = "budget-overridden",
        HookSkipped = "hook-skipped",
        /// It was stopped before its requests had ended.
        TrafficCut = "traffic-cut",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Forced {
    pub subject: Text,
    pub how: How,
}

impl fmt::Display for Forced {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({})", self.subject, self.how)
    }
}
