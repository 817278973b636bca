//! The daemon: one task owns the model, feeds it observations, and performs its actions.

mod answers;
mod boot_starts;
mod bus;
mod cluster;
mod control;
mod evacuation;
mod event_loop;
mod examination;
mod handle;
mod hold;
mod holder_exits;
pub mod http;
mod input;
mod notices;
mod observers;
mod perform;
mod problems;
pub mod protocol;
mod reload;
mod roll;
pub mod runtime;
mod sleep;
mod start;
mod state;
mod surges;
mod traffic;
mod waiters;

pub use start::run;
