//! The guides in docs/guides, run as they are written. `failover` runs the one on dead nodes.

pub mod host;
pub mod kubernetes;
pub mod nomad;
mod picture;
