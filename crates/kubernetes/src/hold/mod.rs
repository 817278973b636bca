//! Traffic leaves before a pod is deleted, whoever deletes it.
//!
//! The controller is an admission webhook for deletions and evictions. It makes the pod unready,
//! and does not answer until the daemon on the pod's node reports that its requests have ended.
//! The pod's spec is never touched, so its own `preStop` and its whole grace period follow as usual.
//! All that a hold knows is on the pod, so any replica of the controller can carry it on.

mod admission;
mod budget;
mod node;
mod registration;
mod server;
mod state;
#[cfg(test)]
mod tests;
mod wait;

pub use node::would_be_held;
pub use server::serve;
pub use state::{STILL_HELD, is_held};
