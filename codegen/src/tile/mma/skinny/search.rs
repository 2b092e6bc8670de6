//! Ranks the ways to deal a span to lanes, by lowering each and counting what it takes.

use gemmc_ir::{Access, Alu, Function, Inst, Op, Space, Special, Stmt, Type, Value};

use super::k_order::{KOrder, Scaling, Site};
use super::multiply::{Fragments, SkinnyMma};
use super::operands::{SkinnyOperands, TILE_ROWS};
use super::shape::SkinnyTiling;
use super::weights::WeightStage;
use crate::decode::{Decoder, Matrix};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::trial::Trials;
use crate::tile::banks::{BANKS_BYTES, Pattern, cheapest_pitch};
use crate::tile::thread::quad_and_lane;

/// Registers that sums, operands and addresses take, beside what is held or loaded.
const WORKING_REGISTERS: u32 = 24;
/// For each register that a thread lacks.
const SPILL_CYCLES: u32 = 12;
/// What conflicts may add to a turn that waits for memory anyway, as those of few tokens do.
const IDLE_WAVEFRONTS: u32 = 32;

#[derive(Clone)]
pub struct Ranked {
    pub k_order: KOrder,
    /// The pitch of staged rows, modulo the width of the banks.
    pub pitch_residue: u32,
    /// An estimate for one warp's product of one span.
    pub cycles: u32,
    /// What a thread holds meanwhile.
    registers: u32,
}

/// The cheapest first.
pub fn k_orders(it: &SkinnyOperands, shape: &SkinnyTiling) -> Vec<Ranked> {
    static ORDERS: Trials<Vec<Ranked>> = Trials::empty();
    let operands = SkinnyOperands { problem: it.problem.on_trial(), ..it.clone() };
    let mut ranked = ORDERS
        .run(&(operands, SkinnyTiling { k_order: 0, ..*shape }), |(it, shape)| try_all(it, shape));
    for ranked in &mut ranked {
        ranked.cycles += SPILL_CYCLES * ranked.registers.saturating_sub(shape.registers(it));
    }
    ranked.sort_by_key(|ranked| ranked.cycles);
    ranked
}

fn try_all(it: &SkinnyOperands, shape: &SkinnyTiling) -> Vec<Ranked> {
    let top = shape.span.ilog2() - 1;
    let neighbours = (1..top).map(|low| [low, low + 1]);
    let apart = (3..top - 1).map(|low| [low, top]);
    let scalings = [Scaling::QuadSums, Scaling::LaneSums, Scaling::PairSums, Scaling::Weights];
    let mut ranked = Vec::new();
    for lane_bits in neighbours.chain(apart) {
        let k_orders =
            scalings.iter().filter_map(|&scaling| KOrder::new(it, shape, lane_bits, scaling));
        // Scaling the sums of a lane's own group always beats scaling its weights.
        let count = if shape.tokens <= 2 { 1 } else { 2 };
        ranked
            .extend(k_orders.take(count).filter_map(|k_order| lower_on_trial(it, shape, k_order)));
    }
    ranked
}

fn lower_on_trial(
    it: &SkinnyOperands,
    shape: &SkinnyTiling,
    mut k_order: KOrder,
) -> Option<Ranked> {
    let launch = Launch::new(&it.problem, 32);
    let b = &launch.b;
    let mut matrix = Matrix::bind(&launch, &it.weights[0], &Point::default());
    matrix.stage_codebooks();
    let unknown = || b.load(Access::aligned(Space::Shared, 4), b.word(0))[0];
    let (tile, span) = (Index::of(unknown()), Index::of(unknown()));
    let quad = Index::below(quad_and_lane(b).0, 8);
    let rows = [0, 8].map(|below| match it.line_rows {
        1 => Index::of(unknown()),
        _ => tile.clone() * TILE_ROWS + quad.clone() + below,
    });
    let rows = rows.map(|row| launch.unflatten(&it.problem.columns, &row));
    let site = Site {
        rows,
        start: span * shape.span + k_order.lane_start(b, quad_and_lane(b).1),
        end: None,
        has_second_row: true,
    };
    let stage = &WeightStage::new(it, &it.weights[0], shape, 0)?;
    let aim_at =
        |bases| move |decoder: &mut Decoder, row: usize| stage.aim_anywhere(decoder, row, bases);
    k_order.fit(it, &mut matrix.decoder(), &site, &aim_at([unknown(), unknown()]));

    let product = SkinnyMma { launch: &launch, operands: it, shape, k_order: &k_order };
    let prepare = |_| {
        let segments = k_order.segments.iter();
        let words =
            segments.clone().map(|it| it.steps.iter().map(|_| [unknown(), unknown()]).collect());
        let scales = segments.map(|_| [unknown(), unknown()].map(|word| b.bitcast(word)));
        let scales = it.quantized.map(|_| scales.collect());
        product.prepare(Fragments { words: words.collect(), scales })
    };
    let tokens: Vec<_> = (0..shape.token_tiles()).map(prepare).collect();
    b.for_range(0, launch.blocks(), 1, |_| {
        let mut sums = vec![[b.float(0.0); 4]; tokens.len()];
        let aim = aim_at([unknown(), unknown()]);
        product.multiply(&mut matrix.decoder(), (&site, &aim), &tokens, &mut sums);
        let stride = 4 / k_order.sums_per_lane(shape) as usize;
        for &sum in sums.iter().flatten().step_by(stride) {
            b.store(Access::aligned(Space::Shared, 4), b.word(0), &[b.bitcast(sum)]);
        }
    });
    let [pitch_residue, cycles, registers] = estimate(&launch.b.finish(), it, shape);
    Some(Ranked { k_order, pitch_residue, cycles, registers })
}

