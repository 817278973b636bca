//! Against a real HAProxy, in a network namespace of each test's own.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::str::FromStr;
use std::time::Duration;

use model::traffic::{Target, Withdrawal, WithdrawalOptions};
use nix::sched::{CloneFlags, unshare};

use super::*;
use crate::config::Proxy;

const OURS: &str = "192.0.2.1:80";
const CAREFUL: WithdrawalOptions =
    WithdrawalOptions { budget: false, room: false, last: true, surged: false, cluster: false };

struct Lab {
    dir: tempfile::TempDir,
    haproxy: Child,
    config: TrafficConfig,
}

impl Lab {
    fn new() -> Self {
        let lab = Self::serving(&format!(
            "listen web\n bind 192.0.2.2:80\n server ours {OURS}\n server other 192.0.2.1:81 disabled\n"
        ));
        lab.tell("web/other state ready");
        lab
    }

    fn serving(proxies: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNET)
            .expect("THIS TEST CANNOT RUN without root; use `cargo xtask test`");
        let dir = tempfile::tempdir().unwrap();
        let config = format!(
            "global\n maxconn 20\n stats socket 192.0.2.2:9 level admin\n stats socket 192.0.2.2:8 level user\n\
             defaults\n mode http\n timeout connect 5s\n timeout client 5s\n timeout server 5s\n\
             {proxies}\
             backend local\n server its-own 127.0.0.1:80\n"
        );
        std::fs::write(dir.path().join("cfg"), config).unwrap();
        let script = "PATH=$PATH:/usr/sbin; ip link set lo up; ip address add 192.0.2.1/24 dev lo; exec haproxy -q -db -f cfg";
        let mut haproxy =
            Command::new("sh").args(["-ec", script]).current_dir(&dir).spawn().unwrap();
        while TcpStream::connect("192.0.2.2:9").is_err() {
            assert!(haproxy.try_wait().unwrap().is_none(), "THIS TEST CANNOT RUN without HAProxy");
            std::thread::sleep(Duration::from_millis(10));
        }
        let config = TrafficConfig {
            haproxy: vec![Proxy::from_str("192.0.2.2:9").unwrap()],
            ..crate::config::Config::default().traffic.clone()
        };
        Self { dir, haproxy, config }
    }

    /// As a new daemon would have them.
    fn balancers(&self) -> Balancers {
        Balancers::new(self.config.clone(), self.dir.path())
    }

    async fn withdraw(&self, options: WithdrawalOptions) -> Withdrawal {
        let target = Target { id: "web".into(), name: "web".into(), ..Target::default() };
        let endpoints = [OURS, "127.0.0.1:80"].map(|it| it.parse::<SocketAddr>().unwrap());
        self.balancers().withdraw(&target, endpoints.into(), options, None).await.unwrap()
    }

    async fn restore(&self) -> usize {
        self.balancers().restore(|_| false, false).await.waiting.len()
    }

    fn tell(&self, command: &str) {
        let mut stream = TcpStream::connect("192.0.2.2:9").unwrap();
        // In one write: HAProxy 2.6 can leave the last piece of a command unread for ever.
        stream.write_all(format!("set server {command}\n").as_bytes()).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }

    async fn out(&self) -> Vec<String> {
        let servers = Proxy::from_str("192.0.2.2:9").unwrap().servers().await.unwrap();
        servers.into_iter().filter(|it| !it.is_ready()).map(|it| it.name).collect()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let _ = self.haproxy.kill();
        let _ = self.haproxy.wait();
    }
}

#[tokio::test]
async fn only_its_own_server_is_drained_and_that_comes_back_when_it_listens() {
    let lab = Lab::new();
    lab.withdraw(CAREFUL).await;
    assert_eq!((lab.out().await, lab.restore().await), (vec!["ours".to_owned()], 1));
    lab.tell("web/ours state ready");
    lab.balancers().keep_out(&"web".into()).await;
    let _listener = TcpListener::bind(OURS).unwrap();
    lab.balancers().restore(|_| true, false).await;
    assert_eq!(lab.out().await, ["ours"]);
    assert_eq!((lab.restore().await, lab.out().await), (0, vec![]));
}

