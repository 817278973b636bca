//! What fencing needs of Kubernetes or Nomad, beyond what the rest of the controller does.

use anyhow::Result;

use super::messages::{Answer, Request};
use super::record::{Fence, Fences, Step, Volume};
use crate::member::Member;
use crate::platform::Platform;

#[expect(async_fn_in_trait, reason = "it is used on one thread, and by this workspace alone")]
pub trait FencePlatform: Platform {
    /// The record, and its version in the cluster's store.
    async fn fences(&self) -> Result<(Fences, String)>;

    /// Fails if the stored record has another version by now. Returns the new one.
    async fn store_fences(&self, fences: &Fences, version: &str) -> Result<String>;

    /// The node as the cluster has it at this moment, past every cache.
    async fn read_again(&self, member: &Member) -> Result<Member>;

    /// The single-writer volumes of those of its workloads that could run on another node.
    async fn movable_volumes(&self, member: &Member) -> Result<Vec<Volume>>;

    /// None withdraws the request.
    async fn ask_daemon(&self, member: &Member, request: Option<&Request>) -> Result<()>;

    async fn daemons_answer(&self, member: &Member) -> Result<Option<Answer>>;

    /// Ends the cluster's wait for the workloads of a node that has been marked as freed.
    async fn remove_workloads(&self, fence: &Fence) -> Result<()>;

    async fn is_detached(&self, fence: &Fence) -> Result<bool>;

    /// The nodes on which the fence's volumes are in use, once they all are.
    async fn running_elsewhere(&self, fence: &Fence) -> Result<Option<Vec<String>>>;

    async fn announce(&self, node: &str, step: Step, message: &str);
}
