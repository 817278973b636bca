//! A roll's order and the node's report, each a Variable.
//!
//! A query that blocks on a Variable that does not exist is woken by its neighbours. So the node
//! blocks on its report, which always exists, and a roll rewrites that to say that it has post.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::Nomad;
use super::api::optional;
use crate::model::roll::{Mail, Report, encode};

/// Each is followed by a node's id. The nodes' policy may only read the first.
pub const ORDERS: &str = "node-watcher-roll/orders/";
pub const REPORTS: &str = "node-watcher/reports/";
pub const WISHES: &str = "node-watcher/wishes/";

pub fn item(variable: &Value, name: &str) -> Option<String> {
    variable["Items"][name].as_str().map(str::to_owned)
}

impl Nomad {
    pub async fn follow_mail(&self, deliver: impl Fn(Mail)) -> Result<Infallible> {
        let mut index = 0;
        loop {
            let (api, identity) = self.open().await?;
            let route = api.variable(&format!("{REPORTS}{}", identity.node));
            let found =
                optional(api.watch::<Value>(route.after(index, Duration::from_secs(120))).await)?;
            let (report, next) = found.unwrap_or_default();
            let order = api.read(&format!("{ORDERS}{}", identity.node)).await?;
            deliver(Mail { order: item(&order, "order"), report: item(&report, "report") });
            index = next;
            tokio::time::sleep(Duration::from_millis(if index == 0 { 1000 } else { 100 })).await;
        }
    }

    pub async fn report(&self, report: &Report) -> Result<()> {
        let (api, identity) = self.open().await?;
        let wish = api.variable(&format!("{WISHES}{}", identity.node));
        match report.wants_reboot {
            true => {
                api.put::<Value>(wish, json!({ "Items": { "wants": "reboot" } })).await.map(drop)?
            }
            false => api.delete(wish).await?,
        }
        let route = api.variable(&format!("{REPORTS}{}", identity.node));
        api.put::<Value>(route, json!({ "Items": { "report": encode(report) } })).await.map(drop)
    }
}
