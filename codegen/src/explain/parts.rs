//! What a layer is cut into, and why.

use gemmc_dsl::model::{DimId, Kernel, Output, ParamId, Part, Work};
use std::fmt;

pub struct PartSummary {
    /// As the names of its variants start, such as `p2`.
    pub name: String,
    pub writes: String,
    pub work: String,
    /// For a temporary, why it is not computed where it is used.
    pub cut: Option<&'static str>,
}

/// None for a kernel that is one product.
pub fn parts(kernel: &Kernel) -> Vec<PartSummary> {
    let dim = |&dim: &DimId| &*kernel.all_dims.names[dim];
    let tensor = |id: ParamId| &*kernel.tensor(id).name;
    let summary = |(index, part): (usize, &Part)| {
        let Output { name, elem, dims } = kernel.output(part.target);
        let work = match &part.work {
            Work::Product(product) => {
                let dots = product.dots.iter().map(|dot| {
                    let [a, b] = dot.operands.each_ref().map(|operand| tensor(operand.param));
                    format!("dot({a}, {b}, {})", dim(&product.summed))
                });
                let rest = if product.epilogue.nodes.len() > 1 { " with an epilogue" } else { "" };
                Vec::from_iter(dots).join(" and ") + rest
            }
            Work::General(general) => {
                let kind = match (general.index, general.reductions.len()) {
                    (Some(_), _) => "a store",
                    (None, 0) => "elementwise work",
                    (None, 1) => "a reduction",
                    (None, _) => "reductions",
                };
                let reads = Vec::from_iter(part.reads().into_iter().map(tensor));
                if reads.is_empty() {
                    kind.into()
                } else {
                    format!("{kind} on {}", reads.join(", "))
                }
            }
        };
        let writes = format!("{name}: {elem}[{}]", Vec::from_iter(dims.iter().map(dim)).join(", "));
        PartSummary { name: format!("p{}", index + 1), writes, work, cut: part.why }
    };
    kernel.parts.iter().enumerate().filter(|_| kernel.product().is_none()).map(summary).collect()
}

impl fmt::Display for PartSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} writes {} by {}", self.name, self.writes, self.work)?;
        self.cut.map_or(Ok(()), |why| write!(f, "; kept because {why}"))
    }
}
