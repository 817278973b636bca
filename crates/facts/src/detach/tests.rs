use serde_json::{Value, json};

use super::Answer::{No, Unknown, Yes};
use super::*;
use crate::decode_any;

const WWID: &str = "naa.600a098038304437415d4b6a59684a52";

/// `name` is an instance name, such as `sda@1`.
fn device(name: &str) -> Value {
    let (name, diskseq) = name.split_once('@').unwrap();
    let (minor, diskseq) = (crc32fast::hash(name.as_bytes()), diskseq.parse::<u64>().unwrap());
    json!({ "path": format!("/dev/{name}"), "major": 8, "minor": minor, "diskseq": diskseq })
}

fn disk(serial: &str, path: &str, free: bool) -> Value {
    json!({ "serial": serial, "paths": [device(path)], "free": free })
}

fn with(mut value: Value, changes: Value) -> Value {
    value.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    value
}

/// `state` is a verdict, `fenced` or `removed`.
fn volume(name: &str, state: &str, disk: &Value) -> Value {
    let verdict = match state {
        "fenced" | "gone" => json!({ "verdict": "gone", "proof": "exclusive-open" }),
        "removed" => json!({ "verdict": "gone", "proof": "device-removed" }),
        _ => json!({ "verdict": state, "holders": [], "reason": "why", "lasting": false }),
    };
    let rest = json!({
        "id": name, "type": "block", "role": "managed", "source": name, "devices": [device(name)],
        "disks": [disk], "mount_points": [], "fenced": state == "fenced", "writeback": "unknown",
        "uuid": format!("uuid-of-{name}"),
    });
    with(rest, verdict)
}

/// A filesystem on the whole disk with the serial `s`.
fn whole(name: &str, state: &str) -> Value {
    volume(name, state, &disk("s", name, matches!(state, "fenced" | "gone" | "removed")))
}

fn says(volume: Value) -> Value {
    json!({ "kind": "volume", "volume": volume })
}

fn ends(detach: bool, volumes: &[Value], exceptions: &[Value]) -> Value {
    json!({
        "kind": "final", "trigger": "shutdown", "shutdown": "poweroff", "outcome": "drained",
        "detach": detach, "hurried": false, "milliseconds": 1, "unfinished": [],
        "volumes": volumes, "exceptions": exceptions,
    })
}

fn log(statements: &[Value]) -> Vec<Record> {
    let record = |(index, statement): (usize, &Value)| {
        let envelope =
            json!({ "seq": index + 1, "time": "", "node": "n", "boot_id": "a", "key": "" });
        serde_json::from_value(with(envelope, statement.clone())).unwrap()
    };
    statements.iter().enumerate().map(record).collect()
}

/// `name` is such as `serial=s`.
fn ask(facts: &[Record], name: &str, node: NodeState) -> Decision {
    let (kind, name) = name.split_once('=').unwrap();
    decide(facts, &Subject::parse(kind, name.as_bytes()).unwrap(), node)
}

/// The answer after each statement.
fn answers(statements: &[Value], name: &str) -> Vec<Answer> {
    let facts = log(statements);
    (1..=facts.len()).map(|end| ask(&facts[..end], name, NodeState::MayBeRunning).answer).collect()
}

#[test]
fn only_a_fence_or_a_removal_authorises_and_only_until_the_next_fact() {
    let states = ["gone", "fenced", "unknown", "fenced", "held", "fenced", "gone", "removed"];
    let statements = states.map(|state| says(whole("sda@1", state)));
    for name in ["serial=s", "uuid=UUID-OF-SDA@1"] {
        assert_eq!(answers(&statements, name), [No, Yes, No, Yes, No, Yes, No, Yes], "{name}");
    }
    assert_eq!(answers(&statements, "serial=other"), [Unknown; 8]);
}

#[test]
fn a_decision_carries_the_fact_that_says_so() {
    let facts = log(&[says(whole("sda@1", "gone")), says(whole("sda@1", "fenced"))]);
    assert_eq!(ask(&facts, "serial=s", NodeState::MayBeRunning).facts, facts[1..]);
}

#[test]
fn the_order_of_delivery_and_repeats_change_nothing() {
    let facts = log(&[says(whole("sda@1", "fenced")), says(whole("sda@1", "held"))]);
    let shuffled = [1, 0, 0].map(|index| facts[index].clone());
    assert_eq!(ask(&shuffled, "serial=s", NodeState::MayBeRunning).answer, No);
}

#[test]
fn a_fact_of_an_earlier_boot_authorises_nothing() {
    let next_boot = json!({ "kind": "boot-started", "boot_id": "b" });
    assert_eq!(answers(&[says(whole("sda@1", "fenced")), next_boot], "serial=s"), [Yes, No]);
}

#[test]
fn the_fact_of_a_partition_is_not_that_of_its_disk() {
    let partition = says(volume("sda1@1", "fenced", &disk("s", "sda@1", false)));
    let statements = [partition, says(whole("sda@1", "fenced"))];
    for name in ["serial=s", "uuid=uuid-of-sda1@1"] {
        assert_eq!(answers(&statements, name), [No, Yes], "{name}");
    }
}

#[test]
fn use_of_any_volume_on_a_disk_ends_its_authorisation() {
    let partition = |state| says(volume("sda2@1", state, &disk("s", "sda@1", false)));
    let statements = [says(whole("sda@1", "fenced")), partition("mounted"), partition("gone")];
    assert_eq!(answers(&statements, "serial=s"), [Yes, No, No]);
}

