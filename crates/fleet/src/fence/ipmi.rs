//! What the IPMI agents lack. They cannot ask a BMC which machine it belongs to, and they give its
//! password to ipmitool as an argument, which every user of the machine can read.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::config::FenceConfig;
use super::devices::Device;

/// ipmitool's flag for each of the agent's options.
const FLAGS: [(&str, &str); 6] = [
    ("ipport", "-p"),
    ("username", "-U"),
    ("auth", "-A"),
    ("cipher", "-C"),
    ("privlvl", "-L"),
    ("target", "-t"),
];

/// The options for an agent that is to run this program in the place of ipmitool, and the variables
/// that [`run_ipmitool`] then needs. The agent itself gets no password.
pub(super) fn without_password(device: &Device) -> (Device, Vec<(&'static str, OsString)>) {
    let mut device = device.clone();
    let Some(password) = device.replace("password", None) else { return (device, Vec::new()) };
    let real = device.replace("ipmitool_path", Some(format!("/proc/{}/exe", std::process::id())));
    let real = real.unwrap_or("ipmitool".to_owned());
    (device, vec![("IPMITOOL", real.into()), ("IPMI_PASSWORD", password.into())])
}

/// If an agent has run this program, it becomes ipmitool, with the password from its environment.
/// It returns only with an error, or with None if no agent has run it.
pub fn run_ipmitool() -> Option<std::io::Error> {
    let program = std::env::var_os("NODE_WATCHER_IPMITOOL")?;
    let mut arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let empty_password = arguments.windows(2).position(|it| it[0] == "-P" && it[1].is_empty())?;
    arguments.splice(empty_password..empty_password + 2, ["-E".into()]);
    let password = std::env::var_os("NODE_WATCHER_IPMI_PASSWORD")?;
    Some(Command::new(program).args(arguments).env("IPMITOOL_PASSWORD", password).exec())
}

/// The command that prints the system's GUID, and its standard input.
pub(super) fn guid_command(config: &FenceConfig, device: &Device) -> Result<(Vec<String>, String)> {
    let name = config.agent_name();
    let is_by_default = name == "fence_ipmilanplus" || name.starts_with("fence_ilo");
    let is_lanplus = device.get("lanplus").map_or(is_by_default, |it| {
        ["1", "yes", "on", "true"].contains(&it.to_lowercase().as_str())
    });
    let host = device.get("ip").context("its device has no ip")?;
    let mut command = vec![device.get("ipmitool_path").unwrap_or("ipmitool"), "-H", host];
    command.extend(["-I", if is_lanplus { "lanplus" } else { "lan" }, "-f", "/dev/stdin"]);
    for (option, flag) in FLAGS {
        command.extend(device.get(option).into_iter().flat_map(|value| [flag, value]));
    }
    // Get System GUID, unparsed: versions of ipmitool disagree on how to print it.
    command.extend(["raw", "0x06", "0x37"]);
    let password = format!("{}\n", device.get("password").unwrap_or_default());
    Ok((command.into_iter().map(str::to_owned).collect(), password))
}

/// Whether the printed bytes are that UUID. BMCs use the byte order of SMBIOS, IPMI or RFC 4122.
pub(super) fn is_guid_of(printed: &str, uuid: &str) -> Result<bool> {
    let guid = hex::decode(printed.split_whitespace().collect::<String>()).unwrap_or_default();
    ensure!(guid.len() == 16, "the BMC's answer is no GUID");
    ensure!(guid.iter().any(|byte| *byte != guid[0]), "the BMC has no GUID");
    let (mut smbios, mut ipmi) = (guid.clone(), guid.clone());
    for field in [0..4, 4..6, 6..8] {
        smbios[field].reverse();
    }
    ipmi.reverse();
    let wanted = uuid.replace('-', "").to_lowercase();
    Ok([guid, smbios, ipmi].iter().any(|it| hex::encode(it) == wanted))
}
