//! Reloads, `doctor` and `report`, where there is no systemd.

use crate::machine::{Machine, until};

#[test]
fn a_reload_applies_a_good_configuration_and_keeps_the_old_one_on_a_bad_one() {
    let machine = Machine::new();
    let daemon = machine.daemon();
    let deadline = || machine.json("nw status").1["hold"]["deadline_seconds"].clone();
    machine.configure("[shutdown]\r\ndeadline = '1h30m'\r\n");
    machine.sh("nw reload");
    assert_eq!(deadline(), 5400.0);

    machine.configure("[shutdown]\ndeadline = 90");
    machine.sh(&format!("kill -HUP {}", daemon.0.id()));
    until("the refusal", || machine.sh("cat daemon.log").contains("stays in force").then_some(()));
    machine.configure("");
    assert_eq!(deadline(), 5400.0);
    assert!(machine.sh("nw status").contains("config.toml:10: shutdown.deadline"));
    assert_eq!(
        machine.sh(&format!("nw reload >/dev/null; cat /proc/{}/comm", daemon.0.id())),
        "node-watcher"
    );
    assert_eq!(deadline(), 300.0);
}

#[test]
fn a_notice_command_that_blocks_ends_with_a_reload_and_with_the_daemon() {
    let machine = Machine::new();
    machine.configure("[hooks]\nnotice = ['sh', '-c', 'echo $$ >>$DIR/pids; exec sleep 600']");
    let daemon = machine.daemon();
    for (line, end) in [(1, "nw reload".to_owned()), (2, format!("kill {}", daemon.0.id()))] {
        let pid = until("the command", || {
            machine.try_sh(&format!("sed -n {line}p pids")).1.parse::<u32>().ok()
        });
        machine.sh(&end);
        let runs = format!("grep -q 'State:.S' /proc/{pid}/status");
        until("its end", || (machine.try_sh(&runs).0 != 0).then_some(()));
    }
}

#[test]
fn a_symlinked_path_with_a_trailing_slash_selects_its_volume() {
    let machine = Machine::new();
    machine.sh("ln -s mnt link; mount $DEV mnt; sed -i \"s|^include.*|include = ['$DIR/link/']|\" config.toml");
    let _daemon = machine.daemon();
    assert!(machine.sh("nw volumes | grep -w $DEV").contains("managed"));
}

#[test]
fn doctor_says_no_where_nothing_holds_a_shutdown() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    let (status, report) = machine.json("nw doctor");
    let findings = report["findings"].as_array().unwrap();
    assert_eq!((status, report["protected"].as_bool()), (1, Some(false)));
    assert!(findings.iter().any(|it| it["check"] == "lock" && it["level"] == "failure"));
    assert!(findings.iter().all(|it| it["fix"].is_string() == (it["level"] != "ok")));
}

#[test]
fn output_fits_a_narrow_terminal_and_has_colour_only_where_it_is_wanted() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    machine.sh("mount $DEV mnt; nw drain --detach; nw confirm; umount mnt");
    until("the report", || machine.try_sh("nw report").1.contains("drained after").then_some(()));
    for verb in ["doctor", "report", "status", "volumes"] {
        let on_terminal = |variables: &str| {
            let line = format!("stty cols 50 rows 20; {variables} $NW --config config.toml {verb}");
            machine.try_sh(&format!("env -u NO_COLOR TERM=xterm script -qc '{line}' /dev/null")).1
        };
        let plain = on_terminal("NO_COLOR=1");
        assert!(
            !plain.contains('\u{1b}') && plain.lines().all(|it| it.chars().count() <= 50),
            "{plain}"
        );
        assert_eq!(
            on_terminal("").contains('\u{1b}'),
            matches!(verb, "doctor" | "report"),
            "{verb}"
        );
        assert!(!machine.try_sh(&format!("nw {verb}")).1.contains('\u{1b}'));
    }
}

#[test]
fn a_timeline_goes_on_through_a_crash() {
    let machine = Machine::new();
    let daemon = machine.daemon();
    machine.sh("mount $DEV mnt; nw drain --detach");
    until("the first note", || {
        machine.try_sh("nw report").1.contains("no end is recorded").then_some(())
    });
    let first = machine.json("nw report").1;
    drop(daemon);
    let _daemon = machine.daemon();
    machine.sh("nw confirm; umount mnt");
    let report = until("the end", || {
        Some(machine.json("nw report").1).filter(|it| it["outcome"] == "drained")
    });
    assert_eq!(report["number"], 1);
    assert_eq!(report["gates"][1]["name"], "confirm");
    assert_eq!(report["gates"][1]["steps"][0], first["gates"][1]["steps"][0]);
    assert!(machine.try_sh("nw report 2").1.contains("there is no report 2"));
}
