//! An orchestrator's name for a volume.

use crate::text::Text;
use serde::{Deserialize, Serialize};
use std::fmt;

/// What is not known is left out: each source knows only some of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Claim {
    /// Nomad's volume id, or the name of a PersistentVolume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Text>,
    /// The storage system's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handle: Option<Text>,
}

impl Claim {
    /// Whether the two agree on a name, and disagree on nothing.
    pub fn is(&self, other: &Self) -> bool {
        let compare = |a: &Option<Text>, b: &Option<Text>| Some(a.as_ref()? == b.as_ref()?);
        let names = [compare(&self.volume, &other.volume), compare(&self.handle, &other.handle)];
        let scopes =
            [compare(&self.namespace, &other.namespace), compare(&self.plugin, &other.plugin)];
        names.contains(&Some(true)) && !names.iter().chain(&scopes).any(|it| *it == Some(false))
    }

    pub fn is_called(&self, name: &Text) -> bool {
        [&self.volume, &self.handle].iter().any(|it| it.as_ref() == Some(name))
    }

    /// Adds it to a list, as one entry with all that are the same claim.
    pub fn join(mut self, claims: &mut Vec<Self>) {
        if self.volume.is_none() && self.handle.is_none() {
            return;
        }
        while let Some(at) = claims.iter().position(|it| it.is(&self)) {
            let Self { volume, namespace, plugin, handle } = claims.remove(at);
            self = Self {
                volume: self.volume.or(volume),
                namespace: self.namespace.or(namespace),
                plugin: self.plugin.or(plugin),
                handle: self.handle.or(handle),
            };
        }
        claims.push(self);
        claims.sort();
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(namespace) = self.namespace.as_ref().filter(|it| it.as_str() != "default") {
            write!(out, "{namespace}/")?;
        }
        self.volume.iter().chain(&self.handle).take(1).try_for_each(|name| name.fmt(out))
    }
}
