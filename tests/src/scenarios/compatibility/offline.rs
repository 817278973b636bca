//! Pins what needs no daemon: verbs, flags, config keys, the package's files and events, and the
//! reading of the release's fact log and timelines.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::recording::{Recording, fixtures, lines, pin};
use crate::release::Version;
use crate::site::Site;

/// Help does not list these, but installed units and maintainer scripts run them.
const HIDDEN: [&str; 2] = ["stop-hold", "package"];

/// Each of these ends before it would reach a daemon or a cluster.
const COMMANDS: &[&str] = &[
    "--config empty.toml no-such-verb",
    "--config empty.toml check",
    "--config empty.toml bypass",
    "--config empty.toml roll reboot",
    "--config empty.toml config check",
    "--config empty.toml config show",
    "--config typo.toml config check",
    "--config missing.toml config check",
    "--config stored.toml status",
    "--config stored.toml leave --in-place",
    "--config stored.toml facts",
    "--config stored.toml facts --since 3",
    "--config stored.toml facts verify",
    "--config stored.toml facts verify state/facts.log --keys keys",
    "--config stored.toml facts verify state/facts.log --keys keys --since 3",
    "--config stored.toml facts verify state/facts.log --keys new --trust-on-first-use",
    "--config stored.toml facts verify state/facts.log --keys empty.toml",
    "--config stored.toml facts verify gap.log --keys keys",
    "--config stored.toml report --list",
    "--config stored.toml report 1",
    "--config stored.toml report 2",
    "--config stored.toml report 2 --html page.html",
    "--config stored.toml report 99",
];

pub fn story(site: &Site) -> Result<()> {
    pin(site, "offline", record)
}

fn record(site: &Site, version: Version) -> Result<Recording> {
    let (mut recording, program) = (Recording::default(), version.program(site.lab)?);
    let program = format!("'{}'", program.display());
    let mut verbs: Vec<String> = [""].into_iter().chain(HIDDEN).map(str::to_owned).collect();
    while let Some(verb) = verbs.pop() {
        let help = parse_help(&site.sh(&format!("{program} {verb} -h"))?)?;
        let below = help["verbs"].as_array().into_iter().flatten().filter_map(Value::as_str);
        verbs.extend(below.map(|below| format!("{verb} {below}").trim().to_owned()));
        recording.output(format!("help {verb}").trim(), help);
    }

    let configs = site.sh(&format!(
        "from='{}'; : >empty.toml; echo 'shutdown.deadlien = 1' >typo.toml
         printf 'daemon.state_dir = \"%s/state\"\\ndaemon.socket = \"/nonexistent/socket\"' \"$PWD\" >stored.toml
         cp \"$from\"/stored/keys \"$from\"/config/*.toml .; cp -r \"$from\"/stored/next-boot/state .
         sed 4d state/facts.log >gap.log; ls \"$from\"/config",
        fixtures(site).display()
    ))?;
    let shows = configs.lines().map(|file| format!("--config {file} config show"));
    for command in COMMANDS.iter().map(ToString::to_string).chain(shows) {
        let exit = site
            .sh(&format!("{program} {command} --json >printed 2>/dev/null && echo 0 || echo $?"))?;
        let printed = site.read("printed")?.replace(&format!("{}/", site.dir.display()), "");
        let mut printed = lines(&printed)?;
        // Each flaw is a sentence.
        for flaws in printed.iter_mut().filter_map(|it| it.get_mut("flaws")?.as_array_mut()) {
            flaws.iter_mut().for_each(|flaw| *flaw = json!({ "message": flaw.take() }));
        }
        recording.output(&command, json!({ "exit": exit.parse::<u8>()?, "json": printed }));
    }
    // The comparison lets times and signatures vary. Those of a stored fact may not.
    site.sh(&format!(
        "diff <({program} --config stored.toml facts --json) <(sed 1d state/facts.log | cut -d' ' -f2-)"
    ))?;

    site.sh(&format!("dpkg-deb -x '{}' package", version.package(site.lab)?.display()))?;
    for (name, script) in [
        ("installed files", "cd package; find . -type f ! -path './usr/share/doc/*' | sort"),
        ("catalog", "sed -n 's/^-- //p' package/usr/lib/systemd/catalog/*"),
        // A unit test holds this table of the manual to the program's own.
        (
            "events",
            r"sed -nE 's/^\| `([a-z-]+)` \| `([0-9a-f]{32})` .*/\1 \2/p' \
              package/usr/share/doc/node-watcher/docs/observability.md",
        ),
    ] {
        let found = site.sh(script)?;
        ensure!(!found.is_empty(), "the package has no {name}");
        recording.output(name, found.lines().collect::<Value>());
    }
    Ok(recording)
}

/// The verbs, arguments and flags in the output of `-h`.
fn parse_help(help: &str) -> Result<Value> {
    let section = |title: &'static str| {
        let body = help.lines().skip_while(move |line| *line != title).skip(1);
        body.take_while(|line| !line.is_empty()).map(str::trim)
    };
    let first_words = |title| section(title).filter_map(|line| line.split(' ').next());
    let mut flags = Map::new();
    for line in section("Options:").filter(|line| line.starts_with('-')) {
        let usage = line.split("  ").next().unwrap_or(line);
        let note = |title: &str| Some(line.split_once(title)?.1.split_once(']')?.0);
        let names: Vec<&str> = usage.split([' ', ',']).filter(|it| it.starts_with('-')).collect();
        let mut flag = json!({ "names": names, "takes_value": usage.contains('<') });
        if let Some(default) = note("[default: ") {
            flag["default"] = default.into();
        }
        if let Some(values) = note("[possible values: ") {
            flag["values"] = values.split(", ").collect();
        }
        flags.insert(names.last().context("a flag has no name")?.to_string(), flag);
    }
    ensure!(flags.contains_key("--help"), "no flags were found in:\n{help}");
    Ok(json!({
        "verbs": first_words("Commands:").filter(|it| *it != "help").collect::<Vec<_>>(),
        "arguments": first_words("Arguments:").collect::<Vec<_>>(),
        "flags": flags,
    }))
}
