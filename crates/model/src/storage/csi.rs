//! What the path of a mount point tells of an orchestrator's volume.

use facts::claim::Claim;
use facts::text::Text;

/// What one of an orchestrator's mount points says.
#[derive(Debug, Default, PartialEq)]
pub struct CsiMount {
    pub claim: Claim,
    /// The allocation or pod that it is published to.
    pub workload: Option<Text>,
    /// A file of kubelet's with the rest of the claim. Teardown deletes it.
    pub csi_metadata: Option<Text>,
    /// It is where kubelet has staged a filesystem, beside `csi_metadata`.
    pub is_staging: bool,
    /// It may as well be a bind of something that is the host's.
    pub is_subpath: bool,
}

impl CsiMount {
    /// `root` is the agent's own directory. Anywhere else, a user could mount a look-alike and
    /// have its `gone` go out under a real volume's name.
    pub fn of(point: &Text, root: &Text) -> Option<Self> {
        let below = point.as_path().strip_prefix(root.as_path()).ok()?.to_str()?;
        let parts: Vec<&str> = below.split('/').collect();
        let some = |name: &str| Some(Text::from(name));
        let named = |volume: &str| Claim { volume: some(volume), ..Claim::default() };
        let csi_metadata =
            |dirs: &[&str]| Some(root.as_path().join(dirs.join("/")).join("vol_data.json").into());
        let mut csi_mount = Self::default();
        match parts[..] {
            // Some plugins mount deeper than the directory that they are given.
            ["csi", "node" | "monolith", plugin, "staging", namespace, volume, _, ..] => {
                csi_mount.claim =
                    Claim { namespace: some(namespace), plugin: some(plugin), ..named(volume) };
            }
            ["csi", "node" | "monolith", plugin, "per-alloc", allocation, volume, _] => {
                (csi_mount.claim, csi_mount.workload) =
                    (Claim { plugin: some(plugin), ..named(volume) }, some(allocation));
            }
            ["plugins", "kubernetes.io", "csi", _, _, "globalmount", ..] => {
                (csi_mount.csi_metadata, csi_mount.is_staging) = (csi_metadata(&parts[..5]), true)
            }
            ["plugins", "kubernetes.io", "csi", "volumeDevices", ref rest @ ..] => {
                let (volume, pod) = match rest {
                    ["publish", volume, pod] | [volume, "dev", pod] => (volume, some(pod)),
                    ["staging", volume, ..] => (volume, None),
                    _ => return None,
                };
                (csi_mount.claim, csi_mount.workload) = (named(volume), pod);
                csi_mount.csi_metadata = csi_metadata(&[&parts[..4], &[volume, "data"]].concat());
            }
            ["pods", pod, "volumes", "kubernetes.io~csi", volume, "mount"] => {
                (csi_mount.claim, csi_mount.workload, csi_mount.csi_metadata) =
                    (named(volume), some(pod), csi_metadata(&parts[..5]));
            }
            [
                "pods",
                pod,
                "volumes",
                "kubernetes.io~nfs" | "kubernetes.io~iscsi" | "kubernetes.io~fc",
                volume,
            ] => {
                (csi_mount.claim, csi_mount.workload) = (named(volume), some(pod));
            }
            ["plugins", "kubernetes.io", "iscsi" | "fc", _, ..] => {}
            ["pods", pod, "volume-subpaths", _, _, _] => {
                (csi_mount.workload, csi_mount.is_subpath) = (some(pod), true)
            }
            _ => return None,
        }
        Some(csi_mount)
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
        let csi_mount = |path: &str| CsiMount::of(&Text::new(format!("/k/{path}")), &"/k".into());
        for (path, pod, dir) in cases {
            let CsiMount { workload, csi_metadata, .. } = csi_mount(&path).unwrap();
            assert_eq!(workload.unwrap_or_default().as_str(), pod);
            assert_eq!(csi_metadata.unwrap().as_str(), format!("/k/{dir}/vol_data.json"));
        }
        assert!(csi_mount("pods/u/volume-subpaths/pv/app/0").unwrap().is_subpath);
        assert_eq!(csi_mount("pods/u/volumes/kubernetes.io~local-volume/pv"), None);
    }

    #[test]
    fn a_staged_and_a_published_mount_make_one_claim() {
        let csi_mount = |path: &str| CsiMount::of(&path.into(), &"/data/client".into());
        let mut claims = Vec::new();
        for path in ["per-alloc/a1/db[0]/rw-fs", "staging/prod/db[0]/rw-fs/deeper"] {
            csi_mount(&format!("/data/client/csi/node/ebs/{path}"))
                .unwrap()
                .claim
                .join(&mut claims);
        }
        assert_eq!(claims.iter().map(Claim::to_string).collect::<Vec<_>>(), ["prod/db[0]"]);

        csi_mount("/data/client/csi/node/ebs/staging/test/db[0]/rw-fs")
            .unwrap()
            .claim
            .join(&mut claims);
        assert_eq!(claims.len(), 2);
        assert_eq!(csi_mount("/home/eve/data/client/csi/node/ebs/staging/prod/db/rw-fs"), None);
        assert_eq!(csi_mount("/data/client/csi/node/ebs/per-alloc/a1/db/rw-fs/inside"), None);
    }
}
