//! A roll on Nomad: the roll state is a Variable.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use facts::text::Text;
use facts::workload::is_id;
use fleet::roll::fleet::{Fleet, read_roll_state};
use fleet::roll::node::Node;
use fleet::roll::state::RollState;
use fleet::selector::Selector;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::StatusCode;
use model::roll::{Order, RollMessages, Service, encode};
use serde_json::{Value, json};

use crate::api::{Api, Route, has_status, optional};
use crate::config::NomadConfig;
use crate::records::{Allocation, Group, LastDrain};
use crate::roll_messages::{ORDERS, REBOOT_REQUESTS, REPORTS, item};
use crate::succession::JobAllocations;
use crate::{access, batch, watch};

const ROLL_STATE: &str = "node-watcher-roll/board";
/// How many of a group's allocations have their checks read. The replacements are its newest.
const NEWEST: usize = 8;

pub struct NomadFleet(Api);

impl NomadFleet {
    pub async fn open(config: &NomadConfig) -> Result<Self> {
        let api = Api::open(config).await?;
        // It would find nothing on a node, and so nothing to wait for.
        if let Some(reason) = access::check(&api).await?.incomplete_list {
            bail!(reason);
        }
        Ok(Self(api))
    }

    async fn read(&self, id: &str, selector: Option<&Selector>) -> Result<Option<Node>> {
        let Some(found) = optional(self.0.get::<Value>(Route::to(&["node", id])).await)? else {
            return Ok(None);
        };
        let labels = labels(&found);
        if selector.is_some_and(|it| !it.matches(&labels)) {
            return Ok(None);
        }
        let order = self.0.read(&format!("{ORDERS}{id}")).await?;
        let report = self.0.read(&format!("{REPORTS}{id}")).await?;
        let node = Node {
            id: id.to_owned(),
            name: labels.get("name").cloned().unwrap_or_default(),
            born: found["CreateIndex"].as_u64().unwrap_or(0),
            up: found["Status"] == "ready",
            open: found["SchedulingEligibility"] == "eligible",
            touched: touched(&found),
            version: index(&order).to_string(),
            labels,
            ..Node::default()
        };
        Ok(Some(
            node.with(RollMessages {
                order: item(&order, "order"),
                report: item(&report, "report"),
            }),
        ))
    }

    /// A CSI plugin runs for some seconds before the servers place any volume on its node.
    async fn plugin_problem(&self, group: &Group, node: &Node) -> Result<Option<String>> {
        let plugins = group.tasks.iter().filter_map(|task| task.plugin.as_ref());
        for plugin in plugins.filter(|it| it.kind != "controller") {
            let found: Value = self.0.get(Route::to(&["node", &node.id])).await?;
            if found["CSINodePlugins"][&plugin.id]["Healthy"] != true {
                return Ok(Some(format!(
                    "its CSI plugin {} is not healthy yet",
                    Text::new(&plugin.id)
                )));
            }
        }
        Ok(None)
    }

    /// Returns false if it has changed since `version`.
    async fn replace(&self, path: &str, version: &str, items: Value) -> Result<bool> {
        match self
            .0
            .put::<Value>(self.0.variable(path).with("cas", version), json!({ "Items": items }))
            .await
        {
            Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(false),
            other => other.map(|_| true),
        }
    }
}

fn index(variable: &Value) -> u64 {
    variable["ModifyIndex"].as_u64().unwrap_or(0)
}

fn touched(node: &Value) -> u64 {
    let is_our_drain = node["LastDrain"]["Meta"].get(LastDrain::OURS).is_some();
    let counts = |it: &&Value| {
        it["Subsystem"] == "Drain" && !is_our_drain
            || it["Message"].as_str().is_some_and(|it| it.starts_with("Node marked as eligible"))
    };
    let events = node["Events"].as_array().into_iter().flatten().filter(counts);
    events.filter_map(|it| it["CreateIndex"].as_u64()).max().unwrap_or(0)
}

fn labels(node: &Value) -> BTreeMap<String, String> {
    let fields = [
        ("name", "Name"),
        ("id", "ID"),
        ("datacenter", "Datacenter"),
        ("class", "NodeClass"),
        ("pool", "NodePool"),
        ("status", "Status"),
    ];
    let fields = fields.map(|(label, field)| (label.to_owned(), &node[field]));
    let maps =
        [("meta", "Meta"), ("attr", "Attributes")].into_iter().flat_map(|(prefix, field)| {
            let pairs = node[field].as_object().into_iter().flatten();
            pairs.map(move |(key, value)| (format!("{prefix}.{key}"), value))
        });
    let text = |value: &Value| value.as_str().filter(|it| !it.is_empty()).map(str::to_owned);
    fields
        .into_iter()
        .chain(maps)
        .filter_map(|(label, value)| Some((label, text(value)?)))
        .collect()
}

impl Fleet for NomadFleet {
    async fn roll_state(&self) -> Result<(RollState, Option<String>)> {
        let variable = self.0.read(ROLL_STATE).await?;
        Ok((
            read_roll_state(item(&variable, "board").as_deref())?,
            Some(index(&variable).to_string()),
        ))
    }

