//! Facts: their envelope and signature, the log that holds them, and their delivery.

mod compaction;
pub mod detach;
pub mod files;
mod format;
mod keys;
mod log;
mod outbox;
mod previous;
mod record;
mod recorder;
mod signing;
#[cfg(test)]
mod tests;
pub mod verify;
mod writer;

pub use format::{Contents, decode_any};
pub use log::read;
pub use outbox::Outbox;
pub use previous::PreviousShutdown;
pub use record::{Fact, Record, last_word, rotations};
pub use recorder::{Recorder, Shelf};
#[cfg(test)]
pub use signing::Key;
