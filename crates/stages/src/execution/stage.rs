//! The loop of a stage that is not autoregressive. Before each pass, work that is done or abandoned leaves the batch, and
//! waiting work joins it in order, as long as it fits.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use tokio::sync::{mpsc, oneshot};
use tokmill_engine::{Error, catch_panic};
use tokmill_program::Extent;
use tokmill_runtime::{Encoder, Tensor};

use super::residency::Residency;
use super::supervisor::{StageStats, Supervisor};
use crate::threads::lock;

/// Past this much waiting work, those who bring more wait with it.
const QUEUE: usize = 64;

pub trait Work: Send + 'static {
    /// What it adds to the next pass. That must fit an empty batch.
    fn items(&self) -> Vec<Vec<Tensor>>;

    /// Takes the results of those items. Returns whether it is done.
    fn advance(&mut self, results: Vec<Vec<f32>>) -> bool;
}

/// Work of one item and one pass.
pub struct SinglePass {
    inputs: Box<dyn Fn() -> Vec<Tensor> + Send>,
    result: Vec<f32>,
}

impl Work for SinglePass {
    fn items(&self) -> Vec<Vec<Tensor>> {
        vec![(self.inputs)()]
    }

    fn advance(&mut self, mut results: Vec<Vec<f32>>) -> bool {
        self.result = results.remove(0);
        true
    }
}

struct Job<W> {
    work: W,
    /// Its items for the next pass, if they were made for one that they did not fit.
    items: Option<Vec<Vec<Tensor>>>,
    /// Gets the work back when it is done. It is closed if nobody waits for that any more.
    done: oneshot::Sender<Result<W, Error>>,
}

impl<W: Work> Job<W> {
    fn take_items(&mut self) -> Vec<Vec<Tensor>> {
        self.items.take().unwrap_or_else(|| self.work.items())
    }
}

/// Counts a piece of work as open, for as long as it lives.
struct Open<'a>(&'a Mutex<StageStats>);

impl<'a> Open<'a> {
    fn new(stats: &'a Mutex<StageStats>) -> Self {
        lock(stats).open += 1;
        Self(stats)
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        lock(self.0).open -= 1;
    }
}

pub struct Stage<W> {
    /// Whoever parks or changes it must keep work away meanwhile.
    pub encoder: Arc<Mutex<Box<dyn Encoder>>>,
    queue: mpsc::Sender<Job<W>>,
    supervisor: Arc<Supervisor>,
    stats: Arc<Mutex<StageStats>>,
}

impl<W: Work> Stage<W> {
    /// `capacity` is the largest batch that the encoder was compiled for.
    pub fn start(
        name: &'static str,
        encoder: Arc<Mutex<Box<dyn Encoder>>>,
        capacity: Extent,
        residency: Residency,
        supervisor: &Arc<Supervisor>,
    ) -> Result<Self> {
        let (queue, jobs) = mpsc::channel(QUEUE);
        let stats = supervisor.register(name);
        let mut worker =
            Worker { encoder: encoder.clone(), capacity, residency, jobs, held_back: None, stats: stats.clone() };
        let workers_supervisor = supervisor.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            if let Err(error) = catch_panic(|| worker.run()) {
                tracing::error!("the {name} has stopped: {error:#}");
                workers_supervisor.stop(Error::Dead(format!("its {name} failed: {error:#}")));
            }
        })?;
        Ok(Self { encoder, queue, supervisor: supervisor.clone(), stats })
    }

    /// Dropping the future takes the work out of the queue, or out of the next pass.
    pub async fn run(&self, work: W) -> Result<W, Error> {
        let _open = Open::new(&self.stats);
        let (done, result) = oneshot::channel();
        let run = async {
            self.queue.send(Job { work, items: None, done }).await.ok();
            match result.await {
                Ok(result) => result,
                // Work is lost only by a stage that has failed, and is about to say why.
                Err(_) => std::future::pending().await,
            }
        };
        self.supervisor.unless_stopped(run).await
    }
}

impl Stage<SinglePass> {
    pub async fn encode(&self, inputs: Vec<Tensor>) -> Result<Vec<f32>, Error> {
        self.encode_with(move || inputs.clone()).await
    }

    /// The inputs are made on the stage's thread when their turn comes, so that waiting work takes little memory.
    pub async fn encode_with(&self, inputs: impl Fn() -> Vec<Tensor> + Send + 'static) -> Result<Vec<f32>, Error> {
        let result = self.run(SinglePass { inputs: Box::new(inputs), result: Vec::new() }).await?.result;
        if is_finite(&result) { Ok(result) } else { Err(Error::Corrupted) }
    }
}

