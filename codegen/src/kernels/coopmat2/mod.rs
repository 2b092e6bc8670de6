//! The family on NVIDIA's cooperative matrix 2, where the driver stages and multiplies whole tiles.
//!
//! Dense `f16` is loaded by tensor addressing, and a [`Method`] says what becomes of the rest.
//! Tiles at an edge move inward, so no load is clamped.

mod kernel;

use crate::cost::{Model, Resources};
use crate::lower::Variant;
use gemmc_bundle::{Check, Formula, Geometry, Numerics};
use gemmc_dsl::model::Knobs;
use gemmc_element::Elem;
use gemmc_ir::Half;

use crate::arch::AtomKind;
use crate::lower::problem::{Problem, dim, sm_count};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::plan::{Candidate, Family, Space};
use crate::slowness::{Profile, Reason, Rows, objections};
use crate::tile::mma::workgroup::{STRETCH, is_addressed};
use crate::tile::prepass::unpack::{
    CODE_GROUP, Unpacked, multiplies_codes, unpack_codes, unpack_values,
};
use crate::tile::thread::WARP_SIZE;
use kernel::{Method, Shape};

pub struct Coopmat2;

impl Family for Coopmat2 {
    fn profile(&self) -> Profile {
        let has = |arch: &crate::Arch| arch.has_atom(AtomKind::Workgroup);
        let hardware = "Vulkan's VK_NV_cooperative_matrix2";
        Profile { name: "nv2", rows: Rows::Many, hardware: Some((hardware, has)) }
    }

    fn objection(&self, problem: &Problem) -> Option<Reason> {
        let takes = format!(
            "it multiplies only in `f16`, or `quantize(x, i8, {CODE_GROUP})` by 8-bit codes, \
             into an `f16` or `f32` result of one dimension of rows by one last dimension"
        );
        objections::true_f32(problem)
            .or_else(|| objections::not_one_product(problem))
            .or(Some(Reason::new(takes)))
    }

    fn own<'p>(&self, problem: &'p Problem<'p>, space: Space) -> Vec<Candidate<'p>> {
        let Some(method) = method_for(problem) else { return Vec::new() };
        // Several widths, so that one of them fills the last wave of blocks.
        let tiles: &[([u32; 3], u32)] = match (method, space) {
            (Method::Codes, Space::Default) => &[([128, 128, CODE_GROUP], 256)],
            (Method::Codes, Space::Wide) => {
                &[([128, 160, CODE_GROUP], 256), ([64, 64, CODE_GROUP], 128)]
            }
            (_, Space::Default) => &[
                ([128, 128, 64], 256),
                ([128, 160, 64], 256),
                ([128, 192, 64], 256),
                ([128, 224, 64], 256),
            ],
            (_, Space::Wide) => &[
                ([128, 256, 64], 256),
                ([256, 128, 64], 256),
                ([128, 128, 32], 128),
                ([128, 160, 32], 128),
            ],
        };
        let loaded = tiles.iter().map(|&(tile, threads)| Shape { tile, threads, method });
        let decoded = Shape { tile: [256, 128, 64], threads: 256, method: Method::Callback };
        let has_callback = method == Method::Values
            && !is_addressed(problem, &problem.dots[0][1], problem.columns[0]);
        let shapes = loaded.chain(has_callback.then_some(decoded));
        shapes
            .map(|shape| Candidate::new(shape.name(), move || Ok(lower(problem, shape))))
            .collect()
    }

    fn scheduled<'p>(&self, _: &'p Problem<'p>, _: &Knobs, _: bool) -> Option<Candidate<'p>> {
        None
    }
}

impl Shape {
    fn name(self) -> String {
        let ([m, n, k], warps) = (self.tile, self.threads / 32);
        let method = ["", "-decode", "-codes"][self.method as usize];
        format!("nv2-{m}x{n}x{k}-w{warps}{method}")
    }
}

/// The family takes one product of two matrices, with a result that tensor addressing can store.
fn method_for(problem: &Problem) -> Option<Method> {
    let (kernel, [[x, w]]) = (problem.kernel, &problem.dots[..]) else { return None };
    let suits = problem.arch.has_atom(AtomKind::Workgroup)
        && x.ids.or(w.ids).is_none()
        && !w.is_quantized()
        && problem.rows.len() == 1
        && kernel.result_dims.last().is_some_and(|&last| problem.columns == [last])
        && matches!(kernel.result_elem, Elem::F16 | Elem::F32);
    let has_codes = multiplies_codes(problem);
    let has_values = !x.is_quantized() && problem.half_precision() == Some(Half::F16);
    (suits && (has_codes || has_values)).then_some(if has_codes {
        Method::Codes
    } else {
        Method::Values
    })
}

fn lower(problem: &Problem, shape: Shape) -> Variant {
    let (kernel, mut scratch) = (problem.kernel, Scratch::new(problem));
    let (mut needs, mut unpacking) =
        (vec![problem.depth_is_multiple_of(STRETCH)], Formula::Const(0));
    let sources = [0, 1].map(|i| {
        let (mut source, side) =
            (problem.dots[0][i].clone(), [problem.rows[0], problem.columns[0]][i]);
        let text = format!("{} is at least {}", kernel.dims[side], shape.tile[i]);
        needs.push(Check { holds: dim(side).at_least(shape.tile[i]), text });
        needs.extend(source.promise_runs(kernel.summed, STRETCH));
        let stays =
            is_addressed(problem, &source, side) || shape.method == Method::Callback && i == 1;
        let unpacked = match shape.method {
            Method::Codes => unpack_codes(problem, &mut scratch, &source),
            _ if stays => return Unpacked { elements: source, factors: None },
            _ => unpack_values(problem, &mut scratch, &source),
        };
        let bytes = source.bytes() + unpacked.elements.bytes();
        unpacking = &unpacking + bytes / problem.bandwidth() + 2000;
        unpacked
    });
    let step = kernel::multiply(problem, shape, &sources, &mut needs);
    let (bytes, work) = (problem.operand_bytes(), work(problem, shape, &step.blocks));
    let cost =
        Resources { bytes, work, waiting: unpacking + 4000 }.nanoseconds(problem, Model::Nv2);
    let geometry = Geometry {
        unit: "matrix".into(),
        ..problem.geometry("nv2", shape.tile, shape.threads / WARP_SIZE)
    };
    let numerics =
        if shape.method == Method::Codes { Numerics::default() } else { numerics(problem) };
    Variant { needs, numerics, ..scratch.variant(step, geometry, cost) }
}

fn work(problem: &Problem, shape: Shape, blocks: &Formula) -> Formula {
    let ([m, n, _], rates) = (shape.tile, &problem.arch.rates);

    let instructions = 2 * (m + n)
        + match shape.method {
            Method::Values => 0,
            Method::Callback => 30 * n,
            Method::Codes => 4 * m * n / CODE_GROUP,
        };
    let block = problem.k() * (m * n) / rates.matrix_fmas
        + problem.k() * instructions / rates.lane_instructions;
    blocks.ceil_div(sm_count()) * block
}

fn numerics(problem: &Problem) -> Numerics {
    let is_rounded = |it: &&Source| it.dense_elem() != Some(Elem::F16) && problem.cast(0).is_none();
    Numerics {
        operand_type: Some(Elem::F16),
        operand_roundings: problem.dots[0].iter().filter(is_rounded).count() as u32,

        truncated_sum_bits: Some(23),
        ..Numerics::default()
    }
}
