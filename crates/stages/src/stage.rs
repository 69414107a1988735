//! The loop of a stage that is not autoregressive. Before each pass, work that is done or abandoned leaves the batch, and
//! waiting work joins it in order, as long as it fits.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use tokio::sync::{mpsc, oneshot, watch};
use tokmill_engine::{Error, catch_panic};
use tokmill_program::Extent;
use tokmill_runtime::{Encoder, Tensor};

use crate::lock;
use crate::turns::Seat;

/// Past this much waiting work, those who bring more wait with it.
const QUEUE: usize = 64;

pub trait Work: Send + 'static {
    /// What it adds to the next pass. That must fit an empty batch.
    fn items(&self) -> Vec<Vec<Tensor>>;

    /// Takes the results of those items. Returns whether it is done.
    fn advance(&mut self, results: Vec<Vec<f32>>) -> bool;
}

/// Work of one item and one pass.
pub struct Once {
    inputs: Vec<Tensor>,
    result: Vec<f32>,
}

impl Work for Once {
    fn items(&self) -> Vec<Vec<Tensor>> {
        vec![self.inputs.clone()]
    }

    fn advance(&mut self, mut results: Vec<Vec<f32>>) -> bool {
        self.result = results.remove(0);
        true
    }
}

#[derive(Clone, Debug, Default)]
pub struct StageStats {
    pub name: &'static str,
    pub passes: u64,
    /// Over all passes.
    pub items: u64,
    /// The pieces of work in the pass that is running.
    pub running: usize,
}

/// What the stages of a process have in common: their figures, and why they take no more work.
#[derive(Default)]
pub struct Life {
    end: watch::Sender<Option<Error>>,
    stats: Mutex<Vec<Arc<Mutex<StageStats>>>>,
}

impl Life {
    pub fn add(&self, name: &'static str) -> Arc<Mutex<StageStats>> {
        let stats = Arc::new(Mutex::new(StageStats { name, ..StageStats::default() }));
        lock(&self.stats).push(stats.clone());
        stats
    }

    pub fn stats(&self) -> Vec<StageStats> {
        lock(&self.stats).iter().map(|stats| lock(stats).clone()).collect()
    }

    /// The first reason stands.
    pub fn end(&self, error: Error) {
        self.end.send_modify(|end| _ = end.get_or_insert(error));
    }

    pub fn health(&self) -> Result<(), Error> {
        self.end.borrow().clone().map_or(Ok(()), Err)
    }

    pub async fn dead(&self) -> Error {
        self.end.subscribe().wait_for(|end| matches!(end, Some(Error::Dead(_)))).await.ok();
        self.health().expect_err("it has ended")
    }

    /// The result of `work`, unless the stages end first.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let mut end = self.end.subscribe();
        tokio::select! {
            biased;
            () = async { drop(end.wait_for(Option::is_some).await) } => Err(self.health().expect_err("it has ended")),
            result = work => result,
        }
    }
}

/// With where it goes when it is done.
type Job<W> = (W, oneshot::Sender<Result<W, Error>>);

pub struct Stage<W> {
    queue: mpsc::Sender<Job<W>>,
    life: Arc<Life>,
}

impl<W: Work> Stage<W> {
    pub fn start(
        name: &'static str,
        encoder: Arc<Mutex<Box<dyn Encoder>>>,
        largest: Extent,
        seat: Seat,
        life: &Arc<Life>,
    ) -> Result<Self> {
        let (queue, jobs) = mpsc::channel(QUEUE);
        let (mut worker, own) =
            (Worker { encoder, largest, seat, jobs, next: None, stats: life.add(name) }, life.clone());
        thread::Builder::new().name(name.into()).spawn(move || {
            if let Err(error) = catch_panic(|| worker.run()) {
                tracing::error!("the {name} has stopped: {error:#}");
                own.end(Error::Dead(format!("its {name} failed: {error:#}")));
            }
        })?;
        Ok(Self { queue, life: life.clone() })
    }

    /// Dropping the future takes the work out of the queue, or out of the next pass.
    pub async fn run(&self, work: W) -> Result<W, Error> {
        let (done, result) = oneshot::channel();
        let run = async {
            self.queue.send((work, done)).await.ok();
            // Work is lost only by a stage that has failed, and is about to say why.
            if let Ok(result) = result.await { result } else { std::future::pending().await }
        };
        self.life.unless_ended(run).await
    }
}

impl Stage<Once> {
    pub async fn encode(&self, inputs: Vec<Tensor>) -> Result<Vec<f32>, Error> {
        let result = self.run(Once { inputs, result: Vec::new() }).await?.result;
        if result.iter().fold(true, |all, value| all & value.is_finite()) { Ok(result) } else { Err(Error::Corrupted) }
    }
}

struct Worker<W> {
    encoder: Arc<Mutex<Box<dyn Encoder>>>,
    largest: Extent,
    seat: Seat,
    jobs: mpsc::Receiver<Job<W>>,
    /// It has left the queue, and did not fit the batch.
    next: Option<Job<W>>,
    stats: Arc<Mutex<StageStats>>,
}

