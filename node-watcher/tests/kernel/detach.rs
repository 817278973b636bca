//! `facts may-detach` and its route. Loop devices have no serial, so these ask by UUID.

use crate::machine::{Machine, until};

/// The exit status of the command, and the status of the route.
fn ask(machine: &Machine, uuid: &str) -> (i32, String) {
    let status = machine.try_sh(&format!("nw facts may-detach --uuid {uuid}")).0;
    (status, machine.http(&format!("GET /v1/may-detach?uuid={uuid}"))[9..12].to_owned())
}

fn released(machine: &Machine) -> String {
    let uuid = machine.sh("blkid -p -s UUID -o value $DEV");
    machine.sh("mount $DEV mnt; nw volumes; umount mnt; nw release $DEV");
    uuid
}

#[test]
fn the_answer_is_yes_only_while_the_fence_stands_and_nothing_has_got_past_it() {
    let machine = Machine::new();
    let daemon = machine.daemon();
    let uuid = released(&machine);
    let is_yes = || (ask(&machine, &uuid) == (0, "200".into())).then_some(());
    until("a yes", is_yes);
    assert_eq!(ask(&machine, "0-0"), (3, "404".into()));

    // No event tells of a reader.
    let reader = machine.holder("exec 3<$DEV; exec");
    assert_eq!(ask(&machine, &uuid), (1, "409".into()));
    drop(reader);
    until("a yes", is_yes);

    machine.sh("nw unfence $DEV");
    assert_eq!(ask(&machine, &uuid), (1, "409".into()));
    machine.sh("nw release $DEV");
    drop(daemon);
    assert_eq!(machine.try_sh(&format!("nw facts may-detach --uuid {uuid}")).0, 3);
}

#[test]
fn a_question_without_one_name_is_refused() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    for names in ["", "--serial ' '", "--serial a --wwid b", "--serial a facts.log"] {
        assert_eq!(machine.try_sh(&format!("nw facts may-detach {names}")).0, 2, "{names}");
    }
    for query in ["", "?serial=", "?serial=a&wwid=b", "?name=a"] {
        let answer = machine.http(&format!("GET /v1/may-detach{query}"));
        assert!(answer.starts_with("HTTP/1.1 400"), "{query}: {answer}");
    }
}

#[test]
fn a_file_gives_the_same_answer_however_it_was_saved_and_none_if_it_does_not_verify() {
    let machine = Machine::new();
    let daemon = machine.daemon();
    let uuid = released(&machine);
    machine.sh("nw facts key >keys; cp state/facts.log fenced; nw facts --json >fenced.json");
    machine.sh("nw unfence $DEV; cp state/facts.log unfenced");
    drop(daemon);
    for (file, expected) in [
        ("cat fenced", 0),
        ("cat fenced.json", 0),
        (r"(printf '\xef\xbb\xbf'; sed 's/$/ \r/' fenced)", 0),
        ("cat unfenced", 1),
        ("head -c -1 unfenced", 1),
        ("head -c -20 unfenced", 3),
        ("sed 1d fenced.json", 3),
        ("sed s/ext4/ext3/ fenced.json", 3),
        ("true", 3),
    ] {
        let script = format!("{file} | nw facts may-detach --uuid {uuid} - --keys keys");
        let (status, said) = machine.try_sh(&script);
        assert_eq!(status, expected, "{file}: {said}");
    }
}

#[test]
fn a_write_that_our_fence_keeps_in_the_cache_is_flushed_before_the_next_gone() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    released(&machine);
    machine.sh("echo written-late | dd of=$DEV bs=1M seek=15 status=none");
    machine.sh("nw check $DEV --wait 30s; grep -qa written-late disk");
}
