//! Brings the first operand into its activation tiles, ahead of the steps that read them.

use gemmc_ir::Value;

use super::activations::{ActivationTile, Converted};
use super::place::ThreadPlace;
use crate::decode::{Decoder, Matrix, Tape};
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::tile::prefetch::Prefetch;
use crate::tile::thread::{sync_block, thread_index};

/// Those of all of a block's activation tiles, which hold the same steps.
pub struct Fillers<'l>(Vec<Filler<'l>>);

impl<'l> Fillers<'l> {
    pub fn new(
        x_tiles: &'l [ActivationTile],
        launch: &'l Launch,
        place: &'l ThreadPlace,
    ) -> Fillers<'l> {
        Fillers(x_tiles.iter().map(|x_tile| Filler::new(x_tile, launch, place)).collect())
    }

    /// Starts the loads for the activation tiles that begin at `step`.
    pub fn fetch(&mut self, step: Value) {
        self.0.iter_mut().for_each(|filler| filler.fetch(step));
    }

    /// Fills the activation tiles if they begin at `step`.
    pub fn fill(&self, step: Value) {
        let Filler { launch, x_tile, .. } = self.0[0];
        let b = &launch.b;
        let barrier_unless_staged = || b.when(b.bool(!x_tile.plan.shape.staged), || sync_block(b));
        b.when(b.eq(b.rem(step, x_tile.steps), 0), || {
            barrier_unless_staged();
            self.0.iter().for_each(|filler| filler.fill(b.no_hoist(step)));
            barrier_unless_staged();
        });
    }

    /// Starts the loads for the next activation tiles, if those at `step` of `steps` are new.
    pub fn advance(&mut self, step: Value, steps: Value) {
        let Filler { launch, x_tile, .. } = self.0[0];
        let (b, next) = (&launch.b, launch.b.add(step, x_tile.steps));
        let is_due = b.and(b.eq(b.rem(step, x_tile.steps), 0), b.lt(next, steps));
        b.when(is_due, || self.fetch(b.no_hoist(next)));
    }
}

/// Has the block fill an activation tile. What lies past K or the last token is never used, so it
/// is skipped or read from nearer.
struct Filler<'l> {
    x_tile: &'l ActivationTile<'l>,
    launch: &'l Launch<'l>,
    place: &'l ThreadPlace<'l>,
    matrix: Matrix<'l>,
    scales: Option<Matrix<'l>>,
    ahead: Prefetch,
}

/// A piece that a thread converts.
struct Task {
    token: Index,
    /// Its number in the activation tile's row, and in the operand's.
    piece: Index,
    along_k: Value,
    exists: Value,
}

impl<'l> Filler<'l> {
    fn new(x_tile: &'l ActivationTile, launch: &'l Launch, place: &'l ThreadPlace) -> Filler<'l> {
        let (matrix, scales) = x_tile.bind(launch, &place.work.batch);
        Filler { x_tile, launch, place, matrix, scales, ahead: Prefetch::default() }
    }

    /// An activation tile that lasts longer is refilled too seldom to be worth the registers. Teams
    /// quantize one token faster if they need not wait for the second operand's loads too.
    fn runs_ahead(&self) -> bool {
        let is_brief = self.x_tile.steps <= 2 || self.launch.problem.arch.tuning.direct_gemv;
        is_brief && (self.x_tile.team == 1 || self.x_tile.plan.shape.tokens > 1)
    }

    fn tasks(&self, step: Value) -> Vec<Task> {
        let (b, x_tile, shape) = (&self.launch.b, self.x_tile, self.x_tile.plan.shape);
        let in_step = shape.step_depth() / x_tile.piece;
        let (in_row, count) = (x_tile.steps * in_step, shape.tokens * x_tile.steps * in_step);
        // Pinned, so that its addresses do not occupy registers during the products.
        let thread = b.no_hoist(thread_index(b));
        let task = |first: u32| {
            let task = b.min(b.add(thread, first), count - 1);
            let (token, piece) = (b.div(task, in_row), b.rem(task, in_row));
            Task {
                token: Index::below(token, shape.tokens),
                piece: Index::below(piece, in_row),
                along_k: b.add(b.mul(step, in_step), piece),
                exists: b.lt(thread, count - first),
            }
        };
        (0..count).step_by(shape.threads() as usize).map(task).collect()
    }

    fn pieces(&self) -> Value {
        self.launch.word(self.launch.problem.k() / self.x_tile.piece)
    }

    fn convert(&self, (decoder, tape): (&mut Decoder, &Tape), task: &Task) -> Converted {
        let (launch, b, piece) = (self.launch, &self.launch.b, self.x_tile.piece);
        let k = Index::of(b.min(task.along_k, b.sub(self.pieces(), 1))) * piece;
        let row = self.place.work.point(0, &task.token, 1);
        let point = |i| row.with(launch.problem.kernel.summed, k.clone() + i);
        let scale = self
            .scales
            .as_ref()
            .map(|scales| scales.decoder().on(tape).value(&self.x_tile.scale_point(b, &point(0))));
        self.x_tile.convert(launch, decoder, &(0..piece).map(point).collect::<Vec<_>>(), scale)
    }

    /// Starts the loads for the activation tile that begins at `step`.
    fn fetch(&mut self, step: Value) {
        if !self.runs_ahead() {
            return;
        }
        let mut ahead = std::mem::take(&mut self.ahead);
        ahead.load(&self.launch.b, |tape| {
            let mut decoder = self.matrix.decoder().on(tape);
            self.tasks(step).iter().for_each(|task| drop(self.convert((&mut decoder, tape), task)));
        });
        self.ahead = ahead;
    }

    fn fill(&self, step: Value) {
        let (b, x_tile, tasks) = (&self.launch.b, self.x_tile, self.tasks(step));
        let fill = || {
            let tape = &self.ahead.take(b).tape_here(b);
            let mut decoder = self.matrix.decoder().on(tape);
            let all: Vec<_> =
                tasks.iter().map(|task| self.convert((&mut decoder, tape), task)).collect();
            for (task, converted) in tasks.iter().zip(&all) {
                let k = task.piece.clone() * x_tile.piece;
                b.when(task.exists, || x_tile.store(b, &task.token, &k, converted));
            }
        };
        match &tasks[..] {
            [only] if x_tile.team == 1 => {
                b.when(b.and(only.exists, b.lt(only.along_k, self.pieces())), fill)
            }
            _ => fill(),
        }
    }
}
