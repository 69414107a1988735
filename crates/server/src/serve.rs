//! A server's life: accepting connections, and draining them when it stops.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::http::listen;
use crate::routes;
use crate::state::Server;

/// How long the errors of failed requests get to reach their clients.
const ERROR_GRACE: Duration = Duration::from_secs(2);

impl Server {
    /// Serves until `stop`, and then lets open requests finish. It is an error if a stage dies.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let end = async {
            tokio::select! {
                () = stop => tracing::info!("stopping: waiting for open requests"),
                _ = self.stages.dead() => {}
            }
        };
        let router = routes::router(self.clone());
        let drained = listen::accept(listener, self.config.tls.as_ref(), router, self.config.write_deadline, end).await;
        let mut drained = pin!(drained);
        let clean = tokio::select! {
            biased;
            _ = self.stages.dead() => false,
            waited = timeout(self.config.drain_deadline, &mut drained) => waited.is_ok(),
        };
        let health = self.stages.health();
        self.stages.shutdown();
        if !clean {
            timeout(ERROR_GRACE, drained).await.ok();
        }
        Ok(health?)
    }
}