/// The best pitch for the last loop of `function`, and the cycles and registers of one turn at that pitch.
fn estimate(function: &Function, it: &SkinnyOperands, shape: &SkinnyTiling) -> [u32; 3] {
    let Some(Stmt::Loop { body, .. }) = function.body.last() else { return [0; 3] };
    let mut insts: Vec<&Inst> = Vec::new();
    gemmc_ir::for_each_inst(body, &mut |inst| insts.push(inst));
    let lanes = [0, 1, 2, 3, 4].map(|lane| values_in_lane(function, lane));
    let patterns = insts.iter().filter_map(|inst| match inst.op {
        Op::Load(access) if access.space == Space::Shared => {
            let at = |lane: usize| lanes[lane][inst.args[0].0 as usize] as u32;
            let offsets = [0, 1, 2, 3].map(|lane| at(lane).wrapping_add(access.displacement));
            Some((Pattern { offsets, bytes: access.bytes.into() }, at(4).wrapping_sub(at(0))))
        }
        _ => None,
    });
    let allowance = if shape.tokens <= 4 { IDLE_WAVEFRONTS } else { 0 };
    let (pitch_residue, wavefronts) = match it.line_rows {
        1 => cheapest_pitch(&patterns.map(|(pattern, _)| pattern).collect::<Vec<_>>(), allowance),
        // A load that no row moves is of a table, whose words lie in banks of their own.
        _ => (
            0,
            patterns
                .map(|(it, pitch)| if pitch == 0 { 1 } else { it.wavefronts(pitch % BANKS_BYTES) })
                .sum(),
        ),
    };

    let mut defined_inside = vec![false; function.values.len()];
    insts.iter().flat_map(|inst| &inst.results).for_each(|v| defined_inside[v.0 as usize] = true);
    let mut held: Vec<Value> = insts.iter().flat_map(|inst| inst.args.clone()).collect();
    function.for_each_inst(|inst| {
        if matches!(inst.op, Op::Const(_)) {
            defined_inside[inst.results[0].0 as usize] = true;
        }
    });
    held.retain(|value| !defined_inside[value.0 as usize]);
    held.sort();
    held.dedup();
    let loads = insts.iter().filter(|inst| matches!(inst.op, Op::Load(Access { bytes: 8.., .. })));
    let live = held.len() + loads.map(|inst| inst.results.len()).sum::<usize>();
    let half_cycles: u32 = insts.iter().map(|inst| half_cycles(function, inst)).sum();
    [pitch_residue, half_cycles / 2 + wavefronts, live as u32 + WORKING_REGISTERS]
}

/// Logic and conversions issue at half the rate of multiplications.
fn half_cycles(function: &Function, inst: &Inst) -> u32 {
    match inst.op {
        Op::Alu(Alu::Bitcast | Alu::Narrow | Alu::Widen) | Op::Get(_) | Op::Set(_) => 0,
        Op::Alu(Alu::PairAdd(_) | Alu::PairMul(_) | Alu::PairFma(_) | Alu::UnpackHalf { .. }) => 2,
        Op::Alu(Alu::Add | Alu::Sub | Alu::Mul | Alu::Fma)
            if function.type_of(inst.results[0]) == Type::F32 =>
        {
            2
        }
        Op::Mma(_) => 4,
        Op::Load(Access { space: Space::Buffer(_), .. }) => 12,
        _ => 3,
    }
}

/// Every value of a function in one lane, taking all that is loaded or passed as zero.
fn values_in_lane(function: &Function, lane: u64) -> Vec<u64> {
    let mut values = vec![0; function.values.len()];
    function.for_each_inst(|inst| {
        let value = match inst.op {
            Op::Const(bits) => bits,
            Op::Special(Special::LaneIndex) => lane,
            Op::Alu(alu)
                if !matches!(alu, Alu::Div | Alu::Rem) || values[inst.args[1].0 as usize] != 0 =>
            {
                let (args, last) = (&inst.args[..], inst.args.len() - 1);
                let at = |index: usize| values[args[index].0 as usize];
                gemmc_ir::evaluate(
                    alu,
                    function.type_of(args[0]),
                    [at(0), at(last.min(1)), at(last)],
                )
            }
            _ => return,
        };
        values[inst.results[0].0 as usize] = value;
    });
    values
}
