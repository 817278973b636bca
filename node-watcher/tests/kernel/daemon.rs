//! The daemon where there is no logind: everything but the hold.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::Value;

use crate::machine::{Machine, until};

fn verdicts(machine: &Machine) -> Vec<String> {
    let facts = machine.facts();
    facts.iter().filter_map(|fact| fact["volume"]["verdict"].as_str()).map(str::to_owned).collect()
}

#[test]
fn it_runs_without_logind_and_says_what_it_lacks() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    until("the complaint", || {
        machine.sh("nw status").contains("D-Bus cannot be reached").then_some(())
    });
    assert_eq!(machine.json("nw status").1["hold"]["state"], "unarmed");
    assert!(machine.http("GET /metrics").contains("node_watcher_hold_state{state=\"unarmed\"} 1"));
    assert!(machine.http("GET /healthz").starts_with("HTTP/1.1 200"));
    assert!(machine.http("GET /v1/facts?since=0").contains("boot-started"));
    assert!(machine.http("GET /v1/facts?since=x").starts_with("HTTP/1.1 400"));
    assert!(machine.http("POST /v1/status").starts_with("HTTP/1.1 405"));

    let (status, output) = machine.try_sh("nw run");
    assert!(status == 1 && output.contains("another node-watcher is running"), "{output}");
}

#[test]
fn a_gone_outlives_a_crash_and_a_mount_supersedes_it() {
    let machine = Machine::new();
    machine.sh("mount $DEV mnt");
    let daemon = machine.daemon();
    let holder = machine.holder("cd mnt; exec");
    machine.sh("umount -l mnt");
    drop(daemon);

    let daemon = machine.daemon();
    assert_eq!(machine.json("nw check mnt").1["holders"][0]["pid"], holder.0.id());
    assert!(verdicts(&machine).is_empty());
    drop(holder);
    machine.sh("nw check mnt --wait 30s");
    drop(daemon);
    assert_eq!(verdicts(&machine), ["gone"]);

    machine.sh("mount $DEV mnt");
    let _daemon = machine.daemon();
    until("the second fact", || (verdicts(&machine) == ["gone", "mounted"]).then_some(()));
}

#[test]
fn with_a_full_state_disk_no_gone_goes_out() {
    let machine = Machine::new();
    machine.sh(
        "mkdir state; mount -t tmpfs -o size=64k full state; head -c 64k /dev/zero >state/fill",
    );
    machine.sh("mount $DEV mnt");
    let _daemon = machine.daemon();
    let (status, output) = machine.try_sh("umount mnt; nw check mnt");
    assert!(status == 3 && output.contains("No space left"), "{output}");
    assert!(machine.sh("nw status").contains("no volume can be declared gone"));

    machine.sh("rm state/fill; nw check mnt");
    assert_eq!(verdicts(&machine), ["gone"]);
}

#[test]
fn a_hostile_path_stays_text_everywhere() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    let _events =
        machine.spawn(r#"exec "$NW" --config config.toml events --all --json >events 2>ready"#);
    until("the stream", || (machine.try_sh("test -s ready").0 == 0).then_some(()));
    let set = r"name=$'a b\n\e[2J\xff\\'";
    machine.sh(&format!(r#"{set}; mkdir "$name"; mount $DEV "$name""#));
    let escaped = r"a b\x0a\x1b[2J\xff\\";
    assert!(machine.sh("nw volumes").contains(escaped));
    assert!(machine.sh(&format!(r#"{set}; umount "$name"; nw check "$name""#)).contains("is gone"));
    until("the event", || machine.sh("cat events").contains("mount-removed").then_some(()));
    for output in [machine.sh("nw facts"), machine.sh("cat daemon.log")] {
        assert!(output.contains(escaped) && !output.contains('\u{1b}'), "{output}");
    }
    assert!(!machine.http("GET /metrics").contains("a b"));
}

#[test]
fn a_webhook_is_retried_until_it_answers_and_hears_of_the_resume() {
    let machine = Machine::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    machine.configure(&format!(
        "[external]\nwebhook = 'http://{}/secret'",
        server.local_addr().unwrap()
    ));
    let serve = |status: &str| -> Value {
        let mut stream = BufReader::new(server.accept().unwrap().0);
        let head: Vec<String> =
            stream.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
        assert_eq!(head[0], "POST /secret HTTP/1.1");
        let body = stream.by_ref().lines().next().unwrap().unwrap();
        write!(stream.get_mut(), "HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n").unwrap();
        serde_json::from_str(&body).unwrap()
    };
    machine.sh("mount $DEV mnt");
    let _daemon = machine.daemon();
    let mut drain = machine.spawn(r#"exec "$NW" --config config.toml drain >progress"#);

    serve("500 No");
    until("the failure", || machine.sh("nw status").contains("answered 500").then_some(()));
    assert_eq!(serve("204 Yes")["volumes"][0]["source"], machine.device);
    machine.sh("nw confirm; umount mnt");
    assert!(drain.0.wait().unwrap().success());
    assert_eq!(machine.facts().last().unwrap()["detach"], false);
    assert!(!machine.sh("cat progress daemon.log; nw config show").contains("secret"));

    let mut resume = machine.spawn(r#"exec "$NW" --config config.toml resume >/dev/null"#);
    assert_eq!(serve("200 OK")["event"], "resume");
    assert!(resume.0.wait().unwrap().success());
}

#[test]
fn the_probes_follow_a_double_forked_orphan_on_this_kernel() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    let orphan: u64 =
        machine.sh("mkfifo end; (cat end >/dev/null 2>&1 & echo $!)").parse().unwrap();
    let find = || {
        let list = machine.json("nw ps").1;
        assert_eq!(list["source"], "ebpf", "{}", machine.sh("nw status"));
        let processes = list["processes"].as_array().unwrap();
        processes.iter().find(|it| it["pid"] == orphan).cloned()
    };
    let found = until("the exec", || find().filter(|process| process["name"] == "cat"));
    let status = fs::read_to_string(format!("/proc/{orphan}/status")).unwrap();
    assert!(status.contains(&format!("PPid:\t{}\n", found["ppid"])), "{found} in {status}");
    machine.sh(": >end");
    until("the exit", || find().is_none().then_some(()));
}
