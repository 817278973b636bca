//! The shipped alerts and dashboard, against a real Prometheus that scrapes a guest.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{items, says};
use crate::site::Site;
use crate::tools::Tool;
use crate::wait_for;

pub const TOOL: Tool =
    Tool { program: "prometheus", package: "prometheus", version: "2.34", ask: &["--version"] };

pub fn story(site: &Site) -> Result<()> {
    let mut one = site.guest("one", &[])?;
    site.sh(&format!("cp '{}'/deploy/monitoring/* .", site.lab.checkout.display()))?;
    let (rules, tests) = (site.read("alerts.yaml")?, site.read("alerts.test.yaml")?);
    one.write("/run/alerts.yaml", &rules)?;
    one.write("/run/alerts.test.yaml", &tests)?;
    says(&one.sh("promtool test rules /run/alerts.test.yaml")?, "SUCCESS")?;
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        says(include_str!("../../../docs/troubleshooting.md"), &format!("### {alert}\n"))?;
        says(&tests, &format!("alertname: {alert}\n"))?;
    }

    // A node with a past shutdown, a receiver that is down, and a drain that waits.
    one.sh("systemctl reboot")?;
    one.until_off()?;
    one.power_on()?;
    one.configure("daemon.listen = '0.0.0.0:9917'\nfacts.webhook = 'http://127.0.0.1:1/'\norchestrator.kind = 'external'")?;
    let scrape = format!(
        "global: {{scrape_interval: 2s, evaluation_interval: 2s}}\nrule_files: [alerts.yaml]\n\
         scrape_configs: [{{job_name: node-watcher, static_configs: [{{targets: ['{}:9917']}}]}}]",
        one.address()
    );
    site.write("prometheus.yaml", &scrape)?;
    let program = TOOL.find(&site.lab.cache)?.display().to_string();
    let flags = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=/mnt",
        "--web.listen-address=127.0.0.1:9090",
    ];
    let _prometheus = site.serve("prometheus", &[&[program.as_str()], &flags[..]].concat())?;
    until_answered(site, "node_watcher_info")?;
    one.sh("node-watcher drain --detach")?;

    let dashboard: Value = serde_json::from_str(&site.read("dashboard.json")?)?;
    let targets: Vec<&Value> =
        items(&dashboard["panels"]).iter().flat_map(|it| items(&it["targets"])).collect();
    ensure!(!targets.is_empty());
    for target in targets {
        let query = target["expr"].as_str().context("a target with no query")?;
        until_answered(site, &query.replace("$instance", ".*").replace("$__rate_interval", "5m"))?;
    }
    // The rules' own tests make their series up, so each metric is looked for here.
    let words = rules.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    // The scenario `failover-refused` looks for the controller's.
    let is_daemons = |it: &&str| it.starts_with("node_watcher_") && !it.contains("_controller_");
    for metric in words.filter(is_daemons) {
        until_answered(site, metric)?;
    }
    one.sh("node-watcher bypass --reason lab")?;
    until_answered(site, r#"ALERTS{alertname="NodeWatcherNotProtecting",state="bypassed"}"#)
}

fn until_answered(site: &Site, query: &str) -> Result<()> {
    site.write("query", query)?;
    wait_for(&format!("an answer to {query}"), || {
        let answer = site
            .sh("curl -s --noproxy '*' --data-urlencode query@query 127.0.0.1:9090/api/v1/query");
        let answer: Value = serde_json::from_str(&answer.unwrap_or_default()).unwrap_or_default();
        ensure!(answer["status"] != "error", "{answer}");
        Ok((!items(&answer["data"]["result"]).is_empty()).then_some(()))
    })
}
