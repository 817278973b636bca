//! A node as a roll sees it.

use std::collections::BTreeMap;

use model::roll::{Order, Report};

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// It is never given to another node.
    pub id: String,
    pub name: String,
    /// Higher for a node that joined later.
    pub born: u64,
    pub labels: BTreeMap<String, String>,
    /// The orchestrator hears from it, and where it knows of boots, in the boot of its report.
    pub up: bool,
    /// It takes work.
    pub open: bool,
    /// It rises when someone other than node-watcher drains the node, or changes `open`.
    pub touched: u64,
    pub order: Option<Order>,
    /// Why its order cannot be read.
    pub flaw: Option<String>,
    pub report: Option<Report>,
    /// Lets an order be refused if it has changed since.
    pub version: String,
}
