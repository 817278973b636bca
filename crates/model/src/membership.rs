//! What the orchestrator last said of this node.

use crate::cluster::View;
use facts::text::Text;

#[derive(Clone, Debug, Default)]
pub struct Membership {
    pub root: Option<Text>,
    /// The last one. With the orchestrator out of reach, it still says what to stop first.
    pub view: View,
    pub round: u64,
    /// An operator has asked for our cordon to be lifted.
    pub resuming: bool,
    /// The watch is running, and has sent a view.
    pub heard: bool,
    pub silence: Option<String>,
    /// kubelet has a delay lock of its own, and will stop the pods as soon as a shutdown begins.
    pub competing_drain: bool,
}

impl Membership {
    /// The view, if it was read after the last thing that we changed and is being kept current.
    pub fn fresh(&self) -> Option<&View> {
        Some(&self.view).filter(|view| self.heard && view.round == self.round)
    }

    pub fn read_afresh(&mut self) {
        self.round += 1;
    }
}
