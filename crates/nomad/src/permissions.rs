//! Tries the token. Nomad checks a request's rights before its sense, so a write that makes no
//! sense shows whether one that does would be allowed.

use anyhow::{Context, Result, bail};
use facts::text::{listed, one_line};
use fleet::finding::{Check, Finding};
use hyper::StatusCode;
use serde_json::{Value, json};

use crate::access;
use crate::api::{Api, Rejection, Route, has_status};
use crate::identity::Identity;
use crate::node::Nomad;

const POLICY: &str = "give nomad.token_file a token with the policy of deploy/nomad-policy.hcl";

impl Nomad {
    pub async fn examine(&self) -> Vec<Finding> {
        let reached = async {
            let api = Api::open(&self.config).await?;
            anyhow::Ok((self.identify(&api).await?, api))
        };
        let (identity, api) = match reached.await {
            Ok(reached) => reached,
            Err(error) => {
                let fix = if error.is::<Rejection>() {
                    POLICY
                } else {
                    "start the agent, or mend the [nomad] settings"
                };
                return vec![
                    Check::Credentials
                        .failure(format!("Nomad cannot be asked: {}", one_line(error)), fix),
                ];
            }
        };
        let rights = match try_rights(&api, &identity).await {
            Ok(()) => Check::Credentials
                .ok("the token sees every namespace, and may cordon, stop and publish"),
            Err(error) => Check::Credentials.failure(one_line(error), POLICY),
        };
        let competing_drain = match identity.drains_on_shutdown {
            true => Check::CompetingDrains.warning(
                "Nomad's drain_on_shutdown is set, so a restart of the agent drains the node",
                "remove the block from the agent's configuration",
            ),
            // Only an identity that was read from the disk has no region.
            false if identity.region.is_empty() => Check::CompetingDrains.warning(
                "the local agent cannot be asked whether drain_on_shutdown is set",
                "look at its configuration, or set nomad.address to the local agent's",
            ),
            false => Check::CompetingDrains.ok("Nomad's drain_on_shutdown is off"),
        };
        vec![rights, competing_drain]
    }
}

async fn try_rights(api: &Api, identity: &Identity) -> Result<()> {
    let node = identity.node.as_str();
    api.get::<Value>(Route::to(&["node", node, "allocations"]))
        .await
        .context("listing allocations")?;
    let cordon = json!({ "NodeID": node, "Eligibility": "node-watcher-doctor" });
    match api.put::<Value>(Route::to(&["node", node, "eligibility"]), cordon).await {
        Err(error) if !error.to_string().contains("invalid scheduling eligibility") => {
            return Err(error.context("trying a cordon"));
        }
        _ => {}
    }
    for (folder, what) in
        [("facts", "trying to publish a fact"), ("turns", "trying to take a turn")]
    {
        let never = api.variable(&format!("node-watcher/{folder}/{node}")).with("cas", i64::MAX);
        match api.put::<Value>(never, json!({ "Items": { "trial": "doctor" } })).await {
            Err(error) if !has_status(&error, StatusCode::CONFLICT) => {
                return Err(error.context(what));
            }
            _ => {}
        }
    }
    // A stop cannot be tried without stopping something, so that is read from the policies.
    let access::Access { incomplete_list, lacks } = access::check(api).await?;
    match listed(incomplete_list.into_iter().chain(lacks)).as_str() {
        "" => Ok(()),
        lacks => bail!("{lacks}"),
    }
}
