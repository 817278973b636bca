//! One volume's mounts in a reading of the table, and what they say of its orchestrator.

use facts::text::Text;

use super::csi::CsiMount;
use super::mounts::{Mount, Storage};
use super::selection::Selection;
use super::volume::Volume;

pub struct Found {
    pub storage: Storage,
    pub points: Vec<Text>,
    pub csi_mounts: Vec<CsiMount>,
}

impl Found {
    pub fn mounted(storage: Storage, mounts: &[&Mount], selection: &Selection) -> Self {
        let csi_mount = |mount: &&Mount| selection.csi_mount(&mount.point);
        // A plugin that binds a directory of the host's has not made that filesystem its own.
        let whole = mounts.iter().filter(|it| it.root.as_bytes() == b"/").chain(mounts.first());
        let is_theirs = whole.filter_map(csi_mount).any(|csi_mount| !csi_mount.is_subpath);
        Self {
            storage,
            points: mounts.iter().map(|mount| mount.point.clone()).collect(),
            csi_mounts: mounts.iter().filter_map(csi_mount).filter(|_| is_theirs).collect(),
        }
    }

    /// A raw volume counts as mounted wherever its orchestrator has bound its node.
    pub fn bind(found: &mut Vec<Self>, point: Text, storage: Storage, selection: &Selection) {
        let Some(csi_mount) = selection.csi_mount(&point) else { return };
        match found.iter_mut().find(|it| it.storage.id == storage.id) {
            Some(known) => {
                known.points.push(point);
                known.csi_mounts.push(csi_mount);
            }
            None => found.push(Self { storage, points: vec![point], csi_mounts: vec![csi_mount] }),
        }
    }
}

impl Volume {
    /// A volume stays its orchestrator's while any mount of it is left: that mount may be a leak.
    pub(crate) fn take_csi_mounts(
        &mut self,
        csi_mounts: Vec<CsiMount>,
        leads: bool,
        before: Option<&Self>,
    ) {
        // Unless the host had mounted it first, as it may an NFS export.
        self.is_hosts = !leads && before.is_none_or(|before| before.is_hosts);
        let before = before.filter(|_| !(self.is_hosts && csi_mounts.is_empty()));
        self.orchestrated = !csi_mounts.is_empty() || before.is_some_and(|it| it.orchestrated);
        self.workloads =
            csi_mounts.iter().filter_map(|csi_mount| csi_mount.workload.clone()).collect();
        self.csi_metadata =
            csi_mounts.iter().filter_map(|csi_mount| csi_mount.csi_metadata.clone()).collect();
        let staging = csi_mounts.iter().find(|csi_mount| csi_mount.is_staging);
        self.staging_metadata = staging.and_then(|it| it.csi_metadata.clone());
        if let Some(before) = before {
            self.csi_metadata_read =
                before.csi_metadata_read && self.csi_metadata.is_subset(&before.csi_metadata);
            (self.claims, self.attachment_state) = (before.claims.clone(), before.attachment_state);
            if self.workloads.is_empty() {
                self.workloads.clone_from(&before.workloads);
            }
        }
        csi_mounts.into_iter().for_each(|csi_mount| csi_mount.claim.join(&mut self.claims));
    }
}
