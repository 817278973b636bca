//! How the daemon is read: its status, the journal, metrics, HTTP and wall.

pub mod http;
pub mod journal;
pub mod metrics;
pub mod status;
pub mod wall;
