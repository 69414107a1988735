//! Receives a request's body. A body takes from the budget only what has arrived, so one that stalls delays no other.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokmill_engine::Tenant;

use super::error::{ApiError, Result};
use super::{blocking, json};
use crate::limits;

/// A whole body, whatever its `Content-Type`.
pub struct Upload {
    body: Vec<u8>,
    pub tenant: Tenant,
    reservation: Reservation,
}

/// A body's part of the budget, which it gives back when this is dropped.
#[derive(Default)]
pub struct Reservation {
    bytes: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Upload {
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// For a body that is JSON.
    pub async fn without_lone_surrogates(mut self) -> Result<Self> {
        blocking::parse(self.body.len(), move || {
            json::replace_lone_surrogates(&mut self.body);
            Ok(self)
        })
        .await
    }

    /// Whoever takes the bytes keeps the reservation for as long.
    pub fn into_parts(self) -> (Vec<u8>, Reservation) {
        (self.body, self.reservation)
    }
}

impl From<Vec<u8>> for Upload {
    fn from(body: Vec<u8>) -> Self {
        Self { body, tenant: Tenant::default(), reservation: Reservation::default() }
    }
}

/// The budget of all large bodies, from when they arrive until they have been parsed.
pub struct Uploads {
    bytes: Arc<Semaphore>,
    /// Each lets one body finish past the budget. Without them, half-received bodies could all wait for each other.
    overdrafts: Arc<Semaphore>,
    /// The longest silence within a body.
    deadline: Duration,
}

impl Uploads {
    pub fn new(budget: usize, deadline: Duration) -> Self {
        Self { bytes: Semaphore::new(budget).into(), overdrafts: Semaphore::new(limits::OVERDRAFTS).into(), deadline }
    }

    pub async fn receive(&self, body: Body, limit: usize) -> Result<Upload> {
        let stalled = |_| {
            let message = format!("no more of the body arrived for {} seconds", self.deadline.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        };
        let declared = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        let mut upload = Upload::from(Vec::new());
        while declared.max(upload.body.len() as u64) <= limit as u64 {
            let chunk = match timeout(self.deadline, chunks.next()).await.map_err(stalled)? {
                Some(Ok(chunk)) => chunk,
                Some(Err(error)) => return Err(ApiError::bad_request(format!("the body could not be read: {error}"))),
                None => return Ok(upload),
            };
            upload.body.extend_from_slice(&chunk);
            if upload.body.len() > limits::UNBUDGETED_BODY_BYTES {
                self.reserve(chunk.len(), &mut upload.reservation).await;
            }
        }
        discard(chunks);
        let message = format!("the body is larger than the limit of {limit} bytes");
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
    }

    async fn reserve(&self, bytes: usize, reservation: &mut Reservation) {
        if reservation.overdraft.is_some() {
            return;
        }
        tokio::select! {
            biased;
            Ok(more) = self.bytes.clone().acquire_many_owned(bytes as u32) => match &mut reservation.bytes {
                Some(held) => held.merge(more),
                None => reservation.bytes = Some(more),
            },
            Ok(overdraft) = self.overdrafts.clone().acquire_owned() => reservation.overdraft = Some(overdraft),
        }
    }
}

/// Most clients read no reply until they have sent all of their body, so it is read and thrown away.
pub fn refuse(body: Body, error: ApiError) -> ApiError {
    discard(body.into_data_stream());
    error
}

fn discard(mut body: BodyDataStream) {
    tokio::spawn(timeout(limits::DISCARD, async move { while let Some(Ok(_)) = body.next().await {} }));
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn past_the_budget_a_few_bodies_finish_and_the_rest_wait_for_them() {
        let size = 2 * limits::UNBUDGETED_BODY_BYTES;
        let uploads = Uploads::new(size, Duration::from_secs(60));
        let receive = |size| uploads.receive(vec![0; size].into(), usize::MAX);
        let mut held = Vec::new();
        for _ in 0..=limits::OVERDRAFTS {
            held.push(receive(size).await.unwrap());
        }
        let mut late = Box::pin(receive(size));
        assert!(late.as_mut().now_or_never().is_none());
        assert_eq!(receive(100).await.unwrap().body().len(), 100);
        held.remove(0);
        assert_eq!(late.await.unwrap().body().len(), size);
    }
}
