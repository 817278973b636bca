//! Who stops this node's workloads: systemd at our request, a cluster, or something outside.
//!
//! The gates that each kind passes are in the model. Here is what they do to the world.

mod cluster;
mod external;
pub mod hooks;
pub mod kubernetes;
pub mod nomad;
mod standalone;

pub use cluster::{Cluster, Reporter, StartOver};
pub use external::External;
pub use standalone::Standalone;
