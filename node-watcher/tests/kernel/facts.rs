//! Fences, and facts on their way to a consumer.

use std::fs;

use nix::mount::{MsFlags, mount, umount};
use serde_json::Value;

use crate::machine::{Machine, until};

/// Checks each fact against the published schema, and its signature by the published recipe,
/// with tools that share no code with the daemon.
const CONSUMER: &str = r#"
import json, jsonschema, subprocess, sys
schema = json.load(open(sys.argv[1]))
for fact in map(json.loads, sys.stdin):
    jsonschema.validate(fact, schema)
    open("signature", "wb").write(bytes.fromhex(fact.pop("signature")))
    open("public", "wb").write(bytes.fromhex("302a300506032b6570032100" + fact["key"]))
    text = json.dumps(fact, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    open("message", "wb").write(b"node-watcher-fact-1\n" + text.encode())
    verify = "openssl pkeyutl -verify -pubin -keyform DER -inkey public -rawin -in message -sigfile signature"
    subprocess.run(verify.split(), check=True, stdout=subprocess.DEVNULL)
    print(fact["kind"])
"#;

/// Takes facts over TLS into the file `received`. It refuses them while the file `down` exists.
const RECEIVER: &str = r#"
import http.server, os, ssl
class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, down = self.rfile.read(int(self.headers["Content-Length"])), os.path.exists("down")
        if not down:
            with open("received", "ab") as file:
                file.write(body)
        self.send_response(503 if down else 204)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 0), Receiver)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem", "server.key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
"#;

fn states(machine: &Machine) -> Vec<String> {
    let facts = machine.facts();
    let volumes = facts.iter().map(|fact| &fact["volume"]).filter(|volume| !volume.is_null());
    volumes.map(|it| format!("{} {}", it["verdict"].as_str().unwrap(), it["fenced"])).collect()
}

#[test]
fn a_fenced_volume_cannot_be_mounted_until_the_fence_is_dropped() {
    let machine = Machine::new();
    let daemon = machine.daemon();
    machine.sh("mount $DEV mnt; nw volumes; umount mnt; nw release $DEV");
    assert_ne!(machine.try_sh("mount $DEV mnt").0, 0);
    drop(daemon);
    assert_ne!(machine.try_sh("mount $DEV mnt").0, 0);
    assert_eq!(machine.json("nw check $DEV").1["fenced"], true);

    // A plain open gets past a fence, and has to be told.
    let _daemon = machine.daemon();
    let intruder = machine.holder("exec 3<>$DEV; exec");
    assert_eq!(machine.try_sh("nw check $DEV").0, 1);
    drop(intruder);
    machine.sh("nw check $DEV --wait 30s; nw unfence $DEV; mount $DEV mnt");
    let states = states(&machine);
    assert_eq!(states[..2], ["gone true", "held false"]);
    assert!(states.ends_with(&["gone true".into(), "unknown false".into()]), "{states:?}");
}

#[test]
fn ten_thousand_mounts_and_unmounts_beside_the_daemon_all_succeed() {
    let machine = Machine::new();
    // Without a journal, a cycle takes a fraction of the time.
    machine.sh("mke2fs -qF -t ext4 -O ^has_journal $DEV");
    let _daemon = machine.daemon();
    let point = machine.dir.join("mnt");
    for cycle in 0..10_000 {
        let none: Option<&str> = None;
        mount(Some(machine.device.as_str()), &point, Some("ext4"), MsFlags::MS_RDONLY, none)
            // Now and then the daemon is sure to see it, and so to look into it.
            .inspect(|()| drop((cycle % 100 == 0).then(|| machine.sh("nw volumes"))))
            .and_then(|()| umount(&point))
            .unwrap_or_else(|error| panic!("cycle {cycle}: {error}"));
    }
    let seen = machine.sh("grep -c 'is mounted, and managed' daemon.log");
    assert!(seen.parse::<u32>().unwrap() >= 50, "the daemon was hardly watching: {seen}");
}

