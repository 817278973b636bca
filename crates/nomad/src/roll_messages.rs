//! A roll's order and the node's report, each a Variable.
//!
//! A query that blocks on a Variable that does not exist is woken by its neighbours. So the node
//! blocks on its report, which always exists, and a roll rewrites that to say that it has post.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use model::roll::{Report, RollMessages, encode};
use serde_json::{Value, json};

use crate::api::optional;
use crate::node::Nomad;

/// Each is followed by a node's id. The nodes' policy may only read the first.
pub const ORDERS: &str = "node-watcher-roll/orders/";
pub const REPORTS: &str = "node-watcher/reports/";
pub const REBOOT_REQUESTS: &str = "node-watcher/wishes/";

pub fn item(variable: &Value, name: &str) -> Option<String> {
    variable["Items"][name].as_str().map(str::to_owned)
}

impl Nomad {
    pub async fn follow_roll_messages(&self, deliver: impl Fn(RollMessages)) -> Result<Infallible> {
        let mut index = 0;
        loop {
            let (api, identity) = self.open().await?;
            let route = api.variable(&format!("{REPORTS}{}", identity.node));
            let found =
                optional(api.watch::<Value>(route.after(index, Duration::from_secs(120))).await)?;
            let (report, next) = found.unwrap_or_default();
            let order = api.read(&format!("{ORDERS}{}", identity.node)).await?;
            deliver(RollMessages { order: item(&order, "order"), report: item(&report, "report") });
            index = next;
            tokio::time::sleep(Duration::from_millis(if index == 0 { 1000 } else { 100 })).await;
        }
    }

    pub async fn report(&self, report: &Report) -> Result<()> {
        let (api, identity) = self.open().await?;
        let reboot_request = api.variable(&format!("{REBOOT_REQUESTS}{}", identity.node));
        match report.wants_reboot {
            true => api
                .put::<Value>(reboot_request, json!({ "Items": { "wants": "reboot" } }))
                .await
                .map(drop)?,
            false => api.delete(reboot_request).await?,
        }
        let route = api.variable(&format!("{REPORTS}{}", identity.node));
        api.put::<Value>(route, json!({ "Items": { "report": encode(report) } })).await.map(drop)
    }
}
