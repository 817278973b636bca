//! What other users, and slow or greedy clients, can do to the daemon.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use crate::machine::{Machine, until};

#[test]
fn another_user_is_refused_even_if_the_socket_is_opened_to_all() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    assert_eq!(
        machine.sh("stat -c %a run run/socket state/key.json state/facts.log"),
        "700\n600\n600\n600"
    );
    machine.sh(
        "chmod a+rx . run; chmod a+rw run/socket; chmod a+r config.toml; install -m 755 $NW nw",
    );
    for verb in ["drain --detach", "status", "facts rotate-key"] {
        let (status, output) =
            machine.try_sh(&format!("setpriv --reuid 65534 ./nw --config config.toml {verb}"));
        assert!(status == 1 && output.contains("only root"), "{verb}: {output}");
    }
    assert!(machine.json("nw status").1["drain"].is_null());
}

#[test]
fn clients_that_never_finish_or_never_read_do_not_stall_a_drain() {
    let machine = Machine::new();
    let _daemon = machine.daemon();
    let address = machine.json("nw status").1["listen"].as_str().unwrap().to_owned();
    let half_request = |_| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(b"GET /metr").unwrap();
        stream
    };
    let mut idle: Vec<TcpStream> = (0..100).map(half_request).collect();
    let socket = || UnixStream::connect(machine.dir.join("run/socket")).unwrap();
    let (_silent, mut deaf) = (socket(), socket());
    deaf.write_all(b"{\"events\":{\"all\":true}}\n").unwrap();
    // Enough events to fill the deaf client's buffer.
    machine.sh("d=$(printf 'x%.0s' {1..250}); d=$d/$d/$d/$d/$d/$d/$d/$d/$d/$d; mkdir -p $d
        for _ in {1..100}; do mount -t tmpfs flood $d; nw volumes; umount $d; done >/dev/null");

    machine.sh("nw drain --detach; nw confirm");
    until("the drain's end", || {
        (machine.json("nw status").1["drain"]["outcome"] == "drained").then_some(())
    });
    // The daemon hangs up by itself.
    assert!(matches!(idle[0].read(&mut [0]), Ok(0) | Err(_)));
}

#[test]
fn a_request_that_is_too_large_is_refused_and_http_shows_no_command_line() {
    let machine = Machine::new();
    machine.sh("mount $DEV mnt");
    let _daemon = machine.daemon();
    let (mut socket, mut answer) =
        (UnixStream::connect(machine.dir.join("run/socket")).unwrap(), String::new());
    socket.write_all(&[b' '; 64 * 1024]).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("larger than 64 KiB"), "{answer}");

    let address = machine.json("nw status").1["listen"].as_str().unwrap().to_owned();
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), [0; 12]);
    // In one write, because the daemon hangs up as soon as it has read too much.
    let request = format!("GET /metrics HTTP/1.1\r\nLong: {}\r\n\r\n", "x".repeat(17 * 1024));
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 431");

    let holder = machine.holder("cd mnt; exec -a password=swordfish");
    machine.try_sh("umount -l mnt; nw check mnt");
    let pages = ["/v1/status", "/metrics", "/v1/facts"]
        .map(|it| machine.http(&format!("GET {it}")))
        .concat();
    assert!(pages.contains(&format!("\"pid\":{}", holder.0.id())) && !pages.contains("swordfish"));
}

/// Any directive that is not listed here has to be checked first: many make a mount namespace.
#[test]
fn both_units_are_hardened_alike_and_have_no_mount_namespace() {
    let known = "Description Wants After StartLimitIntervalSec StartLimitBurst Type ExecStart ExecStop \
        EnvironmentFile Restart RestartSec RestartPreventExitStatus WatchdogSec TimeoutStopSec KillMode \
        FileDescriptorStoreMax OOMScoreAdjust LimitMEMLOCK StateDirectory StateDirectoryMode NotifyAccess \
        RuntimeDirectory RuntimeDirectoryMode RuntimeDirectoryPreserve RemainAfterExit WantedBy \
        Documentation ExecReload";
    let hardening = "NoNewPrivileges CapabilityBoundingSet CapabilityBoundingSet SystemCallFilter \
        SystemCallErrorNumber SystemCallArchitectures RestrictAddressFamilies RestrictNamespaces \
        RestrictRealtime LockPersonality";
    let [daemon, stop] = ["node-watcher", "node-watcher-stop"].map(|name| {
        let unit = std::fs::read_to_string(format!(
            "{}/../systemd/{name}.service",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        let settings =
            unit.lines().filter(|it| !it.starts_with('#')).filter_map(|it| it.split_once('='));
        let others = settings.filter(|(key, _)| known.split(' ').all(|it| it != *key));
        others.map(|(key, value)| (key.to_owned(), value.to_owned())).collect::<Vec<_>>()
    });
    assert_eq!(daemon, stop);
    assert!(daemon.iter().map(|(key, _)| key).eq(hardening.split(' ')), "{daemon:?}");
}