#[tokio::test]
async fn somebody_elses_drain_or_maintenance_stays() {
    let lab = Lab::new();
    let _listener = TcpListener::bind(OURS).unwrap();
    lab.tell("web/ours state drain");
    lab.withdraw(CAREFUL).await;
    assert_eq!((lab.restore().await, lab.out().await), (0, vec!["ours".to_owned()]));
    lab.tell("web/ours state ready");
    lab.withdraw(CAREFUL).await;
    lab.tell("web/ours state maint");
    assert_eq!((lab.restore().await, lab.out().await), (0, vec!["ours".to_owned()]));
}

#[tokio::test]
async fn a_server_that_has_been_given_to_another_node_is_not_left_drained() {
    let lab = Lab::new();
    lab.withdraw(CAREFUL).await;
    lab.tell("web/ours addr 192.0.2.7");
    assert_eq!((lab.restore().await, lab.out().await), (0, vec![]));
}

#[tokio::test]
async fn the_last_healthy_server_stays_until_it_must_go() {
    let lab = Lab::new();
    lab.tell("web/other state drain");
    assert!(matches!(lab.withdraw(CAREFUL).await, Withdrawal::Last(_)));
    assert_eq!(lab.out().await, ["other"]);
    lab.withdraw(WithdrawalOptions::default()).await;
    assert_eq!(lab.out().await, ["ours", "other"]);
}

#[tokio::test]
async fn a_proxy_that_refuses_is_named_and_the_command_can_say_not_yet() {
    let mut lab = Lab::new();
    lab.config.haproxy = vec![Proxy::from_str("192.0.2.2:8").unwrap()];
    let Withdrawal::Made { from, failures } = lab.withdraw(CAREFUL).await else { panic!() };
    assert!(from.is_empty() && failures[0].contains("level admin"), "{failures:?}");
    let script = "test $NODE_WATCHER_MUST = 1 || exit 75";
    lab.config = TrafficConfig {
        command: ["sh", "-c", script].map(String::from).into(),
        ..crate::config::Config::default().traffic.clone()
    };
    assert!(matches!(lab.withdraw(CAREFUL).await, Withdrawal::Last(_)));
    assert!(
        matches!(lab.withdraw(WithdrawalOptions::default()).await, Withdrawal::Made { from, .. } if from.len() == 1)
    );
}

#[tokio::test]
async fn a_command_that_is_repeated_and_no_longer_knows_the_workload_is_still_told_to_restore_it() {
    let mut lab = Lab::new();
    let script =
        format!("mkdir {}/$NODE_WATCHER_EVENT 2>/dev/null || exit 3", lab.dir.path().display());
    lab.config.command = ["sh", "-c", &script].map(String::from).into();
    lab.withdraw(CAREFUL).await;
    lab.withdraw(CAREFUL).await;
    let _listener = TcpListener::bind(OURS).unwrap();
    lab.restore().await;
    assert!(lab.dir.path().join("restore").exists());
}

#[tokio::test]
async fn requests_are_counted_when_a_frontend_has_the_backends_name() {
    let lab = Lab::serving(&format!(
        "frontend web\n bind 192.0.2.2:80\n default_backend web\nbackend 2\nbackend web\n server ours {OURS}\n"
    ));
    let listener = TcpListener::bind(OURS).unwrap();
    let mut client = TcpStream::connect("192.0.2.2:80").unwrap();
    client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let _in_flight = listener.accept().unwrap();
    lab.withdraw(CAREFUL).await;
    assert_eq!(lab.balancers().keep_out(&"web".into()).await, 1);
}

#[tokio::test]
async fn of_two_servers_with_one_name_only_ours_is_drained_and_put_back() {
    let lab = Lab::serving(&format!(
        "backend web\n server twin 192.0.2.1:81 id 1\n server twin {OURS} id 2\n"
    ));
    lab.withdraw(CAREFUL).await;
    let servers = lab.config.haproxy[0].servers().await.unwrap();
    let drained = servers.iter().filter(|it| it.is_drained()).filter_map(|it| it.address);
    assert_eq!(Vec::from_iter(drained), [OURS.parse().unwrap()]);
    let _listener = TcpListener::bind(OURS).unwrap();
    assert_eq!((lab.restore().await, lab.out().await), (0, vec![]));
}
