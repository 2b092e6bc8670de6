//! What surrounds a variant's main launch: its workspace, and the launches before and after.

use super::launch::Launch;
use super::problem::Problem;
use super::source::Source;
use super::{Step, Variant};
use gemmc_bundle::{Arg, COUNTER_BYTES, Formula, Geometry, NO_RULE, Numerics};
use gemmc_dsl::model::DimId;
use gemmc_element::Elem;
use gemmc_ir::Space;

#[derive(Clone, Debug)]
pub struct Scratch {
    reserved: Option<Formula>,
    pub before: Vec<Step>,
    pub after: Vec<Step>,
}

impl Scratch {
    pub fn new(problem: &Problem) -> Scratch {
        Scratch { reserved: problem.reserved.clone(), before: Vec::new(), after: Vec::new() }
    }

    /// The bytes reserved so far, if any.
    pub fn reserved(&self) -> Option<Formula> {
        self.reserved.clone()
    }

    /// Reserves a dense tensor, given its outer dimensions with their sizes, and its last one with
    /// the bytes of a row, a multiple of 16.
    pub fn tensor(
        &mut self,
        name: &str,
        elem: Elem,
        outer: &[(DimId, Formula)],
        (last, row_bytes): (DimId, Formula),
    ) -> Source {
        let (mut strides, mut bytes) = (vec![elem.bytes().into()], row_bytes);
        for (_, size) in outer.iter().rev() {
            strides.insert(0, bytes.clone());
            bytes = bytes * size;
        }
        let dims: Vec<DimId> = outer.iter().map(|(id, _)| *id).chain([last]).collect();
        let mut result =
            Source::strided(name, elem, &dims, strides, (Arg::Workspace, self.reserve(bytes)));
        result.buffers[0].align = 16;
        result
    }

    /// The offset of `bytes` of workspace, which is a multiple of 256.
    pub fn reserve(&mut self, bytes: Formula) -> Formula {
        let start = self.reserved.take().unwrap_or(Formula::Const(0));
        self.reserved = Some(&start + bytes.round_up(256));
        start + COUNTER_BYTES
    }

    /// The size of the workspace. A launch that reserves nothing needs none.
    pub fn bytes(&self) -> Formula {
        let with_counters = |bytes: &Formula| bytes + bytes.min(1) * COUNTER_BYTES;
        self.reserved.as_ref().map_or(Formula::Const(0), with_counters)
    }

    /// A variant of all the launches, which has no needs and is a candidate everywhere.
    pub fn variant(self, main: Step, geometry: Geometry, cost: Formula) -> Variant {
        Variant {
            name: String::new(),
            rule: NO_RULE,
            when: Formula::TRUE,
            needs: Vec::new(),
            features: Vec::new(),
            cost,
            workspace: self.bytes(),
            steps: self.steps(main),
            geometry,
            numerics: Numerics::default(),
            part: 0,
            later_parts: 0,
        }
    }

    /// All the launches, in order.
    pub fn steps(self, main: Step) -> Vec<Step> {
        self.before.into_iter().chain([main]).chain(self.after).collect()
    }
}

pub fn workspace(launch: &Launch) -> Space {
    Space::Buffer(launch.buffer(Arg::Workspace))
}
