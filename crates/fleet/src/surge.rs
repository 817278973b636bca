//! What a daemon or a controller needs in order to end a surge.

use async_trait::async_trait;
use facts::text::Text;
use model::traffic::Target;

/// Where the end of one surge stands. Each text is a sentence.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Pending(String),
    Over(String),
}

/// Takes an instance on another node out of the load balancers, before the count goes back.
#[async_trait]
pub trait Withdrawer: Send + Sync {
    /// Returns once its requests have ended, or its time is up. It stays out until it is released.
    async fn withdraw(&self, target: &Target);

    async fn release(&self, id: &Text, has_stopped: bool);
}
