//! Asks a BMC which machine it belongs to. The agents' interface has no such question, so this runs
//! the ipmitool that the IPMI agents run, with the same options.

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

/// The command that prints the system's GUID, and its standard input.
pub fn guid_command(config: &FenceConfig, device: &Device) -> Result<(Vec<String>, String)> {
    let is_lanplus = device.get("lanplus").map_or(config.agent_name() != "fence_ipmilan", |it| {
        ["1", "yes", "on", "true"].contains(&it.to_lowercase().as_str())
    });
    let host = device.get("ip").or(device.get("plug")).context("its device has no ip")?;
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
pub fn is_guid_of(printed: &str, uuid: &str) -> Result<bool> {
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
