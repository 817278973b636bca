//! The course of a drain, gate by gate: kept as it happens, and drawn by `report`.

pub mod archive;
pub mod chart;
pub mod page;
mod record;
#[cfg(test)]
mod tests;
mod writer;

pub use writer::TimelineWriter;
