use std::fs;

use model::settings::Mode;

use super::*;

fn load(files: &[(&str, &[u8])]) -> Result<Config, String> {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("config.d")).unwrap();
    for (name, content) in files {
        fs::write(dir.path().join(name), content).unwrap();
    }
    let prefix = format!("{}/", dir.path().display());
    Config::load(Some(&dir.path().join("config.toml")))
        .map_err(|e| e.to_string().replace(&prefix, ""))
}

#[test]
fn an_error_names_file_line_and_key_and_suggests_the_near_match() {
    let cases = [
        (
            "[shutdown]\n\ndeadlien = '5m'",
            "3: shutdown.deadlien: unknown key; did you mean `deadline`?",
        ),
        ("[shutdwn]", "1: shutdwn: unknown section; did you mean [shutdown]?"),
        (
            "[daemon]\nmode = 'observe'",
            "2: daemon.mode: unknown key; did you mean `mode` under [shutdown]?",
        ),
        ("deadline = '5m'", "1: deadline: unknown key; did you mean `deadline` under [shutdown]?"),
        (
            "[shutdown]\nmode = 'obsreve'",
            "2: shutdown.mode: \"obsreve\" is not one of enforce, observe; did you mean \"observe\"?",
        ),
        ("[shutdown]\ndeadline = 300", "2: shutdown.deadline: expected a duration with its unit"),
        ("[shutdown]\ndeadline = '5M'", "2: shutdown.deadline: \"5M\" is longer than 30 days"),
        ("[shutdown]\ndeadline = '0s'", "2: shutdown.deadline: must be longer than zero"),
        ("[shutdown]\ndeadline = 5m", "2: deadline: "),
        ("[volumes]\ninclude = ['srv']", "2: volumes.include: \"srv\" is not an absolute path"),
        (
            "[volumes]\ninclude = ['/a']\nexclude = ['/a/']",
            "3: volumes.exclude: /a is in volumes.include too",
        ),
        ("[standalone]\nunits = ['dbus']", "2: standalone.units: a drain cannot stop dbus.service"),
        ("[external]\ncommand = ['x']", "2: external.command: has no effect unless"),
        (
            "[nomad]\nregion = 'west'",
            "2: nomad.region: has no effect unless orchestrator.kind is \"nomad\"",
        ),
        ("[nomad]\naddress = 'localhost:4646'", "2: nomad.address: is not an address such as"),
        (
            "[kubernetes]\nskip = ['app: web']",
            "2: kubernetes.skip: \"app: web\" is not a label selector",
        ),
        ("[daemon]\n\"\\u001b[2J\" = 1", "2: daemon.\\x1b[2J: unknown key"),
    ];
    for (text, expected) in cases {
        let error = load(&[("config.toml", text.as_bytes())]).unwrap_err();
        assert!(error.starts_with(&format!("config.toml:{expected}")), "{text:?} gave {error}");
    }
}

#[test]
fn drop_ins_override_key_by_key_in_order_of_name() {
    let config = load(&[
        ("config.toml", b"[shutdown]\ndeadline = '1m'\nmode = 'observe'"),
        ("config.d/20.toml", b"[shutdown]\ndeadline = '3m'"),
        ("config.d/10.toml", b"[shutdown]\ndeadline = '2m'"),
        ("config.d/30.toml.bak", b"not toml"),
    ])
    .unwrap();
    assert_eq!((config.shutdown.deadline.as_secs(), config.shutdown.mode), (180, Mode::Observe));
    assert!(config.origins["shutdown.deadline"].to_string().ends_with("config.d/20.toml:2"));
}

#[test]
fn files_as_people_write_them_give_the_clean_result() {
    let text = "\u{feff}[shutdown]\r\ndeadline = '5 min'\r\n[volumes]\r\ninclude = ['/srv//data/']\r\n\
                [standalone]\r\nunits = ['app']\r\n";
    let config = load(&[("config.toml", text.as_bytes())]).unwrap();
    assert_eq!(config.shutdown.deadline.as_secs(), 300);
    assert_eq!(config.to_json()["volumes"]["include"], serde_json::json!(["/srv/data"]));
    assert_eq!(config.to_json()["standalone"]["units"], serde_json::json!(["app.service"]));
}

#[test]
fn a_file_that_was_named_must_exist() {
    assert!(load(&[]).unwrap_err().starts_with("config.toml: No such file"));
}

#[test]
fn the_manual_lists_every_key() {
    for key in KEYS.iter() {
        assert!(key.described().is_some(), "{} is not documented", key.name);
    }
}

#[test]
fn the_example_sets_nothing_and_shows_the_true_defaults() {
    assert_eq!(Config::default().daemon.socket.as_os_str(), DEFAULT_SOCKET);
    let example = manual::example();
    assert!(load(&[("config.toml", example.as_bytes())]).unwrap().agrees_with(&Config::default()));
    let mut section = "";
    for line in example.lines().filter(|it| !it.starts_with("##") && !it.starts_with("# ")) {
        section = if line.starts_with('[') { line } else { section };
        let Some(setting) = line.strip_prefix('#').filter(|it| !it.ends_with("= \"\"")) else {
            continue;
        };
        let kind = ["nomad", "kubernetes"]
            .into_iter()
            .find(|it| section.contains(it))
            .unwrap_or("external");
        let text = format!("orchestrator.kind = '{kind}'\n{section}\n{setting}")
            .replace("[orchestrator]\n", "orchestrator.");
        let agent = "[controller.fence]\nagent = 'fence_ipmilan'".as_bytes();
        let files = [("config.toml", text.as_bytes()), ("config.d/agent.toml", agent)];
        let mut config = load(&files).unwrap();
        (config.orchestrator.kind, config.controller.fence.agent) = (None, None);
        assert!(config.agrees_with(&Config::default()), "{setting}");
    }
}

#[test]
fn a_drop_in_replaces_a_table_whole_and_shows_a_unit_as_it_was_written() {
    let config = load(&[
        ("config.toml", b"[traffic.units.web]\nquiet = '1s'"),
        ("config.d/1.toml", br"traffic.units = { 'a\x2db' = { timeout = '90s' } }"),
    ]);
    let expected = serde_json::json!({ r"a\x2db.service": { "timeout": "1m 30s" } });
    assert_eq!(config.unwrap().to_json()["traffic"]["units"], expected);
}
