//! Pins `roll`, the controller, and a node under Nomad, and keeps the records that they store.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::super::nomad::roll::{operator, put_to_work};
use super::super::nomad::{guest_of, until_well};
use super::recording::{Recording, lines, metrics, pin, variables};
use crate::nomad::Nomad;
use crate::release::Version;
use crate::roll::{Operator, is_at};
use crate::site::Site;
use crate::wait_for;

/// It keeps its environment in the directory `controller`, and says that the machine is off.
const POWER_COMMAND: &str =
    "controller.power_command = ['sh', '-c', 'env >/mnt/env; echo $NODE_WATCHER_INSTANCE stopped']";

pub fn story(site: &Site) -> Result<()> {
    pin(site, "fleet", record)
}

fn record(site: &Site, version: Version) -> Result<Recording> {
    let mut guests = [guest_of(site, version, "one")?];
    let nomad = Nomad::start(site, false)?;
    let _controller = nomad.controller(version, POWER_COMMAND)?;
    put_to_work(&nomad, &mut guests, &["one"], "")?;
    let ([mut one], operator) = (guests, operator(&nomad, version)?);
    let (node, mut recording) = (nomad.node_id("one")?, Recording::default());
    until_well(&mut one)?;
    recording.verb(&mut one, "drain --dry-run", "")?;

    roll(&mut recording, &operator, 0, "reboot -l name=one --dry-run")?;
    roll(&mut recording, &operator, 1, "retire -l name=spare --dry-run")?;
    let _driver = operator.start(
        "reboot -l name=one --min-healthy 3s --json --before 'env >before' --after 'env >after'",
    )?;
    one.until("test -e /var/lib/node-watcher/nomad.json")?;
    recording.node_files(&mut one, "nomad")?;
    one.until_off()?;

    // The node stays off until the controller has judged it.
    wait_for("the step go", || Ok(is_at(&operator.roll()?, "one", "go").then_some(())))?;
    roll(&mut recording, &operator, 0, "status")?;
    for (name, path) in [
        ("cluster/board.json", "node-watcher-roll/board".to_owned()),
        ("cluster/order.json", format!("node-watcher-roll/orders/{node}")),
        ("cluster/report.json", format!("node-watcher/reports/{node}")),
    ] {
        recording.file(name, stored(&nomad, &path)?);
    }
    let dossier = wait_for("the controller's order", || {
        let text = stored(&nomad, &format!("node-watcher-controller/nodes/{node}"))?;
        Ok(serde_json::from_str::<Value>(&text)?["order"].is_object().then_some(text))
    })?;
    recording.file("cluster/dossier.json", dossier);
    recording.file("cluster/node-id", node.clone());
    recording.output("final fact", nomad.facts(&node)?.pop().context("no facts")?);
    recording.output("metrics", metrics(&site.sh("curl -fsS 127.0.0.1:9918/metrics")?));
    recording.output(
        "healthz",
        site.sh("curl -sS -o /dev/null -w '%{http_code}' 127.0.0.1:9918/healthz")?,
    );

    one.power_on()?;
    wait_for("the end", || Ok((operator.roll()?["state"] == "finished").then_some(())))?;
    roll(&mut recording, &operator, 0, "watch 1")?;
    for gate in ["before", "after"] {
        recording.output(&format!("hook --{gate}"), variables(&site.read(gate)?));
    }

    let _second = operator.start("reboot -l name=one --before false")?;
    wait_for("the second roll", || Ok(is_at(&operator.roll()?, "one", "before").then_some(())))?;
    roll(&mut recording, &operator, 0, "pause")?;
    roll(&mut recording, &operator, 0, "abort")?;
    roll(&mut recording, &operator, 1, "release one")?;

    // With no final fact to go by, the controller asks the power command.
    until_well(&mut one)?;
    one.qemu.cut_power()?;
    let asked = wait_for("the power command", || {
        Ok(site.read("controller/env").ok().filter(|it| it.contains("NODE_WATCHER_")))
    })?;
    recording.output("hook power_command", variables(&asked));
    Ok(recording)
}

/// Records the JSON of a verb of `roll`, which has to end with `exit`.
pub fn roll(recording: &mut Recording, operator: &Operator, exit: i32, verb: &str) -> Result<()> {
    let printed = operator.run(exit, &format!("{verb} --json"))?;
    let printed: Vec<&str> = printed.lines().filter(|line| line.starts_with('{')).collect();
    let output = json!({ "exit": exit, "json": lines(&printed.concat())? });
    recording.output(&format!("roll {verb}"), output);
    Ok(())
}

/// The text of a Variable that has one item.
pub fn stored(nomad: &Nomad, path: &str) -> Result<String> {
    let variable = nomad.get(&format!("var/{path}"))?;
    let item = variable["Items"].as_object().and_then(|items| items.values().next()?.as_str());
    Ok(item.with_context(|| format!("{path} has no item"))?.to_owned())
}
