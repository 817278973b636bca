//! Disks, every way to each of them, and the mappings that are stacked on them.

mod crypttab;
pub mod generic;
pub mod identity;
pub mod index;
pub mod layers;
pub mod mappings;
pub mod stack;
pub mod uuids;
pub mod watch;
