//! How the daemon is read: its status, the journal, metrics and wall.

pub mod journal;
pub mod metrics;
pub mod status;
pub mod wall;
