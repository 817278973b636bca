//! One volume's mounts in a reading of the table, and what they say of its orchestrator.

use super::claim::Sign;
use super::role::Selection;
use super::storage::{Mount, Storage};
use super::volume::Volume;
use crate::text::Text;

pub struct Found {
    pub storage: Storage,
    pub points: Vec<Text>,
    pub signs: Vec<Sign>,
}

impl Found {
    pub fn mounted(storage: Storage, mounts: &[&Mount], selection: &Selection) -> Self {
        let sign = |mount: &&Mount| selection.sign(&mount.point);
        // A plugin that binds a directory of the host's has not made that filesystem its own.
        let whole = mounts.iter().filter(|it| it.root.as_bytes() == b"/").chain(mounts.first());
        let is_theirs = whole.filter_map(sign).any(|sign| !sign.is_subpath);
        Self {
            storage,
            points: mounts.iter().map(|mount| mount.point.clone()).collect(),
            signs: mounts.iter().filter_map(sign).filter(|_| is_theirs).collect(),
        }
    }

    /// A raw volume counts as mounted wherever its orchestrator has bound its node.
    pub fn bind(found: &mut Vec<Self>, point: Text, storage: Storage, selection: &Selection) {
        let Some(sign) = selection.sign(&point) else { return };
        match found.iter_mut().find(|it| it.storage.id == storage.id) {
            Some(known) => {
                known.points.push(point);
                known.signs.push(sign);
            }
            None => found.push(Self { storage, points: vec![point], signs: vec![sign] }),
        }
    }
}

impl Volume {
    /// A volume stays its orchestrator's while any mount of it is left: that mount may be a leak.
    pub(super) fn take_signs(&mut self, signs: Vec<Sign>, leads: bool, before: Option<&Self>) {
        // Unless the host had mounted it first, as it may an NFS export.
        self.is_hosts = !leads && before.is_none_or(|before| before.is_hosts);
        let before = before.filter(|_| !(self.is_hosts && signs.is_empty()));
        self.orchestrated = !signs.is_empty() || before.is_some_and(|it| it.orchestrated);
        self.tenants = signs.iter().filter_map(|sign| sign.tenant.clone()).collect();
        self.papers = signs.iter().filter_map(|sign| sign.papers.clone()).collect();
        if let Some(before) = before {
            self.papers_read = before.papers_read && self.papers.is_subset(&before.papers);
            (self.claims, self.custody) = (before.claims.clone(), before.custody);
            if self.tenants.is_empty() {
                self.tenants.clone_from(&before.tenants);
            }
        }
        signs.into_iter().for_each(|sign| sign.claim.join(&mut self.claims));
    }
}
