//! What the controller makes of an agent's answers. The scenario `failover` runs a real agent.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use confique::Config;

use crate::config::ControllerConfig;
use crate::fence::agent::{FenceAgent, PowerSwitch};
use crate::fence::record::Machine;

const OFF: &str = "echo 'Status: OFF'; exit 2";

/// `confirmation` is what the power command says.
fn agent(script: &str, confirmation: &str) -> (FenceAgent, Machine, tempfile::TempDir) {
    named("fence_virsh", "plug = '{instance}'\npasword = 'hunter2'", script, confirmation)
}

fn named(
    name: &str,
    options: &str,
    script: &str,
    confirmation: &str,
) -> (FenceAgent, Machine, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let (program, devices) = (dir.path().join(name), dir.path().join("devices.toml"));
    // A child writes it: another test's fork could keep it open for writing, and so unrunnable.
    let write = std::process::Command::new("sh")
        .args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\""])
        .arg(&program)
        .arg(script)
        .status();
    assert!(write.unwrap().success());
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o700)).unwrap();
    std::fs::write(&devices, format!("[all]\n{options}")).unwrap();
    let mut config = ControllerConfig::builder().load().unwrap();
    config.power_command = ["echo", "i-1", confirmation].map(Into::into).into();
    config.fence.agent = Some(program.display().to_string());
    (config.fence.devices_file, config.fence.status_timeout) = (devices, Duration::from_secs(3));
    let machine = Machine { name: "n".into(), instance: "i-1".into(), ..Machine::default() };
    (FenceAgent::open(&config).unwrap().unwrap(), machine, dir)
}

#[tokio::test]
async fn off_takes_the_agents_status_and_its_words_and_the_power_commands_confirmation() {
    for (script, confirmation, expected) in [
        (OFF, "stopped", Some(true)),
        (OFF, "saved", None),
        ("exit 2", "stopped", None),
        ("echo 'Status: OFF'", "stopped", None),
        (&format!("sleep 60; {OFF}"), "stopped", None),
        ("echo 'Status: ON'", "stopped", Some(false)),
    ] {
        let (agent, machine, _dir) = agent(script, confirmation);
        let is_off = agent.inspect(&machine).await.ok().map(|it| it.is_off);
        assert_eq!(is_off, expected, "{script}, {confirmation}");
    }
}

#[tokio::test]
async fn an_agents_success_in_switching_off_is_no_proof() {
    let (agent, machine, _dir) = agent("echo 'Status: ON'", "stopped");
    assert!(agent.switch_off(&machine).await.unwrap_err().to_string().contains("still on"));
}

#[tokio::test]
async fn a_secret_is_in_no_argument_and_no_message() {
    let script = "echo \"$# arguments; unknown option $(grep pasword)\" >&2; exit 1";
    let (agent, machine, _dir) = agent(script, "stopped");
    let error = format!("{:#}", agent.inspect(&machine).await.unwrap_err());
    assert!(error.ends_with("0 arguments; unknown option pasword=\"***\""), "{error}");
}

#[tokio::test]
async fn only_an_option_that_the_agent_goes_by_shows_whose_device_it_is() {
    for (name, options, is_shown) in [
        ("fence_aws", "plug = '{instance}'", true),
        ("fence_aws", "plug = 'i-2'\nuuid = '{instance}'", false),
        ("fence_virsh", "plug = '{instance}'\nuuid = 'another'", false),
        ("fence_amt", "plug = '{instance}'\nip = 'h'", false),
    ] {
        let (agent, machine, _dir) = named(name, options, OFF, "stopped");
        assert_eq!(agent.inspect(&machine).await.is_ok(), is_shown, "{name}: {options}");
    }
}
