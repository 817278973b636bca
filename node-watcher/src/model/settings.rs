//! The part of the configuration that the model acts on.

use std::time::Duration;

use super::role::Selection;
use super::word::words;
use crate::text::Text;

words! {
    Mode {
        Enforce = "enforce",
        /// Hold nothing, change nothing, report what would have been done.
        Observe = "observe",
    }
}

words! {
    OrchestratorKind {
        Standalone = "standalone",
        External = "external",
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub mode: Mode,
    pub orchestrator: OrchestratorKind,
    pub deadline: Duration,
    pub selection: Selection,
    /// The units to stop. None means "those that use the volumes".
    pub units: Option<Vec<Text>>,
}
