//! `check`, with no daemon.

use crate::machine::Machine;

#[test]
fn each_verdict_has_its_exit_status() {
    let machine = Machine::new();
    machine.sh("mount $DEV mnt; ln -s $DEV link");
    for target in ["$DEV", "link", "mnt", "$DIR//mnt/"] {
        let (status, found) = machine.json(&format!("nw check {target}"));
        assert_eq!((status, &found["verdict"]), (1, &"mounted".into()), "{target}");
    }
    machine.sh("umount mnt");
    let (status, found) = machine.json("nw check $DEV");
    assert_eq!((status, &found["proof"]), (0, &"exclusive-open".into()), "{found}");
    for target in ["mnt", "disk", "/dev/no-such-disk"] {
        assert_eq!(machine.json(&format!("nw check {target}")).0, 3, "{target}");
    }
    assert_eq!(machine.try_sh("nw check").0, 2);
    assert_eq!(machine.try_sh("nw check $DEV --wait soon").0, 2);
}

#[test]
fn a_volume_that_has_left_the_mount_table_is_held_until_its_holder_ends() {
    let cases = [
        ("open-file", "mount $DEV mnt; exec 3>mnt/f; umount -l mnt; exec"),
        ("working-directory", "mount $DEV mnt; cd mnt; umount -l $DIR/mnt; exec"),
        ("namespace", r#"exec unshare -m sh -c 'mount $DEV mnt; exec "$@"' -"#),
        ("raw-device", "exec 3<$DEV; exec"),
    ];
    let machine = Machine::new();
    for (how, setup) in cases {
        let holder = machine.holder(setup);
        for ebpf in [false, true] {
            machine.configure(&format!("ebpf = {ebpf}"));
            let (status, found) = machine.json("nw check $DEV");
            assert_eq!((status, &found["verdict"]), (1, &"held".into()), "{how}: {found}");
            // Another test's losetup may have the device open for a moment too.
            let named = |it: &serde_json::Value| it["how"] == how && it["pid"] == holder.0.id();
            assert!(found["holders"].as_array().unwrap().iter().any(named), "{how}: {found}");
        }
        drop(holder);
        machine.sh("nw check $DEV --wait 30s");
    }
}

#[test]
fn a_holder_that_no_scan_can_see_still_holds() {
    let machine = Machine::new();
    // The descriptor is in flight on a socket, and so in no process's table.
    let holder = machine.holder(
        r#"exec python3 -c 'import os, socket, sys
a, b = socket.socketpair()
socket.send_fds(a, [b"x"], [os.open(os.environ["DEV"], os.O_RDWR)])
b.set_inheritable(True)
os.execvp(sys.argv[1], sys.argv[1:])'"#,
    );
    assert!(machine.try_sh("nw check $DEV").1.ends_with("held, holder unknown"));
    drop(holder);
    machine.sh("nw check $DEV --wait 30s");
}

#[test]
fn too_little_sight_or_privilege_is_unknown() {
    let machine = Machine::new();
    machine.configure("ebpf = false");
    machine.sh("chmod 755 .; cp $NW binary");
    for (cage, reason) in [
        ("unshare --pid --fork --mount-proc", "without the opener probe"),
        ("setpriv --reuid 65534 --regid 65534 --clear-groups", "Permission denied"),
    ] {
        let (status, output) =
            machine.try_sh(&format!("{cage} ./binary --config config.toml check $DEV"));
        assert!(status == 3 && output.contains(reason), "{cage}: {output}");
    }
}
