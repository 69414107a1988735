//! The socket: accepting connections, and draining them at shutdown.

use std::io;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio_io_timeout::TimeoutWriter;

use super::auth::Connection;
use super::tls::Tls;
use crate::limits;

/// Connections that the kernel holds until they are accepted. A burst past it waits for a retransmission.
const BACKLOG: u32 = 4096;

/// What the kernel may hold beyond the client's window. Linux would otherwise take megabytes, and want more only once a
/// third of them are read, so that a slow reader would look like one that has stopped.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 16 << 10;

/// Takes the address without accepting connections yet, so that a mistake shows before the model loads.
pub async fn bind(host: &str, port: u16) -> io::Result<TcpSocket> {
    let addresses: Vec<_> = lookup_host((host, port)).await?.collect();
    let address = addresses.into_iter().min_by_key(|address| address.is_ipv6()).ok_or(io::ErrorKind::NotFound)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows it would take a port that another server is using.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    Ok(socket)
}

pub fn listen(socket: TcpSocket) -> io::Result<TcpListener> {
    socket.listen(BACKLOG)
}

/// Serves until `stop`, then closes the listener. The future that it returns ends when the open requests have.
pub async fn accept<Stop: Future<Output = ()>>(
    listener: TcpListener,
    tls: Option<&Tls>,
    router: Router,
    write_deadline: Duration,
    stop: Stop,
) -> impl Future<Output = ()> + use<Stop> {
    let connections = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits::IDLE).max_buf_size(limits::CONNECTION_BUFFER);
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => return connections.shutdown(),
        };
        match accepted {
            Ok((stream, client)) => {
                let Ok(server) = stream.local_addr() else { continue };
                let connection = Connection { client: client.ip(), server: server.ip() };
                // This fails only on a connection that is already gone, which serving it will find out.
                stream.set_nodelay(true).ok();
                #[cfg(target_os = "linux")]
                socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES).ok();
                let mut stream = TimeoutWriter::new(stream);
                stream.set_timeout(Some(write_deadline));
                let routes = TowerToHyperService::new(router.clone());
                let service = service_fn(move |mut request: Request<Incoming>| {
                    request.extensions_mut().insert(connection);
                    routes.call(request)
                });
                let stream = Box::pin(stream);
                match tls.cloned() {
                    None => drop(tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service)))),
                    // The handshake is the task's work, so that a silent client holds up no other.
                    Some(tls) => {
                        let http = http.clone();
                        let watcher = connections.watcher();
                        tokio::spawn(async move {
                            if let Ok(stream) = tls.accept(stream).await {
                                watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await.ok();
                            }
                        });
                    }
                }
            }
            Err(error) => {
                // Most likely out of file descriptors, until some connection ends.
                tracing::warn!("could not accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
