//! Who stops this node's workloads: systemd at our request, or something outside.
//!
//! The gates that each kind passes are in the model. Here is what they do to the world.

mod external;
mod standalone;

pub use external::External;
pub use standalone::Standalone;
