//! The daemon's picture of the mount table, with the kernel's mount events and without.

use crate::machine::{Machine, Process, until};

const WITHOUT_EVENTS: &str =
    concat!("python3 ", env!("CARGO_MANIFEST_DIR"), "/../tests/guest/without_fanotify.py");

fn each_way(story: fn(&Machine, &Process)) {
    for wrapper in ["", WITHOUT_EVENTS] {
        let machine = Machine::new();
        machine.sh("mkdir -p pods; mount -t tmpfs pods pods");
        story(&machine, &machine.daemon_under(wrapper));
        machine.sh("umount -R pods");
    }
}

/// Each mounted volume's id, and where the daemon has it.
fn mounted(machine: &Machine) -> Vec<(String, Vec<String>)> {
    let volumes = machine.json("nw volumes").1;
    let volumes = volumes["volumes"].as_array().unwrap().iter();
    let ours = volumes.filter(|it| it["source"] == machine.device && it["verdict"] == "mounted");
    ours.map(|it| {
        (it["id"].to_string(), serde_json::from_value(it["mount_points"].clone()).unwrap())
    })
    .collect()
}

fn agrees(machine: &Machine, after: &str) {
    machine.sh(after);
    let listed = machine.sh("findmnt -lno TARGET -S $DEV || true");
    let mut truth: Vec<&str> = listed.lines().collect();
    let mut points: Vec<String> = mounted(machine).into_iter().flat_map(|it| it.1).collect();
    truth.sort_unstable();
    points.sort_unstable();
    assert_eq!(points, truth, "after `{after}`");
}

#[test]
fn a_volume_is_followed_through_binds_moves_and_lazy_unmounts() {
    each_way(|machine, _| {
        for step in [
            "mkdir pods/{a,b,c}; mount -t tmpfs a pods/a; mkdir 'pods/a/my data'; mount $DEV 'pods/a/my data'",
            "mount --bind 'pods/a/my data' pods/b; mount -o remount,bind,ro pods/b",
            "mount --move pods/a pods/c",
            "umount -l pods/c",
            "umount pods/b",
            "for _ in {1..30}; do mount $DEV pods/b; umount pods/b; done; mount $DEV pods/a",
            "umount pods/a",
        ] {
            agrees(machine, step);
        }
    });
}

#[test]
fn another_disk_with_the_very_same_line_is_another_volume() {
    each_way(|machine, daemon| {
        agrees(machine, "losetup -d $DEV; losetup -r $DEV disk; mount -r $DEV mnt");
        let (before, pid) = (mounted(machine), daemon.0.id());
        // Changing a loop device's file makes it a new disk, and keeps it ours meanwhile.
        let swap = "python3 -c 'import fcntl, os, sys; fcntl.ioctl(os.open(sys.argv[1], 0), 0x4C06, os.open(\"clone\", 0))' $DEV";
        agrees(
            machine,
            &format!(
                "kill -STOP {pid}; umount mnt; cp disk clone; {swap}; mount -r $DEV mnt; kill -CONT {pid}"
            ),
        );
        assert_ne!(mounted(machine), before);
        machine.sh("umount mnt");
    });
}

#[test]
fn more_changes_than_the_kernel_queues_lose_no_volume() {
    each_way(|machine, daemon| {
        let pid = daemon.0.id();
        // Each recursive bind doubles the tree.
        let flood = "mkdir pods/t; mount -t tmpfs t pods/t; for n in {1..14}; do mkdir pods/t/$n; mount --rbind pods/t pods/t/$n; done; umount -l pods/t";
        agrees(machine, &format!("kill -STOP {pid}; {flood}; mount $DEV mnt; kill -CONT {pid}"));
        agrees(machine, "umount mnt");
    });
}

#[test]
fn a_mount_takes_a_gone_back_with_nobody_asking() {
    each_way(|machine, _| {
        agrees(machine, "mount $DEV mnt");
        machine.sh("umount mnt; nw check mnt --wait 30s; mount $DEV mnt");
        until("the fact", || {
            machine
                .sh("cat daemon.log")
                .lines()
                .find(|it| it.contains("Fact 3") && it.ends_with("is mounted"))
                .map(drop)
        });
        machine.sh("umount mnt");
    });
}

#[test]
fn release_plans_from_the_whole_table() {
    each_way(|machine, _| {
        agrees(machine, "mount $DEV mnt; mkdir -p mnt/inner; mount -t tmpfs inner mnt/inner");
        assert!(machine.sh("nw release mnt --no-fence").contains("is gone"));
    });
}
