//! What every kind of reason provides.

use std::fmt;

use facts::gate::GateState;
use facts::process::Pid;
use facts::text::Text;

use crate::process::Process;

pub trait Explain: fmt::Display {
    fn state(&self) -> GateState;

    /// Whether it only waits for another gate, so that a timeline counts the time there.
    fn is_queued(&self) -> bool {
        false
    }
}

/// Displays as `name[pid]`.
#[derive(Clone, Debug)]
pub struct ProcessName(Text, Pid);

impl From<&Process> for ProcessName {
    fn from(process: &Process) -> Self {
        Self(process.name.clone(), process.pid)
    }
}

impl fmt::Display for ProcessName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}[{}]", self.0, self.1)
    }
}