impl<W: Work> Worker<W> {
    /// Until the stage is dropped. An error is the encoder's, and fatal.
    fn run(&mut self) -> Result<()> {
        while let Some((work, mut done)) = self.next.take().or_else(|| self.jobs.blocking_recv()) {
            let turn = pollster::block_on(async {
                tokio::select! {
                    biased;
                    () = done.closed() => None,
                    turn = self.seat.turn() => Some(turn),
                }
            });
            let turn = match turn {
                Some(Ok(turn)) => turn,
                Some(Err(error)) => {
                    drop(done.send(Err(error)));
                    continue;
                }
                None => continue,
            };
            let (mut batch, mut may_join) = (vec![(work, done)], true);
            while self.pass(&mut batch, may_join)? {
                may_join = !turn.is_awaited();
            }
        }
        Ok(())
    }

    /// Returns whether there was anything to do.
    fn pass(&mut self, batch: &mut Vec<Job<W>>, may_join: bool) -> Result<bool> {
        batch.retain(|(_, done)| !done.is_closed());
        let mut items: Vec<_> = batch.iter().map(|(work, _)| work.items()).collect();
        while may_join && let Some(job) = self.next.take().or_else(|| self.jobs.try_recv().ok()) {
            if job.1.is_closed() {
                continue;
            }
            let own = job.0.items();
            if !batch.is_empty()
                && !self.largest.holds(&Tensor::extent(items.iter().flatten().chain(&own), &self.largest))
            {
                self.next = Some(job);
                break;
            }
            items.push(own);
            batch.push(job);
        }
        lock(&self.stats).running = batch.len();
        if batch.is_empty() {
            return Ok(false);
        }
        let mut results = VecDeque::from(lock(&self.encoder).run(&items.concat())?);
        let mut stats = lock(&self.stats);
        (stats.passes, stats.items) = (stats.passes + 1, stats.items + results.len() as u64);
        drop(stats);
        for ((mut work, done), items) in std::mem::take(batch).into_iter().zip(items) {
            if work.advance(results.drain(..items.len()).collect()) {
                drop(done.send(Ok(work)))
            } else {
                batch.push((work, done))
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use futures_util::FutureExt;
    use tokmill_program::{Grid, Op, Program};

    use super::*;

    /// It shows the first value of each item of a pass, and ends the pass when told to: well, or with a failure.
    struct Gate(Sender<Vec<f32>>, Receiver<bool>);

    impl Encoder for Gate {
        fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
            self.0.send(items.iter().map(|item| item[0].values[0]).collect())?;
            anyhow::ensure!(self.1.recv()?, "the card fell out");
            Ok(items.iter().map(|item| item[0].values.to_vec()).collect())
        }
    }

    struct Steps {
        name: f32,
        rows: usize,
        left: usize,
    }

    impl Work for Steps {
        fn items(&self) -> Vec<Vec<Tensor>> {
            vec![vec![Tensor::new(Grid::line(self.rows), vec![self.name; self.rows])]]
        }

        fn advance(&mut self, results: Vec<Vec<f32>>) -> bool {
            assert_eq!(results, [vec![self.name; self.rows]]);
            self.left -= 1;
            self.left == 0
        }
    }

    /// It holds three items and six rows.
    fn stage() -> (Stage<Steps>, Receiver<Vec<f32>>, Sender<bool>) {
        let ((show, shown), (open, opened), mut program) = (channel(), channel(), Program::default());
        program.push(Op::Input { width: 1 });
        let (encoder, largest) = (Box::new(Gate(show, opened)), Extent::new(&program, vec![vec![Grid::line(2)]; 3]));
        (
            Stage::start("test", Arc::new(Mutex::new(encoder)), largest, Seat::default(), &Arc::default()).unwrap(),
            shown,
            open,
        )
    }

    fn submit(stage: &Stage<Steps>, name: f32, rows: usize, left: usize) -> impl Future<Output = Result<Steps, Error>> {
        let mut future = Box::pin(stage.run(Steps { name, rows, left }));
        assert!(future.as_mut().now_or_never().is_none());
        future
    }

    #[tokio::test]
    async fn work_joins_and_leaves_the_batch_between_any_two_passes() {
        let (stage, shown, open) = stage();
        let first = submit(&stage, 1.0, 2, 9);
        assert_eq!(shown.recv().unwrap(), [1.0]);
        let next_pass = || open.send(true).map(|()| shown.recv().unwrap()).unwrap();
        let [second, gone, large, small] =
            [(2.0, 2), (3.0, 1), (4.0, 3), (5.0, 1)].map(|it| submit(&stage, it.0, it.1, 2));
        drop(gone);
        // The large one does not fit, and the small one may not overtake it.
        assert_eq!([next_pass(), next_pass(), next_pass()], [&[1.0, 2.0][..], &[1.0, 2.0], &[1.0, 4.0, 5.0]]);
        drop(first);
        assert_eq!(next_pass(), [4.0, 5.0]);
        open.send(true).unwrap();
        assert_eq!([second.await, large.await, small.await].map(|work| work.unwrap().name), [2.0, 4.0, 5.0]);
        assert_eq!(stage.life.stats().iter().map(|stats| (stats.passes, stats.items)).collect::<Vec<_>>(), [(5, 10)]);
    }

    #[tokio::test]
    async fn a_failed_encoder_fails_all_its_work_with_the_cause() {
        let (stage, shown, open) = stage();
        let running = submit(&stage, 1.0, 6, 1);
        shown.recv().unwrap();
        let waiting = submit(&stage, 2.0, 6, 1);
        open.send(false).unwrap();
        for error in [running.await.err().unwrap(), waiting.await.err().unwrap(), stage.life.dead().await] {
            assert!(error.to_string().contains("the card fell out"), "{error}");
        }
    }
}
