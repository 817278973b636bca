//! The `resume` gate, by which a commanded drain says beforehand what cannot be undone.

use std::collections::BTreeSet;
use std::fmt;

use facts::gate::GateState;
use facts::text::{Text, listed};

use super::explain::Explain;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    /// These four have a mount point.
    Fuse(Text),
    Secret(Text),
    Device(Text),
    Tmpfs(Text),
    Mapping(Text),
    Unit(Text),
}

impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fuse(point) => write!(
                out,
                "`resume` cannot mount {point} again, since no unit or fstab entry starts its FUSE server"
            ),
            Self::Secret(point) => write!(
                out,
                "`resume` cannot mount {point} again, since no unit or fstab entry has its credentials"
            ),
            Self::Device(point) => write!(
                out,
                "`resume` cannot mount {point} again, since no lasting unit connects its device"
            ),
            Self::Tmpfs(point) => write!(out, "the tmpfs at {point} comes back empty"),
            Self::Mapping(name) => write!(out, "`resume` cannot open {name} again"),
            Self::Unit(name) => {
                write!(out, "`resume` cannot start {name} again, since it is transient")
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Losses(pub BTreeSet<Loss>);

impl Explain for Losses {
    fn state(&self) -> GateState {
        GateState::Passed
    }
}

impl fmt::Display for Losses {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&listed(&self.0))
    }
}
