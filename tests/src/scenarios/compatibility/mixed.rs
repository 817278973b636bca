//! Clusters in which the nodes and the operator run different versions.

use anyhow::Result;

use super::super::{kubernetes, nomad};
use crate::release::Versions;
use crate::site::Site;

pub fn old_nodes_controller(site: &Site) -> Result<()> {
    kubernetes::controller::story_with(site, Versions::OLD_NODES)
}

pub fn new_nodes_controller(site: &Site) -> Result<()> {
    kubernetes::controller::story_with(site, Versions::NEW_NODES)
}

pub fn old_nodes_roll(site: &Site) -> Result<()> {
    nomad::roll::reboot_with(site, Versions::OLD_NODES)
}

pub fn new_nodes_roll(site: &Site) -> Result<()> {
    nomad::roll::reboot_with(site, Versions::NEW_NODES)
}
