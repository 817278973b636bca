//! The node's volumes: their mounts, devices and stacks, and which of them a drain frees.

pub mod csi;
mod found;
pub mod history;
pub mod inventory;
pub mod mounts;
pub mod selection;
pub mod stack;
pub mod unmount_order;
pub mod volume;
