//! Runs the verbs that come through a port-forward.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use facts::text::one_line;

use super::protocol::{Order, Reply, Request, VERSION};
use super::{Agent, Permit, host, say};

const LARGEST_REQUEST: u64 = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn serve(listener: &TcpListener, agent: &Agent, permit: Permit) {
    std::thread::scope(|scope| {
        // Where `route_localnet` is on, a neighbour on the bridge could reach a loopback address.
        let is_local =
            |it: &TcpStream| it.peer_addr().is_ok_and(|peer| peer.ip() == Ipv4Addr::LOCALHOST);
        for stream in listener.incoming().flatten().filter(is_local) {
            scope.spawn(move || {
                let status = answer(&stream, agent, permit).unwrap_or_else(|error| {
                    let _ =
                        send(&stream, &Reply::Stderr(format!("node-watcher: {}", one_line(error))));
                    1
                });
                let _ = send(&stream, &Reply::Exit(status));
            });
        }
    });
}

fn send(mut stream: &TcpStream, reply: &Reply) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(reply)? + "\n").as_bytes())?)
}

fn answer(stream: &TcpStream, agent: &Agent, permit: Permit) -> Result<u8> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(stream.take(LARGEST_REQUEST)).read_line(&mut line)?;
    let Request { version, order } =
        serde_json::from_str(&line).context("the request is not understood")?;
    ensure!(
        version == VERSION,
        "this agent speaks version {VERSION}, and the plugin version {version}"
    );
    match order {
        Order::Run(arguments) => permit(&arguments).and_then(|()| run(stream, agent, &arguments)),
        Order::Uninstall => {
            let done = agent.installation.remove()?;
            say(&format!("Uninstalled: {done}"));
            send(stream, &Reply::Stdout(done)).map(|()| 0)
        }
    }
}

/// If the caller goes away the verb is ended, as by Ctrl-C, which stops no drain.
fn run(stream: &TcpStream, agent: &Agent, arguments: &[String]) -> Result<u8> {
    say(&format!("Running on request: node-watcher {}", one_line(arguments.join(" "))));
    let mut child = host::visit(|| {
        let mut command = host::command(agent.installation.program()?);
        Ok(command.args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
    })?;
    let (sender, replies) = mpsc::channel();
    forward(child.stdout.take(), sender.clone(), Reply::Stdout);
    forward(child.stderr.take(), sender, Reply::Stderr);
    loop {
        let reply = match replies.recv_timeout(TIMEOUT) {
            Err(RecvTimeoutError::Disconnected) => break,
            other => other.unwrap_or(Reply::Waiting),
        };
        if send(stream, &reply).is_err() {
            child.kill()?;
            break;
        }
    }
    Ok(child.wait()?.code().and_then(|it| it.try_into().ok()).unwrap_or(1))
}

fn forward(
    output: Option<impl Read + Send + 'static>,
    to: Sender<Reply>,
    kind: fn(String) -> Reply,
) {
    std::thread::spawn(move || {
        let lines =
            output.into_iter().flat_map(|it| BufReader::new(it).lines().map_while(Result::ok));
        lines.map(kind).try_for_each(|reply| to.send(reply))
    });
}
