//! What the controller needs of Kubernetes or Nomad.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::member::{LeftoverAttachments, Level, Member};
use crate::node_record::NodeRecord;
use crate::surge::Ending;

#[expect(async_fn_in_trait, reason = "it is used on one thread, and by this workspace alone")]
pub trait Platform {
    /// Takes or renews the lead. Returns whether this process has it.
    async fn lead(&self, candidate: &str) -> Result<bool>;

    async fn node_records(&self) -> Result<BTreeMap<String, Result<NodeRecord>>>;

    /// None removes it.
    async fn store(&self, id: &str, node_record: Option<&NodeRecord>) -> Result<()>;

    /// Waits for a change, a few seconds at most. A node that was seen to be deleted is listed once more.
    async fn members(&self) -> Result<Vec<Member>>;

    async fn leftovers(&self, member: &Member) -> Result<LeftoverAttachments>;

    async fn set_level(&self, member: &Member, level: Level, why: &str) -> Result<()>;

    /// Whether what `member` had attached when it was freed has been taken off it.
    async fn is_cleared(&self, member: &Member, attachments: &[String]) -> Result<bool>;

    /// Does what the nodes cannot do for their surges, after a pause of a few seconds at most.
    async fn tend_surges(&self) -> Result<Vec<Ending>>;

    async fn warn(&self, member: &Member, reason: &'static str, message: &str);
}
