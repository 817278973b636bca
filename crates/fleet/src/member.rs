//! A node as the controller sees it in its cluster.

use std::time::{Duration, SystemTime};

use facts::claim::Claim;
use facts::words;

/// A node as its cluster has it now. All but `id` is the node's own word.
#[derive(Clone, Debug, Default)]
pub struct Member {
    /// It is never given to another node.
    pub id: String,
    pub name: String,
    /// What the power command knows the machine by.
    pub instance: String,
    /// The firmware's UUID, which tells when another machine has taken the node over.
    pub machine: String,
    pub up: bool,
    /// None where the cluster does not track boots.
    pub boot: Option<String>,
    /// Its changes of key and its newest fact, one a line.
    pub facts: String,
    /// The volumes that it may have mounted.
    pub in_use: Vec<Claim>,
    /// How it is marked, by us or by anyone.
    pub level: Level,
    pub has_our_mark: bool,
    /// The cluster lists it no more.
    pub deleted: bool,
    /// Lets a change be refused if the node has changed since.
    pub version: String,
    /// None where the cluster itself says that it hears the node, and while fencing is off.
    pub heartbeat: Option<Heartbeat>,
    /// Its failure domain, or nothing.
    pub zone: String,
    pub is_control_plane: bool,
    /// Those of its control plane that are no nodes of the cluster.
    pub other_servers: Servers,
    pub is_excluded_from_fencing: bool,
    /// Its daemon has said that it is holding a shutdown.
    pub is_shutting_down: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Servers {
    pub running: usize,
    pub all: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heartbeat {
    /// It changes whenever the node is heard from. It is compared, and never read as a time.
    pub last: String,
    /// How often it changes while the node is well. Zero means that one has been missed already.
    pub period: Duration,
}

words! {
    #[derive(Default)]
    Level {
        #[default]
        None = "none",
        /// Known to be shut down.
        ShutDown = "shut-down",
        /// Its work and its volumes may be taken from it.
        Freed = "freed",
    }
}

/// What a node that is down has left behind.
#[derive(Clone, Debug, Default)]
pub struct LeftoverAttachments {
    pub has_work: bool,
    /// The cluster has to do something first.
    pub too_soon: bool,
    /// The cluster's ids of its attachments.
    pub attachments: Vec<String>,
    /// Further volumes that it may have mounted.
    pub in_use: Vec<Claim>,
    /// By its own clock, a moment at which its agent is known to have been running.
    pub alive_at: Option<SystemTime>,
    /// Likewise, a moment no earlier than its agent's last start.
    pub started_at: Option<SystemTime>,
}
