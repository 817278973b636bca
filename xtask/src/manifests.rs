//! The plain manifests in deploy/kubernetes, which are made from the chart.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use lab::shell::output;

use crate::{checkout, setup};

const CHART: &str = "deploy/helm/node-watcher";
const FILES: [&str; 6] = ["agent", "controller", "fence", "replacements", "roll", "zero-downtime"];
const HEADER: &str =
    "# Made from the chart by `cargo xtask manifests`. Change the chart, not this file.\n";

pub fn generate(only_check: bool) -> Result<()> {
    let program = lab::HELM.find(&setup::cache_dir()?)?;
    let helm =
        |arguments: &[&str]| output(Command::new(&program).args(arguments).current_dir(checkout()));
    let monitoring =
        "--set=monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true";
    helm(&["lint", "--strict", CHART, monitoring])?;
    for name in FILES {
        let (template, all) = (
            format!("--show-only=templates/{name}.yaml"),
            "--set=plainManifests=true,replacements=true,rollRole=true",
        );
        let rendered =
            helm(&["template", "node-watcher", CHART, "--namespace=node-watcher", &template, all])?;
        let lines = rendered
            .lines()
            .skip(1)
            .filter(|it| !it.starts_with("# Source: ") && !it.trim().is_empty());
        let text: String =
            [HEADER.to_owned()].into_iter().chain(lines.map(|it| format!("{it}\n"))).collect();
        let file = format!("deploy/kubernetes/{name}.yaml");
        if only_check {
            ensure!(
                fs::read_to_string(checkout().join(&file))? == text,
                "{file} is stale; run `cargo xtask manifests`"
            );
        } else {
            fs::write(checkout().join(file), text)?;
        }
    }
    Ok(())
}
