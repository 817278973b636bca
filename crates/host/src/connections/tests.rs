//! Real connections, in a network namespace of each test's own.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use facts::process::Pid;
use model::traffic::Evidence;
use nix::sched::unshare;

use super::*;

/// The test answers on the listener, and a child that shares it stands for the workload.
struct Server {
    listener: TcpListener,
    child: Child,
    processes: [ProcessId; 1],
}

impl Server {
    fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET)
            .expect("THIS TEST CANNOT RUN without root; use `cargo xtask test`");
        let setup = "PATH=$PATH:/usr/sbin; ip link set lo up; ip address add 192.0.2.1/32 dev lo";
        assert!(Command::new("sh").args(["-ec", setup]).status().unwrap().success());
        let listener = TcpListener::bind("0.0.0.0:80").unwrap();
        let shared = Stdio::from(std::os::fd::OwnedFd::from(listener.try_clone().unwrap()));
        let child = Command::new("sleep").arg("60").stdin(shared).spawn().unwrap();
        let processes = [procfs::sight(Pid(child.id())).unwrap().unwrap().id];
        Self { listener, child, processes }
    }

    /// The client's end and the server's, after the request has been read.
    fn request(&self, request: &str) -> (TcpStream, TcpStream) {
        let mut client = TcpStream::connect("192.0.2.1:80").unwrap();
        client.write_all(request.as_bytes()).unwrap();
        let mut server = self.listener.accept().unwrap().0;
        server.read_exact(&mut vec![0; request.len()]).unwrap();
        (client, server)
    }

    fn serve(&self, request: &str) -> (TcpStream, TcpStream) {
        let (mut client, mut server) = self.request(request);
        server.write_all(b"!").unwrap();
        client.read_exact(&mut [0]).unwrap();
        (client, server)
    }

    /// What two samples come to, while `meanwhile` is done again and again.
    fn evidence(&self, pause: u64, meanwhile: impl Fn() + Sync) -> Evidence {
        let (mut evidence, is_over) = (Evidence::default(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    meanwhile();
                    std::thread::sleep(Duration::from_millis(pause));
                }
            });
            let samples = [(); 2].map(|()| sample(&self.processes, None));
            is_over.store(true, Ordering::Relaxed);
            samples.into_iter().for_each(|it| evidence.take(it.unwrap()));
        });
        evidence
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_workload_is_found_at_its_own_ports_and_its_namespaces_addresses() {
    let server = Server::new();
    let _another = TcpListener::bind("0.0.0.0:81").unwrap();
    assert_eq!(endpoints(&server.processes).unwrap(), ["192.0.2.1:80".parse().unwrap()].into());
}

#[test]
fn an_unanswered_request_is_busy_and_an_idle_keep_alive_is_not() {
    let server = Server::new();
    let _connections = [server.request("slow"), server.serve("kept"), server.request("")];
    let evidence = server.evidence(100, || {});
    assert_eq!((evidence.open, evidence.busy), (3, 1));
}

#[test]
fn requests_too_short_for_a_listing_are_seen() {
    let server = Server::new();
    assert!(server.evidence(20, || drop(server.serve("work"))).quiet.is_zero());
}

#[test]
fn health_checks_leave_it_quiet() {
    let server = Server::new();
    let check = || drop((server.request(""), server.serve("GET /health")));
    assert!(!server.evidence(600, check).quiet.is_zero());
}

#[test]
fn an_answer_that_is_streamed_is_not_quiet() {
    let server = Server::new();
    let (_client, stream) = server.serve("download");
    assert!(server.evidence(300, || (&stream).write_all(b"more").unwrap()).quiet.is_zero());
}

#[test]
fn only_the_workloads_own_port_is_asked_whether_it_is_done() {
    let server = Server::new();
    let another = TcpListener::bind("0.0.0.0:81").unwrap();
    another.set_nonblocking(true).unwrap();
    let ask = |port: u16| {
        sample(&server.processes, Some(&DoneEndpoint { port, path: "/done".into() })).unwrap().done
    };
    assert!(!ask(81) && another.accept().is_err());
    for (status, expected) in [("503", false), ("204", true)] {
        std::thread::scope(|scope| {
            let answer = scope.spawn(|| {
                let mut stream = server.listener.accept().unwrap().0;
                stream.write_all(format!("HTTP/1.1 {status} \r\n\r\n").as_bytes()).unwrap();
                stream
            });
            assert_eq!(ask(80), expected);
            drop(answer.join());
        });
    }
}
