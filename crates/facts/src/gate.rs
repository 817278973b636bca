//! A gate as facts and `--json` show it. Each step of a drain reports through one or more gates.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::claim::Claim;
use crate::text::Text;
use crate::volume::VolumeId;
use crate::words;

words! {
    GateState {
        Waiting = "waiting",
        Passed = "passed",
        /// It cannot pass, and waiting would not help.
        Failed = "failed",
    }
}

/// In JSON it is one string, such as `cordon`, `stop:UNIT` or `volume:ID`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum GateId {
    Cordon,
    Confirm,
    /// What `resume` will not be able to bring back.
    Resume,
    /// The traffic of the machine's own units, before it is known which of them have any.
    UnitTraffic,
    LoadBalancers,
    Agent,
    Publish,
    Leave,
    OnDrained,
    /// This and the next five have the name of a unit, an allocation or a pod.
    Surge(Text),
    Traffic(Text),
    ShutdownDelay(Text),
    Stop(Text),
    Data(Text),
    Replacement(Text),
    Volume(VolumeId),
    Claim(Text),
    /// A name that is newer than this program.
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gate {
    pub name: GateId,
    pub state: GateState,
    /// What it waits for, or how it ended.
    pub detail: String,
}

impl GateId {
    pub fn of_claim(claim: &Claim) -> Self {
        Self::Claim(Text::unescape(&claim.to_string()).unwrap_or_default())
    }

    /// The unit, workload, volume or claim that it is about.
    pub fn subject(&self) -> Option<&Text> {
        self.parts().1
    }

    fn parts(&self) -> (&str, Option<&Text>) {
        match self {
            Self::Cordon => ("cordon", None),
            Self::Confirm => ("confirm", None),
            Self::Resume => ("resume", None),
            Self::UnitTraffic => ("traffic", None),
            Self::LoadBalancers => ("load-balancers", None),
            Self::Agent => ("agent", None),
            Self::Publish => ("publish", None),
            Self::Leave => ("leave", None),
            Self::OnDrained => ("on-drained", None),
            Self::Surge(name) => ("surge", Some(name)),
            Self::Traffic(name) => ("traffic", Some(name)),
            Self::ShutdownDelay(name) => ("shutdown-delay", Some(name)),
            Self::Stop(name) => ("stop", Some(name)),
            Self::Data(name) => ("data", Some(name)),
            Self::Replacement(name) => ("replacement", Some(name)),
            Self::Volume(id) => ("volume", Some(&id.0)),
            Self::Claim(name) => ("claim", Some(name)),
            Self::Other(name) => (name, None),
        }
    }
}

impl From<String> for GateId {
    fn from(name: String) -> Self {
        use GateId::*;
        let known = match name.split_once(':') {
            None => [
                Cordon,
                Confirm,
                Resume,
                UnitTraffic,
                LoadBalancers,
                Agent,
                Publish,
                Leave,
                OnDrained,
            ]
            .into_iter()
            .find(|id| id.parts().0 == name),
            Some((kind, subject)) => Text::unescape(subject).and_then(|subject| {
                let volume = |id: Text| Volume(VolumeId(id));
                let kinds = [Surge, Traffic, ShutdownDelay, Stop, Data, Replacement, volume, Claim];
                kinds.into_iter().map(|id| id(subject.clone())).find(|id| id.parts().0 == kind)
            }),
        };
        known.unwrap_or(Other(name))
    }
}

impl From<GateId> for String {
    fn from(id: GateId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for GateId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            (kind, Some(subject)) => write!(out, "{kind}:{subject}"),
            (kind, None) => out.write_str(kind),
        }
    }
}

impl Gate {
    pub fn is_waiting(&self) -> bool {
        self.state == GateState::Waiting
    }

    /// Whether it is itself a reason for the drain not having finished.
    pub fn blocks(&self) -> bool {
        self.state != GateState::Passed && self.name != GateId::Publish
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.name, self.detail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_back_as_it_was_written() {
        let odd = Text::new(b"a:b\\\xff");
        for id in [GateId::UnitTraffic, GateId::Traffic(odd.clone()), GateId::Volume(VolumeId(odd))]
        {
            assert_eq!(GateId::from(id.to_string()), id);
        }
        assert_eq!(GateId::from("later:web".to_owned()), GateId::Other("later:web".to_owned()));
    }
}
