//! `lab-web PORT` serves HTTP with keep-alive, and dies at once on SIGTERM. `/slow` takes five seconds.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

fn main() -> io::Result<()> {
    let port = std::env::args().nth(1).ok_or_else(|| io::Error::other("usage: lab-web PORT"))?;
    for stream in TcpListener::bind(format!("0.0.0.0:{port}"))?.incoming().flatten() {
        std::thread::spawn(move || serve(&stream));
    }
    Ok(())
}

fn serve(mut stream: &TcpStream) -> io::Result<()> {
    for line in BufReader::new(stream).lines() {
        match line?.as_str() {
            "" => stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok\n")?,
            line if line.starts_with("GET /slow") => std::thread::sleep(Duration::from_secs(5)),
            _ => {}
        }
    }
    Ok(())
}
