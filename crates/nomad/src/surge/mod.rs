//! Start before stop: a service group is scaled up by one, and down again when its allocation on
//! this node has moved.
//!
//! Nomad cannot be told which allocation to drop: it stops the one with the highest index. So the old
//! one is migrated as in any drain, and the extra one serves until that replacement is healthy.

mod begin;
mod end;
mod intent;
mod job;
#[cfg(test)]
mod tests;

pub use begin::{asks_for_surge, forecast, setting};
pub use end::end_abandoned;
