//! The node's volumes: their mounts, devices and stacks, and which of them a drain frees.

mod csi;
mod found;
pub mod history;
pub mod inspection;
pub(crate) mod inventory;
pub mod mounts;
pub mod overlays;
pub mod selection;
pub mod stack;
pub mod stall;
pub mod unmount_order;
pub(crate) mod volume;
