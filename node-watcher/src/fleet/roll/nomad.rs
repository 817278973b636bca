//! A roll on Nomad: the board is a Variable.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::StatusCode;
use serde_json::{Value, json};

use super::board::Board;
use super::fleet::{Fleet, Node, read_board};
use crate::config::Config;
use crate::model::roll::{Mail, Order, Service, encode};
use crate::model::workload::is_id;
use crate::orchestrator::kubernetes::Selector;
use crate::orchestrator::nomad::api::{Api, Route, has_status, optional};
use crate::orchestrator::nomad::mail::{ORDERS, REPORTS, WISHES, item};
use crate::orchestrator::nomad::records::Allocation;
use crate::orchestrator::nomad::{access, watch};
use crate::text::Text;

const BOARD: &str = "node-watcher-roll/board";
/// How many of a group's allocations have their checks read. The replacements are its newest.
const NEWEST: usize = 8;

pub struct Cluster(Api);

impl Cluster {
    pub async fn open(config: &Config) -> Result<Self> {
        let api = Api::open(&config.nomad).await?;
        // It would find nothing on a node, and so nothing to wait for.
        if let Some(reason) = access::check(&api).await?.blind {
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
        Ok(Some(node.with(Mail { order: item(&order, "order"), report: item(&report, "report") })))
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
    let counts = |it: &&Value| {
        it["Subsystem"] == "Drain"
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

impl Fleet for Cluster {
    async fn board(&self) -> Result<(Board, Option<String>)> {
        let variable = self.0.read(BOARD).await?;
        Ok((read_board(item(&variable, "board").as_deref())?, Some(index(&variable).to_string())))
    }

    async fn store(&self, board: &Board, version: Option<&str>) -> Result<bool> {
        self.replace(BOARD, version.unwrap_or("0"), json!({ "board": encode(board) })).await
    }

    async fn nodes(&self, selector: Option<&Selector>, asking: bool) -> Result<Vec<Node>> {
        let ids: Vec<String> = match asking {
            true => self.0.variables(WISHES).await?.into_keys().collect(),
            false => {
                let stubs: Option<Vec<Value>> = self.0.get(Route::to(&["nodes"])).await?;
                stubs
                    .iter()
                    .flatten()
                    .filter_map(|it| it["ID"].as_str().map(str::to_owned))
                    .collect()
            }
        };
        // Any node can write a wish, and Nomad refuses to look up what is no id.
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
        let body = json!({ "Eligibility": if open { "eligible" } else { "ineligible" } });
        self.0.put::<Value>(Route::to(&["node", &node.id, "eligibility"]), body).await.map(drop)
    }

    async fn remove(&self, node: &Node) -> Result<()> {
        self.0.put::<Value>(Route::to(&["node", &node.id, "purge"]), json!({})).await?;
        for below in [ORDERS, REPORTS, WISHES] {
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

    async fn ailment(&self, service: &Service, node: Option<&Node>) -> Result<Option<String>> {
        let name = (service.namespace.clone(), service.name.clone());
        let (family, _) = watch::family(&self.0, &name, |route| route).await?;
        let job = family.job.as_ref().filter(|it| !it.stop);
        let Some(group) = job.and_then(|it| it.group(&service.group)) else { return Ok(None) };
        let mut members = family.allocations.iter().filter(|it| it.task_group == group.name);
        let title = Text::new(format!("{}.{}", service.name, group.name));
        if service.kind == "system" {
            let Some(node) = node else { return Ok(None) };
            let runs = members
                .any(|it| it.node_id == node.id && it.stays() && it.client_status == "running");
            return Ok((!runs).then(|| format!("{title} does not run on it yet")));
        }
        let mut healthy: Vec<&Allocation> = members.filter(|it| family.is_healthy(it)).collect();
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
