//! What systemd says of a unit.

use facts::process::Pid;
use facts::text::Text;

#[derive(Clone, Debug, Default)]
pub struct Description {
    pub is_active: bool,
    pub is_starting: bool,
    pub is_transient: bool,
    /// A file or fstab defines it, as opposed to systemd having noticed a mount.
    pub is_defined: bool,
    /// A plain shutdown stops it.
    pub conflicts_with_shutdown: bool,
    /// It has run, and has no process left.
    pub has_exited: bool,
    pub before: Vec<Text>,
    pub triggered_by: Vec<Text>,
    /// The units that systemd stops along with it, active or not.
    pub dependents: Vec<Text>,
}

#[derive(Clone, Debug, Default)]
pub struct Service {
    pub main: Option<Pid>,
    pub start_commands: Vec<Vec<Text>>,
    pub stop_commands: Vec<Vec<Text>>,
    pub directory: Text,
    /// Its last stop outlasted its timeout, so that systemd killed it.
    pub has_timed_out: bool,
}

impl Description {
    /// Sets what follows from `ActiveState`.
    pub(super) fn in_state(self, state: &str) -> Self {
        Self {
            is_active: state != "inactive" && state != "failed",
            is_starting: state == "activating",
            ..self
        }
    }
}