    async fn store(&self, roll_state: &RollState, version: Option<&str>) -> Result<bool> {
        self.replace(ROLL_STATE, version.unwrap_or("0"), json!({ "board": encode(roll_state) }))
            .await
    }

    async fn nodes(&self, selector: Option<&Selector>, asking: bool) -> Result<Vec<Node>> {
        let ids: Vec<String> = match asking {
            true => self.0.variables(REBOOT_REQUESTS).await?.into_keys().collect(),
            false => {
                let stubs: Option<Vec<Value>> = self.0.get(Route::to(&["nodes"])).await?;
                stubs
                    .iter()
                    .flatten()
                    .filter_map(|it| it["ID"].as_str().map(str::to_owned))
                    .collect()
            }
        };
        // Any node can write a reboot request, and Nomad refuses to look up what is no id.
        let ids = ids
            .iter()
            .filter(|id| is_id(id, 36) && id.split('-').map(str::len).eq([8, 4, 4, 4, 12]));
        let nodes: Vec<Option<Node>> =
            stream::iter(ids).map(|id| self.read(id, selector)).buffered(8).try_collect().await?;
        Ok(nodes.into_iter().flatten().collect())
    }

    async fn node(&self, id: &str, _: &str) -> Result<Option<Node>> {
        self.read(id, None).await
    }

    async fn order(&self, node: &Node, order: &Order) -> Result<()> {
        if !self
            .replace(
                &format!("{ORDERS}{}", node.id),
                &node.version,
                json!({ "order": encode(order) }),
            )
            .await?
        {
            bail!("its order has just changed");
        }
        // If the node has rewritten its report meanwhile, that has woken it as well.
        let path = format!("{REPORTS}{}", node.id);
        let report = self.0.read(&path).await?;
        let Some(text) = item(&report, "report") else { return Ok(()) };
        let items = json!({ "report": text, "bell": format!("{} {}", order.ticket, order.stage) });
        self.replace(&path, &index(&report).to_string(), items).await.map(drop)
    }

    async fn set_open(&self, node: &Node, open: bool) -> Result<()> {
        if open {
            batch::ensure_none_is_stopping(&self.0, &node.id).await?;
        }
        let body = json!({ "Eligibility": if open { "eligible" } else { "ineligible" } });
        self.0.put::<Value>(Route::to(&["node", &node.id, "eligibility"]), body).await.map(drop)
    }

    async fn remove(&self, node: &Node) -> Result<()> {
        self.0.put::<Value>(Route::to(&["node", &node.id, "purge"]), json!({})).await?;
        for below in [ORDERS, REPORTS, REBOOT_REQUESTS] {
            self.0.delete(self.0.variable(&format!("{below}{}", node.id))).await?;
        }
        Ok(())
    }

    async fn services(&self, node: &Node) -> Result<Vec<Service>> {
        let here: Option<Vec<Allocation>> =
            self.0.get(Route::to(&["node", &node.id, "allocations"])).await?;
        let lasts =
            |it: &Allocation| it.stays() && matches!(it.job.kind.as_str(), "service" | "system");
        let service = |it: Allocation| Service {
            kind: it.job.kind,
            namespace: it.namespace,
            name: it.job_id,
            group: it.task_group,
            ready: None,
        };
        Ok(here.into_iter().flatten().filter(lasts).map(service).collect())
    }

    async fn health_problem(
        &self,
        service: &Service,
        node: Option<&Node>,
    ) -> Result<Option<String>> {
        let name = (service.namespace.clone(), service.name.clone());
        let (job_allocations, _) = watch::job_allocations(&self.0, &name, |route| route).await?;
        let job = job_allocations.job.as_ref().filter(|it| !it.stop);
        let Some(group) = job.and_then(|it| it.group(&service.group)) else { return Ok(None) };
        let mut members =
            job_allocations.allocations.iter().filter(|it| it.task_group == group.name);
        let title = Text::new(format!("{}.{}", service.name, group.name));
        if service.kind == "system" {
            let Some(node) = node else { return Ok(None) };
            let runs = members
                .any(|it| it.node_id == node.id && it.stays() && it.client_status == "running");
            return match runs {
                true => self.plugin_problem(group, node).await,
                false => Ok(Some(format!("{title} does not run on it yet"))),
            };
        }
        let mut healthy: Vec<&Allocation> =
            members.filter(|it| JobAllocations::is_healthy(it)).collect();
        if healthy.len() < group.count {
            return Ok(Some(format!("{title} has {} of {} healthy", healthy.len(), group.count)));
        }
        // Nomad calls an allocation healthy once, and never takes that back.
        healthy.sort_by_key(|it| std::cmp::Reverse(it.create_index));
        for allocation in healthy.into_iter().take(if group.has_checks() { NEWEST } else { 0 }) {
            let route = Route::to(&["client", "allocation", &allocation.id, "checks"]);
            let checks: Option<BTreeMap<String, Value>> =
                self.0.get(route.within(&service.namespace)).await?;
            if checks
                .iter()
                .flatten()
                .any(|(_, it)| it["Mode"] != "readiness" && it["Status"] != "success")
            {
                return Ok(Some(format!("a check of {} does not pass", allocation.title())));
            }
        }
        Ok(None)
    }
}
