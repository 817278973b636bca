//! Will a shutdown of this node really be held? Each finding that says no has its fix.

mod finding;
pub mod hold;
pub mod machine;

pub use finding::{Check, Finding, Level};