pub fn is_finite(values: &[f32]) -> bool {
    // Unlike `all`, a fold has no early exit, and so compiles to vector code.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

struct Worker<W> {
    encoder: Arc<Mutex<Box<dyn Encoder>>>,
    capacity: Extent,
    residency: Residency,
    jobs: mpsc::Receiver<Job<W>>,
    /// It has left the queue, and did not fit the batch.
    held_back: Option<Job<W>>,
    stats: Arc<Mutex<StageStats>>,
}

impl<W: Work> Worker<W> {
    /// Until the stage is dropped. An error is the encoder's, and fatal.
    fn run(&mut self) -> Result<()> {
        while let Some(mut job) = self.held_back.take().or_else(|| self.jobs.blocking_recv()) {
            let acquired = pollster::block_on(async {
                tokio::select! {
                    biased;
                    () = job.done.closed() => None,
                    guard = self.residency.acquire() => Some(guard),
                }
            });
            match acquired {
                Some(Ok(guard)) => {
                    let mut batch = vec![job];
                    let mut may_join = true;
                    while self.pass(&mut batch, may_join)? {
                        // The batch drains, so that a stage that waits for the device gets it.
                        may_join = !guard.others_are_waiting();
                    }
                }
                Some(Err(error)) => drop(job.done.send(Err(error))),
                None => {}
            }
        }
        Ok(())
    }

    /// Returns whether there was anything to do.
    fn pass(&mut self, batch: &mut Vec<Job<W>>, may_join: bool) -> Result<bool> {
        batch.retain(|job| !job.done.is_closed());
        let mut items_by_job: Vec<_> = batch.iter_mut().map(Job::take_items).collect();
        let mut extent = Tensor::extent(items_by_job.iter().flatten(), &self.capacity);
        while may_join && let Some(mut job) = self.held_back.take().or_else(|| self.jobs.try_recv().ok()) {
            if job.done.is_closed() {
                continue;
            }
            let new_items = job.take_items();
            extent.add(new_items.iter().map(|inputs| Tensor::grids(inputs)));
            if !batch.is_empty() && !self.capacity.holds(&extent) {
                self.held_back = Some(Job { items: Some(new_items), ..job });
                break;
            }
            items_by_job.push(new_items);
            batch.push(job);
        }
        lock(&self.stats).running = batch.len();
        if batch.is_empty() {
            return Ok(false);
        }

        let mut results = VecDeque::from(lock(&self.encoder).run(&items_by_job.concat())?);
        let mut stats = lock(&self.stats);
        stats.passes += 1;
        stats.items += results.len() as u64;
        drop(stats);
        for (mut job, items) in std::mem::take(batch).into_iter().zip(items_by_job) {
            let is_done = job.work.advance(results.drain(..items.len()).collect());
            if is_done {
                job.done.send(Ok(job.work)).ok();
            } else {
                batch.push(job);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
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
        items_made: Cell<usize>,
    }

    impl Work for Steps {
        fn items(&self) -> Vec<Vec<Tensor>> {
            self.items_made.update(|count| count + 1);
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
        let (show, shown) = channel();
        let (open, opened) = channel();
        let mut program = Program::default();
        program.push(Op::Input { width: 1 });
        let encoder: Box<dyn Encoder> = Box::new(Gate(show, opened));
        let capacity = Extent::new(&program, vec![vec![Grid::line(2)]; 3]);
        let stage =
            Stage::start("test", Arc::new(Mutex::new(encoder)), capacity, Residency::default(), &Arc::default());
        (stage.unwrap(), shown, open)
    }

    fn submit(stage: &Stage<Steps>, name: f32, rows: usize, left: usize) -> impl Future<Output = Result<Steps, Error>> {
        let mut future = Box::pin(stage.run(Steps { name, rows, left, items_made: Cell::new(0) }));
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
        assert_eq!(stage.supervisor.stats()[0].open, 4);
        // The large one does not fit, and the small one may not overtake it.
        assert_eq!([next_pass(), next_pass(), next_pass()], [&[1.0, 2.0][..], &[1.0, 2.0], &[1.0, 4.0, 5.0]]);
        drop(first);
        assert_eq!(next_pass(), [4.0, 5.0]);
        open.send(true).unwrap();
        let done = [second.await, large.await, small.await].map(Result::unwrap);
        assert_eq!(done.map(|work| (work.name, work.items_made.get())), [(2.0, 2), (4.0, 2), (5.0, 2)]);
        assert_eq!(
            stage.supervisor.stats().iter().map(|stats| (stats.passes, stats.items, stats.open)).collect::<Vec<_>>(),
            [(5, 10, 0)]
        );
    }

    #[tokio::test]
    async fn a_failed_encoder_fails_all_its_work_with_the_cause() {
        let (stage, shown, open) = stage();
        let running = submit(&stage, 1.0, 6, 1);
        shown.recv().unwrap();
        let waiting = submit(&stage, 2.0, 6, 1);
        open.send(false).unwrap();
        for error in [running.await.err().unwrap(), waiting.await.err().unwrap(), stage.supervisor.dead().await] {
            assert!(error.to_string().contains("the card fell out"), "{error}");
        }
    }
}
