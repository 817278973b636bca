//! Unary gRPC on a Unix socket.

use anyhow::{Context, Result};
use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{HeaderMap, Request, Response};
use tokio::net::UnixListener;

pub trait Service: Fn(&str, &[u8]) -> Result<Vec<u8>> + Clone + Send + 'static {}
impl<T: Fn(&str, &[u8]) -> Result<Vec<u8>> + Clone + Send + 'static> Service for T {}

pub async fn serve(socket: &str, service: impl Service) -> Result<()> {
    let _ = std::fs::remove_file(socket);
    let listener = UnixListener::bind(socket).with_context(|| format!("binding {socket}"))?;
    loop {
        let (stream, service) = (listener.accept().await?.0, service.clone());
        tokio::spawn(async move {
            let Ok(mut connection) = h2::server::handshake(stream).await else { return };
            while let Some(Ok((request, respond))) = connection.accept().await {
                tokio::spawn(call(request, respond, service.clone()));
            }
        });
    }
}

async fn call(
    mut request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    service: impl Service,
) -> Result<()> {
    let method = request.uri().path().rsplit('/').next().unwrap_or_default().to_owned();
    let mut frame = Vec::new();
    while let Some(data) = request.body_mut().data().await.transpose()? {
        request.body_mut().flow_control().release_capacity(data.len())?;
        frame.extend(data);
    }
    let answer = tokio::task::spawn_blocking(move || {
        // A message comes after a byte of flags and four of length.
        let answer = service(&method, frame.get(5..).unwrap_or_default());
        answer.inspect_err(|error| eprintln!("{method}: {error:#}"))
    });
    let answer = answer.await?;
    let head = Response::builder().header("content-type", "application/grpc").body(())?;
    let mut body = respond.send_response(head, false)?;
    let mut trailers = HeaderMap::new();
    match answer {
        Ok(message) => {
            let length = (message.len() as u32).to_be_bytes();
            body.send_data([&[0][..], &length, &message].concat().into(), false)?;
            trailers.insert("grpc-status", 0.into());
        }
        Err(error) => {
            let message = format!("{error:#}").replace(|it: char| !it.is_ascii_graphic(), " ");
            trailers.insert("grpc-status", 13.into());
            trailers.insert("grpc-message", message.parse()?);
        }
    }
    Ok(body.send_trailers(trailers)?)
}
