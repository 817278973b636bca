//! The real binary against the running kernel. These tests need root. Each keeps to a mount
//! namespace and loop devices of its own, and its daemon is given no D-Bus to talk to.

mod check;
mod daemon;
mod detach;
mod facts;
mod limits;
mod machine;
mod mounts;
mod operating;
mod security;
