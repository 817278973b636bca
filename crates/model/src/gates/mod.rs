//! What each step of a drain has to say: why it waits, or how it has ended.
//!
//! The model decides on these enums. Their `Display` is the only place where they become the
//! sentences that operators read.

pub mod explain;
pub mod node;
pub mod resume;
pub mod status;
pub mod surge;
pub mod traffic;
pub mod volumes;
pub mod workloads;
