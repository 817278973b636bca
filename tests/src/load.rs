//! Steady requests through the site's HAProxy, some of them slow.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;

use crate::haproxy::FRONTS;
use crate::site::ADDRESS;
use crate::wait_for;

const MOST_EACH: usize = 20_000;
const LEAST: usize = 2000;

#[derive(Debug, Default)]
pub struct Tally {
    pub requests: AtomicUsize,
    pub slow: AtomicUsize,
    pub failed: AtomicUsize,
}

/// Runs `event` under load, which begins before it and goes on after it. Returns the failures.
pub fn during<T>(title: &str, event: impl FnOnce() -> Result<T>) -> Result<(T, usize)> {
    let (tally, is_over) = (&Tally::default(), &AtomicBool::new(false));
    let until = |count: usize| {
        wait_for("requests", || Ok((tally.requests.load(Relaxed) >= count).then_some(())))
    };
    let result = std::thread::scope(|scope| {
        for (front, path) in FRONTS
            .into_iter()
            .flat_map(|it| ["/", "/", "/slow", "/slow", "/slow"].map(|path| (it, path)))
        {
            scope.spawn(move || {
                for _ in (0..MOST_EACH).take_while(|_| !is_over.load(Relaxed)) {
                    tally.failed.fetch_add((!get(front, path).unwrap_or(false)).into(), Relaxed);
                    tally.slow.fetch_add((path == "/slow").into(), Relaxed);
                    tally.requests.fetch_add(1, Relaxed);
                    std::thread::sleep(Duration::from_millis(40));
                }
            });
        }
        let result = until(LEAST / 4).and_then(|()| event());
        let result =
            result.and_then(|it| until(LEAST.max(tally.requests.load(Relaxed) + 200)).map(|()| it));
        is_over.store(true, Relaxed);
        result
    });
    println!("{title}: {tally:?}");
    Ok((result?, tally.failed.load(Relaxed)))
}

fn get(port: u16, path: &str) -> io::Result<bool> {
    let (mut stream, mut answer) = (TcpStream::connect((ADDRESS, port))?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(40)))?;
    stream.write_all(
        format!("GET {path} HTTP/1.1\r\nHost: lab\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    stream.read_to_string(&mut answer)?;
    Ok(answer.starts_with("HTTP/1.1 200") && answer.ends_with("ok\n"))
}
