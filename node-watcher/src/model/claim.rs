//! An orchestrator's name for a volume, and how mount points give it away.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::Text;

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

/// What one of an orchestrator's mount points says.
#[derive(Debug, Default, PartialEq)]
pub struct Sign {
    pub claim: Claim,
    /// The allocation or pod that it is published to.
    pub tenant: Option<Text>,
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

impl Sign {
    /// `root` is the agent's own directory. Anywhere else, a user could mount a look-alike and
    /// have its `gone` go out under a real volume's name.
    pub fn of(point: &Text, root: &Text) -> Option<Self> {
        let below = point.as_path().strip_prefix(root.as_path()).ok()?.to_str()?;
        let some = |name: &str| Some(Text::from(name));
        Some(match below.split('/').collect::<Vec<&str>>()[..] {
            // Some plugins mount deeper than the directory that they are given.
            ["csi", "node" | "monolith", plugin, "staging", namespace, volume, _, ..] => {
                let (volume, namespace, plugin) = (some(volume), some(namespace), some(plugin));
                Self { claim: Claim { volume, namespace, plugin, handle: None }, tenant: None }
            }
            ["csi", "node" | "monolith", plugin, "per-alloc", allocation, volume, _] => Self {
                claim: Claim { volume: some(volume), plugin: some(plugin), ..Claim::default() },
                tenant: some(allocation),
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_staged_and_a_published_mount_make_one_claim() {
        let sign = |path: &str| Sign::of(&path.into(), &"/data/client".into());
        let mut claims = Vec::new();
        for path in ["per-alloc/a1/db[0]/rw-fs", "staging/prod/db[0]/rw-fs/deeper"] {
            sign(&format!("/data/client/csi/node/ebs/{path}")).unwrap().claim.join(&mut claims);
        }
        assert_eq!(claims.iter().map(Claim::to_string).collect::<Vec<_>>(), ["prod/db[0]"]);

        sign("/data/client/csi/node/ebs/staging/test/db[0]/rw-fs").unwrap().claim.join(&mut claims);
        assert_eq!(claims.len(), 2);
        assert_eq!(sign("/home/eve/data/client/csi/node/ebs/staging/prod/db/rw-fs"), None);
        assert_eq!(sign("/data/client/csi/node/ebs/per-alloc/a1/db/rw-fs/inside"), None);
    }
}
