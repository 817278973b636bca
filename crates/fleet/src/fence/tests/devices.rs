//! The devices file, and a BMC's GUID.

use crate::fence::config::AgentKind;
use crate::fence::devices::Devices;
use crate::fence::ipmi::is_guid_of;
use crate::fence::record::Machine;

fn input(file: &str, name: &str, instance: &str) -> Result<String, String> {
    let machine = Machine { name: name.into(), instance: instance.into(), ..Machine::default() };
    let device = Devices::parse(file, AgentKind::ByPlug).and_then(|it| it.of(&machine));
    device.map(|it| it.input("status")).map_err(|error| format!("{error:#}"))
}

#[test]
fn a_nodes_options_are_laid_over_those_of_all_however_the_file_was_saved() {
    let file = "[all]\nlogin = 'a'\npasswd = ' b\"'\nlanplus = true\n[nodes.'n.example']\nipaddr = 'h'\nusername = 'c'\n";
    let expected = "action=status\nip=\"h\"\nlanplus=\"1\"\npassword=\" b\"\"\nusername=\"c\"\n";
    for file in [file.to_owned(), format!("\u{feff}{}", file.replace('\n', "\r\n"))] {
        assert_eq!(input(&file, "n.example", "").unwrap(), expected);
    }
    assert!(input(file, "other", "").unwrap_err().contains("no entry"));
}

#[test]
fn a_node_cannot_add_an_option_or_a_second_machine_through_its_own_name_or_id() {
    let file = "[all]\nplug = '{instance}'";
    assert!(input(file, "n", "aws:///zone/i-1").unwrap().contains("plug=\"i-1\"\n"));
    for instance in ["i-1\naction=off", "i-1,i-2", "i-1; reboot", "--help", "", "aws:///"] {
        assert!(input(file, "n", instance).unwrap_err().contains("not safe"), "{instance:?}");
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause_and_without_its_secrets() {
    let cases = [
        ("[all]\npassword = hunter2", "line 2 is not valid TOML"),
        ("[all]\npassword = 'hunter2'", "it names no node"),
        ("[nodes.a]\npassword = ['hunter2']", "has to be text"),
        ("[nodes.a]\npassword = \"hunter2\\naction=on\"", "line break"),
        ("[nodes.a]\nmissing-as-off = false", "is not allowed"),
        ("[nodes.a.example]\nip = 'h'", "put a name that has dots in quotes"),
        ("[node.a]\nip = 'h'", "neither [all] nor"),
        (
            "[nodes.a]\nip = 'h'\npassword = 'hunter2'\n[nodes.b]\nipaddr = 'h'",
            "a and b have the same device",
        ),
    ];
    for (file, cause) in cases {
        let error = input(file, "a", "").unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{file}: {error}");
    }
}

#[test]
fn a_guid_matches_in_each_byte_order_that_bmcs_use_and_in_no_other() {
    let uuid = "00112233-4455-6677-8899-AABBCCDDEEFF";
    for (printed, is_it) in [
        (" 00 11 22 33 44 55 66 77 88 99 aa bb cc dd ee ff\n", true),
        (" 33 22 11 00 55 44 77 66 88 99 aa bb cc dd ee ff\n", true),
        (" ff ee dd cc bb aa 99 88 77 66 55 44 33 22 11 00\n", true),
        (" 00 11 22 33 44 55 66 77 88 99 aa bb cc dd ff ee\n", false),
    ] {
        assert_eq!(is_guid_of(printed, uuid).unwrap(), is_it, "{printed}");
    }
    assert!(is_guid_of(&" 00".repeat(16), &"0".repeat(32)).is_err());
    assert!(is_guid_of("Error", uuid).is_err());
}

#[test]
fn a_bmcs_file_has_no_option_that_hides_a_copied_address_or_shows_a_secret() {
    for (kind, option, cause) in [
        (AgentKind::Redfish, "plug = '{uuid}'", "give the BMC's address as ip"),
        (AgentKind::Ipmi, "port_as_ip = true", "give the BMC's address as ip"),
        (AgentKind::Ipmi, "passwd_script = '/bin/secret'", "ipmitool's command line"),
        (AgentKind::Ipmi, "hexadecimal_kg = '00'", "ipmitool's command line"),
    ] {
        let file = format!("[all]\n{option}\n[nodes.a]\nip = 'h'");
        let error = format!("{:#}", Devices::parse(&file, kind).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}
