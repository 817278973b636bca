//! systemd's units, the system's and its users' alike: what they are, and what they are ordered with.

mod description;
pub mod graph;
pub mod manager;
mod user;

pub use description::Service;
