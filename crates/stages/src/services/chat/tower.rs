//! A vision tower as a stage. It sleeps and takes new weights along with its text model.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::RwLock;
use tokmill_engine::{Companion, Error, LoadWeights};
use tokmill_media::{Patcher, Picture};
use tokmill_models::WeightSource;
use tokmill_models::parts::{self, PatchPositions, Processing, Vision};
use tokmill_program::{Extent, Grid, Op};
use tokmill_runtime::Tensor;

use super::cache::{Encoded, PictureCache};
use super::cropper::Cropper;
use super::positions;
use crate::execution::{SinglePass, Stage};
use crate::memory_plan::{Allocation, Planner};
use crate::spec::ModelSpec;
use crate::threads::lock;

/// The most crops in one pass. On a CPU, more is no faster.
const CPU_BATCH: usize = 2;
const GPU_BATCH: usize = 17;

pub struct Tower {
    pub vision: Vision,
    pub cropper: Cropper,
    pub cache: PictureCache,
    /// How many vectors it makes of each token, and their bytes together.
    pub parts: usize,
    pub token_bytes: usize,
    stage: Stage<SinglePass>,
    batch: usize,
    /// Each crop in the stage holds this, so a change waits for those and keeps others out.
    state: Arc<RwLock<State>>,
    is_asleep: AtomicBool,
}

struct State {
    weights_version: usize,
    positions: Option<PatchPositions>,
}

impl Tower {
    /// No picture has more tokens than `context`.
    pub fn plan<'a>(
        spec: &ModelSpec<'a>,
        (vision, parts::Tower { program, parts, positions }): (Vision, parts::Tower),
        context: usize,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Arc<Self>> + use<'a>> {
        let cropper = Cropper::new(&vision.processing);
        let batch = if spec.platform.uses_host_memory() { CPU_BATCH } else { GPU_BATCH };
        let merge = vision.processing.merge;
        let inputs = program.ops().iter().filter(|op| matches!(op, Op::Input { .. })).count();
        let patches = |tokens: Grid| vec![Grid { height: tokens.height * merge, width: tokens.width * merge }; inputs];
        let capacity = Extent::new(&program, cropper.largest_batch(batch, context).into_iter().map(patches));
        let token_bytes = parts * program.width(program.output()) * size_of::<f32>();
        let encoder = planner.encoder("picture encoder", spec.platform, program, capacity)?;
        Ok(move |allocation: &Allocation| {
            let stage = encoder.start(allocation)?;
            let state = Arc::new(RwLock::new(State { weights_version: 0, positions }));
            Ok(Arc::new(Self {
                vision,
                cropper,
                cache: PictureCache::default(),
                parts,
                token_bytes,
                stage,
                batch,
                state,
                is_asleep: AtomicBool::new(false),
            }))
        })
    }

    pub async fn encode(&self, crops: &[Arc<Picture>]) -> Result<Encoded, Error> {
        let state = Arc::new(self.state.clone().read_owned().await);
        if self.is_asleep.load(SeqCst) {
            return Err(Error::Asleep);
        }
        let Processing { patch, mean, std, .. } = self.vision.processing;
        let encode = async |index: usize| {
            let (crop, state) = (crops[index].clone(), state.clone());
            let inputs = move || {
                let grid = Grid { height: crop.height / patch, width: crop.width / patch };
                let mut inputs = vec![Tensor::new(grid, Patcher { side: patch, mean, std }.patches(&crop))];
                inputs.extend(state.positions.iter().flat_map(|patches| positions::inputs(patches, grid)));
                inputs
            };
            self.stage.encode_with(inputs).await.map(Arc::new)
        };
        let crops = stream::iter(0..crops.len()).map(&encode).buffered(2 * self.batch).try_collect().await?;
        Ok(Encoded { weights_version: state.weights_version, crops })
    }

    /// It waits for an update that has begun.
    pub async fn weights_version(&self) -> usize {
        self.state.read().await.weights_version
    }

    fn load(&self, new: parts::Tower, state: &mut State) -> Result<()> {
        state.weights_version += 1;
        state.positions = new.positions;
        self.cache.clear();
        lock(&self.stage.encoder).load_weights(&new.program)?;
        tokmill_models::check_unchanged(&new.program)
    }
}

impl Companion for Tower {
    fn sleep(&self) -> Result<()> {
        self.is_asleep.store(true, SeqCst);
        let _no_crops = self.state.blocking_write();
        lock(&self.stage.encoder).park().context("the vision tower could not sleep")
    }

    fn wake(&self) -> Result<()> {
        lock(&self.stage.encoder).wake()?;
        self.is_asleep.store(false, SeqCst);
        Ok(())
    }

    /// Weights that leave the tower out keep it as it is.
    fn read(self: Arc<Self>, source: &WeightSource) -> Result<LoadWeights> {
        let mut state = pollster::block_on(self.state.clone().write_owned());
        let new = self.vision.tower(source).with_context(|| format!("cannot take {source}"))?;
        new.iter().try_for_each(|new| lock(&self.stage.encoder).check_weights(&new.program))?;
        Ok(Box::new(move || new.map_or(Ok(()), |new| self.load(new, &mut state))))
    }
}