#[test]
fn every_kind_of_fact_fits_the_schema_and_verifies_off_the_node() {
    let machine = Machine::new();
    machine.configure("[facts]\nkeep = 10");
    let _daemon = machine.daemon();
    machine.sh("nw facts key >keys; nw facts rotate-key; nw drain --detach; nw confirm");
    until("the drain", || machine.sh("nw status").contains("ended").then_some(()));
    machine.sh("nw resume; mkdir café; for _ in $(seq 12); do mount $DEV café; nw volumes; umount café; nw check café --wait 30s; done");
    fs::write(machine.dir.join("consumer.py"), CONSUMER).unwrap();
    let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/fact.schema.json");
    let kinds = machine
        .sh(&format!("nw facts --json >facts; /usr/bin/python3 consumer.py {schema} <facts"));
    for kind in ["boot-started", "key-rotated", "final", "volume", "checkpoint"] {
        assert!(kinds.contains(kind), "no {kind} in {kinds}");
    }

    machine.sh("nw facts verify --keys keys; nw facts verify state/facts.log --keys keys; nw facts verify - --keys keys <facts");
    machine.sh("nw facts verify facts --keys new --trust-on-first-use; cmp keys new");
    let count =
        |copy: &str| machine.sh(&format!("{copy} state/facts.log | nw facts verify - --keys keys"));
    assert_eq!(count("head -c -1"), count("cat"), "a last line without its newline was left out");
    for (spoil, flaw) in [
        ("head -c -20 state/facts.log", "authorise nothing"),
        ("sed 's/\"fenced\":false/\"fenced\":true/' facts", "bad signature"),
        ("grep -v '\"final\"' facts", "are missing"),
        ("echo \"other $(cut -d ' ' -f 2 new)\" >keys; cat facts", "not enrolled"),
    ] {
        let (status, output) = machine.try_sh(&format!("{spoil} | nw facts verify - --keys keys"));
        assert!(status == 1 && output.contains(flaw), "{spoil}: {output}");
    }
}

#[test]
fn a_long_poll_returns_with_the_next_fact() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    std::thread::scope(|scope| {
        let poll = scope.spawn(|| machine.http("GET /v1/facts?since=1&wait=60"));
        assert!(
            machine.http("GET /v1/facts?since=1&wait=1").ends_with("{\"facts\":[],\"next\":1}\n")
        );
        machine.sh("nw facts rotate-key");
        assert!(poll.join().unwrap().contains("key-rotated"));
    });
    assert!(machine.http("GET /v1/facts?since=99").starts_with("HTTP/1.1 409"));
}

#[test]
fn the_webhook_gets_every_fact_in_order_through_an_outage_and_a_crash() {
    let machine = Machine::new();
    machine.sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
         $new -subj /CN=ca -keyout ca.key -out ca.pem
         $new -subj /CN=other -keyout other.key -out trusted.pem
         $new -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
    fs::write(machine.dir.join("receiver.py"), RECEIVER).unwrap();
    let _receiver = machine.spawn("exec /usr/bin/python3 receiver.py >port 2>/dev/null");
    let port = until("the receiver", || {
        Some(machine.try_sh("cat port").1).filter(|it| it.parse::<u16>().is_ok())
    });
    let dir = machine.dir.display();
    machine.configure(&format!(
        "[facts]\nwebhook = 'https://127.0.0.1:{port}/'\nca_file = '{dir}/trusted.pem'"
    ));
    let complains = |of: &str| until(of, || machine.sh("nw status").contains(of).then_some(()));

    let daemon = machine.daemon();
    complains("certificate");
    machine.sh("! test -e received; cp ca.pem trusted.pem; mount $DEV mnt; nw volumes; umount mnt; nw release $DEV");
    until("delivery", || (machine.json("nw status").1["last_delivered"] == 2).then_some(()));

    // The receiver believes in the fence, so the fence stays while it cannot be told otherwise.
    let (status, output) = machine.try_sh("touch down; nw unfence $DEV");
    assert!(status == 1 && output.contains("has not been acknowledged"), "{output}");
    assert_ne!(machine.try_sh("mount $DEV mnt").0, 0);
    drop(daemon);
    machine.sh("rm down");
    let _daemon = machine.daemon();
    until("the fence to fall", || (machine.try_sh("mount $DEV mnt").0 == 0).then_some(()));
    let mut received: Vec<Value> =
        machine.sh("cat received").lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    received.dedup();
    assert_eq!(received, machine.facts());
}
