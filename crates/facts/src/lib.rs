//! Facts: what a node states about its volumes, and how anyone checks and uses those statements.
//!
//! This crate has the types that appear in facts and in `--json`, the signature, verification,
//! and the rule for a detach. It depends on no other crate of the workspace. It does I/O only in
//! [`log`], which is behind a feature so that the model cannot reach it.
//!
//! Begin with [`statement`] for what a fact can say, and with [`detach`] for what it authorises.
//! These Rust items are no public interface, but what they serialise to is.

pub mod claim;
pub mod detach;
pub mod device;
pub mod disk;
pub mod drain;
pub mod forced;
pub mod format;
pub mod gate;
#[cfg(feature = "log")]
pub mod log;
mod previous;
pub mod process;
mod record;
mod signing;
pub mod statement;
pub mod text;
pub mod verdict;
pub mod verify;
pub mod volume;
mod word;
pub mod workload;

pub use format::{Contents, decode_any};
pub use previous::PreviousShutdown;
pub use record::{Fact, Record, last_word, rotations};
pub use signing::Key;
pub use word::Word;