#[test]
fn the_removal_of_an_old_instance_does_not_outlast_the_use_of_a_new_one() {
    let statements = [says(whole("sda@1", "removed")), says(whole("sdb@2", "mounted"))];
    assert_eq!(answers(&statements, "serial=s"), [Yes, No]);
}

#[test]
fn namespaces_with_one_serial_answer_for_it_only_together() {
    let namespace = |name: &str, other: &str| {
        let names = json!({ "wwid": format!("eui.{name}"), "same_serial": [other] });
        says(volume(name, "fenced", &with(disk("s", name, true), names)))
    };
    let statements = [namespace("nvme0n1@1", "nvme0n2@2"), namespace("nvme0n2@2", "nvme0n1@1")];
    assert_eq!(answers(&statements, "serial=s"), [No, Yes]);
    assert_eq!(answers(&statements, "wwid=eui.nvme0n1@1"), [Yes, Yes]);
    assert_eq!(answers(&statements, "wwid=eui.nvme0n2@2"), [Unknown, Yes]);
}

#[test]
fn clones_with_one_uuid_answer_for_it_only_together() {
    let clone = |name: &str, other: &str| {
        let volume = volume(name, "fenced", &disk(name, name, true));
        says(with(volume, json!({ "uuid": "u", "same_uuid": [other] })))
    };
    let statements = [clone("sda@1", "sdb@2"), clone("sdb@2", "sda@1")];
    assert_eq!(answers(&statements, "uuid=u"), [No, Yes]);
    assert_eq!(answers(&statements, "serial=sda@1"), [Yes, Yes]);
}

#[test]
fn a_wwid_is_found_as_sysfs_udev_and_multipath_write_it() {
    let disk = with(disk("s", "sda@1", true), json!({ "wwid": WWID }));
    let statements = [says(volume("sda@1", "fenced", &disk))];
    for prefix in ["naa.", "0x", "wwn-0x", "3", "mpath-3", ""] {
        let name = format!("wwid={prefix}{}", WWID[4..].to_uppercase());
        assert_eq!(answers(&statements, &name), [Yes], "{name}");
    }
    assert_eq!(answers(&statements, &format!("wwid={}", &WWID[..20])), [Unknown]);
}

#[test]
fn a_final_fact_authorises_a_volume_on_a_fenced_disk_until_it_is_retracted() {
    let (part, disk) =
        ([volume("sda1@1", "gone", &disk("s", "sda@1", false))], whole("sda@1", "fenced"));
    let statements = [
        says(disk),
        ends(false, &part, &[]),
        ends(true, &[], &part),
        ends(true, &part, &[]),
        json!({ "kind": "retraction", "reason": "another disk is detached" }),
    ];
    assert_eq!(answers(&statements, "uuid=uuid-of-sda1@1"), [Unknown, No, No, Yes, No]);
    // The fence's own fact stands throughout.
    assert_eq!(answers(&statements, "serial=s"), [Yes; 5]);
}

#[test]
fn a_final_fact_authorises_nothing_that_can_be_mounted_again() {
    let remote =
        json!({ "type": "network", "devices": [], "disks": [], "claims": [{ "handle": "h" }] });
    let statements =
        [ends(true, &[whole("sda@1", "gone"), with(whole("nfs@2", "gone"), remote)], &[])];
    assert_eq!(answers(&statements, "serial=s"), [No]);
    assert_eq!(answers(&statements, "handle=h"), [No]);
}

#[test]
fn a_shutdown_without_a_detach_counts_only_once_the_node_is_down() {
    let part = |state| volume("sda1@1", state, &disk("s", "sda@1", false));
    let claimed = |state| with(part(state), json!({ "claims": [{ "handle": "vol-1" }] }));
    let answer = |state, node| {
        ask(&log(&[ends(false, &[claimed(state)], &[])]), "handle=vol-1", node).answer
    };
    assert_eq!(answer("gone", NodeState::MayBeRunning), No);
    assert_eq!(answer("gone", NodeState::Down), Yes);
    assert_eq!(answer("unknown", NodeState::Down), No);
}

#[test]
fn of_a_real_log_of_version_0_1_0_only_a_fenced_whole_virtio_disk_is_trusted() {
    let file =
        include_bytes!("../../../../node-watcher/tests/release/stored/facts-at-power-off.log");
    let facts = decode_any(file).unwrap().facts;
    let answer = |name: &str| ask(&facts, name, NodeState::MayBeRunning).answer;
    assert_eq!(answer("serial=whole"), Yes);
    // Unfenced in a final fact with `detach`; a fenced partition; a removal that may have a twin.
    assert_eq!(["serial=data", "serial=parted", "serial=removed"].map(answer), [No; 3]);
    assert_eq!(answer("uuid=7e5d3230-6aef-4afb-acc5-1b129ede0b89"), No);
    // Fact 13 drops the fence that fact 12 has told of.
    let until = |end: usize| ask(&facts[..end], "serial=whole", NodeState::MayBeRunning).answer;
    assert_eq!([10, 12, 13].map(until), [No, Yes, No]);
}

#[test]
fn version_0_1_0_did_not_look_at_the_other_ways_to_a_scsi_or_nvme_disk() {
    for (name, expected) in [("vdb@1", Yes), ("sdb@1", No), ("nvme0n1@1", No)] {
        let devices = [with(device(name), json!({ "serial": "s" }))];
        let old = with(whole(name, "fenced"), json!({ "disks": [], "devices": devices }));
        assert_eq!(answers(&[says(old)], "serial=s"), [expected], "{name}");
    }
}
