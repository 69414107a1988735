//! The path from a query to its reply.

use std::sync::Arc;

use tokmill_engine::memory::{Reservation, SHARED};

use crate::error::{Result, internal};
use crate::workers::Worker;
use crate::{Frontend, Input, Query, Reply, attachments};

impl Frontend {
    /// Resolves once the engine has accepted the query, so whatever is wrong with it is known before a reply begins.
    pub async fn generate(self: Arc<Self>, query: Query, worker: Worker) -> Result<Reply> {
        let memory = SHARED.for_request(worker.bytes());
        self.generate_in(memory, query, worker).await
    }

    /// The same with `memory` as the reply's reservation.
    pub async fn generate_in(self: Arc<Self>, memory: Reservation, query: Query, worker: Worker) -> Result<Reply> {
        let (query, worker) = self.open_attachments(query, worker).await?;
        let sent_bytes = worker.bytes();
        let mut reply = worker.run(move || Reply::start(self, query, sent_bytes, memory)).await?;
        drop(worker);
        reply.accepted().await?;
        Ok(reply)
    }

    /// [`Self::generate`] on this thread and with no async runtime, for a query without attachments and a model that
    /// is alone on its device. A grammar that does not compile is the reply's first item.
    pub fn submit(self: Arc<Self>, query: Query) -> Result<Reply> {
        if self.chat.may_be_parked() {
            return Err(internal("a model that shares its device must wait for its turn, which needs `generate`"));
        }
        // The memory is the calling program's own.
        Reply::start(self, query, 0, SHARED.reservation(usize::MAX))
    }

    /// Decodes the query's images and transcribes its audio. It gives up its worker meanwhile, and returns another.
    pub async fn open_attachments(self: &Arc<Self>, mut query: Query, worker: Worker) -> Result<(Query, Worker)> {
        if !matches!(&query.input, Input::Conversation(conversation) if attachments::are_in(conversation)) {
            return Ok((query, worker));
        }
        let (frontend, bytes) = (self.clone(), worker.bytes());
        let take = move || -> Result<_> {
            let files = frontend.attachments.take_files(&mut query)?;
            if !files.sounds.is_empty() {
                frontend.check_settings(&query)?;
            }
            Ok((query, files))
        };
        let (mut query, files) = worker.run(take).await?;
        drop(worker);
        self.attachments.open(files, bytes, &mut query).await?;
        Ok((query, Worker::acquire(bytes).await))
    }
}
