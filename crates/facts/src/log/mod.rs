//! The fact log and the signing key, in the state directory.

mod cache;
mod compaction;
mod file;
pub mod files;
mod keys;
mod recorder;
#[cfg(test)]
mod tests;
mod writer;

pub use cache::FactCache;
pub use file::read;
pub use recorder::Recorder;
