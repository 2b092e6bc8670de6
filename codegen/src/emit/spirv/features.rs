//! Which optional device features a function's operations call for.

use gemmc_bundle::Feature;
use gemmc_ir::{Alu, FragmentOp, Function, Half, Op, Special};

/// What a Vulkan device must offer to run `function`.
///
/// Conversions of halves call for nothing: they can be done in integers, where a driver would flush
/// their subnormals.
pub fn features(function: &Function) -> Vec<Feature> {
    let mut features = Vec::new();
    let mut need = |feature: Feature| {
        if !features.contains(&feature) {
            features.push(feature);
        }
    };
    let (mut uses_subgroups, has_tiles) =
        (function.subgroup_size.is_some(), gemmc_ir::has_tiles(function));
    function.for_each_inst(|inst| match inst.op {
        Op::Alu(Alu::PairAdd(Half::F16) | Alu::PairMul(Half::F16) | Alu::PairFma(Half::F16)) => {
            need(Feature::HalfArithmetic);
        }
        Op::Alu(Alu::Dot4) => need(Feature::IntegerDot),
        Op::Special(Special::LaneIndex | Special::SubgroupIndex | Special::SubgroupSize)
        | Op::Shuffle(_)
        | Op::SubgroupSum
        | Op::SubgroupBarrier => uses_subgroups = true,
        Op::Fragment(_) if has_tiles => {
            need(Feature::HalfArithmetic);
            need(Feature::CooperativeMatrix2);
        }
        Op::Fragment(FragmentOp::MultiplyAdd { a, b, .. }) => {
            let [a, b] = [a, b].map(|fragment| function.fragments[fragment.0 as usize]);
            need(Feature::CooperativeMatrix {
                shape: [a.rows, b.columns, a.columns],
                input: a.elem,
            });
            uses_subgroups = true;
        }
        Op::Mma(mma) => {
            need(Feature::CooperativeMatrix { shape: mma.shape.map(u32::from), input: mma.a });
            need(Feature::NvidiaLanes);
            need(Feature::HalfArithmetic);
            uses_subgroups = true;
        }
        _ => {}
    });
    if function.fragments.iter().any(|fragment| Half::of(fragment.elem).is_some()) {
        need(Feature::HalfArithmetic);
    }
    if uses_subgroups {
        need(Feature::SubgroupArithmetic);
        if let Some(size) = function.subgroup_size {
            need(Feature::SubgroupSize(size));
        }
    }
    features
}
