//! What the model knows about the machine, and the rules that hold whether or not it is drained.

mod attachments;
mod closing;
mod cluster;
mod proving;
mod removed;
mod review;
pub mod state;
pub mod terminations;
