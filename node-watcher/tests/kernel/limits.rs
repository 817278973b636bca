//! Input beyond the sizes in docs/limits.md, with a cap on the program's memory and time.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use crate::machine::{Machine, until};

const GIGABYTE: &str = "prlimit --data=1000000000";

/// Runs a verb that has to fail, and returns what it printed.
fn refusal(machine: &Machine, verb: &str) -> String {
    let script = format!(r#"timeout 60 {GIGABYTE} "$NW" --config config.toml {verb}"#);
    let (status, said) = machine.try_sh(&script);
    assert!(matches!(status, 1 | 2), "`{verb}` exited {status}:\n{said}");
    said
}

/// The address of a server on loopback whose every answer has no end.
fn endless_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten().take(20) {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let _ = client.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
            let spaces = vec![b' '; 1 << 20];
            let _ = (0..2000).try_for_each(|_| client.write_all(&spaces));
        }
    });
    address
}

#[test]
fn a_mount_table_over_the_limit_is_refused_while_status_answers_and_nothing_is_gone() {
    let machine = Machine::new();
    // 8,500 mount points of 32 kB each.
    machine.sh(r#"mount $DEV mnt; mkdir deep; mount -t tmpfs deep deep; cd deep
        python3 -c 'if True:
            import ctypes, os
            for _ in range(128):
                os.mkdir("x" * 250); os.chdir("x" * 250)
            for name in (b"%d" % it for it in range(8500)):
                os.mkdir(name); assert ctypes.CDLL(None).mount(name, name, None, 4096, None) == 0'"#);
    let lazily = nix::mount::MntFlags::MNT_DETACH;
    let daemon = machine.daemon_under(GIGABYTE);
    let status = machine.sh(r#"timeout 30 "$NW" --config config.toml status"#);
    machine.sh("nw drain --detach --deadline 2s; nw confirm");
    let outcome = until("the drain's end", || {
        machine.json("nw status").1["drain"]["outcome"].as_str().map(str::to_owned)
    });
    drop(daemon);
    nix::mount::umount2(&machine.dir.join("deep"), lazily).unwrap();
    assert!(status.contains("the mount table is larger than 256 MiB"), "{status}");
    assert_ne!(outcome, "drained");
    assert!(machine.facts().iter().all(|it| it["verdict"] != "gone" && it["detach"] != true));
}

#[test]
fn a_huge_configuration_is_refused_by_name() {
    let machine = Machine::new();
    machine.sh("mkdir config.d; truncate -s 10G config.d/huge.toml");
    let said = refusal(&machine, "config check");
    assert!(said.contains("huge.toml") && said.contains("1 MiB"), "{said}");
}

#[test]
fn an_endless_answer_from_an_orchestrator_is_refused() {
    let (machine, address) = (Machine::new(), endless_server());
    let write = |name: &str, text: String| std::fs::write(machine.dir.join(name), text).unwrap();
    write("config.toml", format!("orchestrator.kind = 'nomad'\nnomad.address = '{address}'"));
    let said = refusal(&machine, "roll status");
    assert!(said.contains("limit") || said.contains("larger"), "{said}");

    let kubeconfig = machine.dir.join("kubeconfig");
    write(
        "kubeconfig",
        format!(
            "current-context: a\ncontexts: [{{name: a, context: {{cluster: a}}}}]\n\
             clusters: [{{name: a, cluster: {{server: '{address}'}}}}]"
        ),
    );
    write(
        "config.toml",
        format!("orchestrator.kind = 'kubernetes'\nkubernetes.kubeconfig = {kubeconfig:?}"),
    );
    let said = refusal(&machine, "roll status");
    assert!(said.contains("limit") || said.contains("larger"), "{said}");
}

#[test]
fn clients_beyond_the_limits_wait_and_are_served_once_others_leave() {
    let machine = Machine::new();
    let daemon = machine.daemon_under(GIGABYTE);
    let address = machine.json("nw status").1["listen"].as_str().unwrap().to_owned();
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", daemon.0.id())).unwrap().count();
    let before = descriptors();
    let socket = machine.dir.join("run/socket");
    let local: Vec<UnixStream> = (0..300).map(|_| UnixStream::connect(&socket).unwrap()).collect();
    let remote: Vec<TcpStream> = (0..100).map(|_| TcpStream::connect(&address).unwrap()).collect();
    until("the clients to be accepted", || (descriptors() > before + 300).then_some(()));
    assert!(descriptors() < before + 256 + 64 + 20);
    drop((local, remote));
    assert!(machine.http("GET /metrics").starts_with("HTTP/1.1 200"));
}
