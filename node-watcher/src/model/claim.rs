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
    /// A file of kubelet's with the rest of the claim. Teardown deletes it.
    pub papers: Option<Text>,
    /// It may as well be a bind of something that is the host's.
    pub is_subpath: bool,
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
        let parts: Vec<&str> = below.split('/').collect();
        let some = |name: &str| Some(Text::from(name));
        let named = |volume: &str| Claim { volume: some(volume), ..Claim::default() };
        let papers =
            |dirs: &[&str]| Some(root.as_path().join(dirs.join("/")).join("vol_data.json").into());
        let mut sign = Self::default();
        match parts[..] {
            // Some plugins mount deeper than the directory that they are given.
            ["csi", "node" | "monolith", plugin, "staging", namespace, volume, _, ..] => {
                sign.claim =
                    Claim { namespace: some(namespace), plugin: some(plugin), ..named(volume) };
            }
            ["csi", "node" | "monolith", plugin, "per-alloc", allocation, volume, _] => {
                (sign.claim, sign.tenant) =
                    (Claim { plugin: some(plugin), ..named(volume) }, some(allocation));
            }
            ["plugins", "kubernetes.io", "csi", _, _, "globalmount", ..] => {
                sign.papers = papers(&parts[..5])
            }
            ["plugins", "kubernetes.io", "csi", "volumeDevices", ref rest @ ..] => {
                let (volume, pod) = match rest {
                    ["publish", volume, pod] | [volume, "dev", pod] => (volume, some(pod)),
                    ["staging", volume, ..] => (volume, None),
                    _ => return None,
                };
                (sign.claim, sign.tenant) = (named(volume), pod);
                sign.papers = papers(&[&parts[..4], &[volume, "data"]].concat());
            }
            ["pods", pod, "volumes", "kubernetes.io~csi", volume, "mount"] => {
                (sign.claim, sign.tenant, sign.papers) =
                    (named(volume), some(pod), papers(&parts[..5]));
            }
            [
                "pods",
                pod,
                "volumes",
                "kubernetes.io~nfs" | "kubernetes.io~iscsi" | "kubernetes.io~fc",
                volume,
            ] => {
                (sign.claim, sign.tenant) = (named(volume), some(pod));
            }
            ["plugins", "kubernetes.io", "iscsi" | "fc", _, ..] => {}
            ["pods", pod, "volume-subpaths", _, _, _] => {
                (sign.tenant, sign.is_subpath) = (some(pod), true)
            }
            _ => return None,
        }
        Some(sign)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubelets_paths_lead_to_the_pod_and_to_the_file_with_the_handle() {
        let csi = "plugins/kubernetes.io/csi";
        let cases = [
            (format!("{csi}/ebs/9f/globalmount/deeper"), "", format!("{csi}/ebs/9f")),
            (
                "pods/u/volumes/kubernetes.io~csi/pv/mount".into(),
                "u",
                "pods/u/volumes/kubernetes.io~csi/pv".into(),
            ),
            (
                format!("{csi}/volumeDevices/publish/pv/u"),
                "u",
                format!("{csi}/volumeDevices/pv/data"),
            ),
            (format!("{csi}/volumeDevices/pv/dev/u"), "u", format!("{csi}/volumeDevices/pv/data")),
        ];
        let sign = |path: &str| Sign::of(&Text::new(format!("/k/{path}")), &"/k".into());
        for (path, pod, dir) in cases {
            let Sign { tenant, papers, .. } = sign(&path).unwrap();
            assert_eq!(tenant.unwrap_or_default().as_str(), pod);
            assert_eq!(papers.unwrap().as_str(), format!("/k/{dir}/vol_data.json"));
        }
        assert!(sign("pods/u/volume-subpaths/pv/app/0").unwrap().is_subpath);
        assert_eq!(sign("pods/u/volumes/kubernetes.io~local-volume/pv"), None);
    }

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
