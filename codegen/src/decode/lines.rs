//! Finds the buffers that can be copied to shared memory in long runs.

use super::analysis::Analysis;
use gemmc_dsl::model::{AXIS_K, AXIS_N, AxisId, Expr, Field, FieldDim, FormatLeaf};
use gemmc_element::Elem;

/// A buffer that is an array of lines, each of which holds some rows as an array of units along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lines {
    /// Rows of the matrix in one line.
    pub rows: u32,
    /// Elements along K in one unit.
    pub unit_depth: u32,
    pub unit_bits: u32,
}

impl Lines {
    pub(crate) fn dense(elem: Elem) -> Lines {
        Lines { rows: 1, unit_depth: 1, unit_bits: elem.bits() }
    }

    /// The bytes of a line that hold `depth` elements along K, if those are whole units and bytes.
    pub fn bytes(&self, depth: u32) -> Option<u32> {
        let bits = (depth / self.unit_depth).checked_mul(self.unit_bits)?;
        (depth.is_multiple_of(self.unit_depth) && bits.is_multiple_of(8)).then_some(bits / 8)
    }

    /// What runs of `depth` start at multiples of, up to 16 bytes, where K is whole runs.
    pub fn align(&self, depth: u32) -> Option<u32> {
        let bytes = self.bytes(depth).or_else(|| self.bytes(self.unit_depth))?;
        Some(crate::index::gcd(bytes.into(), 16) as u32)
    }
}

/// The positions of a field's lines and units. The only group of a row may stand between them.
fn outer_dims(field: &Field) -> Option<[usize; 2]> {
    let is_idle = |dim: &FieldDim| dim.axis.is_none() && dim.extent.constant() == Some(1);
    Some([0, (1..field.dims.len()).find(|&at| !is_idle(&field.dims[at]))?])
}

impl Analysis {
    pub(crate) fn lines(&self, buffer: usize) -> Option<Lines> {
        self.lines_of(buffer, [AXIS_N, AXIS_K])
    }

    /// The same of a buffer whose lines run along N, as if the matrix were transposed.
    pub(crate) fn lines_across(&self, buffer: usize) -> Option<Lines> {
        self.lines_of(buffer, [AXIS_K, AXIS_N])
    }

    fn lines_of(&self, buffer: usize, roots: [AxisId; 2]) -> Option<Lines> {
        let mut fields = self.format.fields.iter().filter(|field| field.buffer == buffer);
        let lines = self.field_lines(fields.next()?, roots)?;
        let agree = fields.all(|field| self.field_lines(field, roots) == Some(lines));
        (agree && self.reads_only_own_units(buffer)).then_some(lines)
    }

    fn field_lines(&self, field: &Field, [outer, inner]: [AxisId; 2]) -> Option<Lines> {
        let [line, unit] = outer_dims(field)?.map(|position| &field.dims[position]);
        let unit_bits = u32::try_from(unit.stride.constant()?).ok()?;
        let lines = Lines {
            rows: self.leading_divisor(line.axis?, outer)?,
            unit_depth: self.leading_divisor(unit.axis?, inner)?,
            unit_bits,
        };
        // A line with a header is longer than its units.
        let probe = u64::from(lines.unit_depth) * 8;
        let is_only_units = line.stride.eval(probe, probe) == u64::from(unit_bits) * 8;
        (is_only_units && field.offset.constant()? < unit_bits.into()).then_some(lines)
    }

    /// `d`, for an axis that equals `root / d`.
    fn leading_divisor(&self, axis: AxisId, root: AxisId) -> Option<u32> {
        match self.format.axes[axis].digit {
            None => (axis == root).then_some(1),
            Some(digit) if digit.modulus.is_none() => {
                self.leading_divisor(digit.parent, root)?.checked_mul(digit.divisor)
            }
            Some(_) => None,
        }
    }

    fn reads_only_own_units(&self, buffer: usize) -> bool {
        self.graph.nodes.iter().all(|node| match node.expr {
            Expr::Leaf(FormatLeaf::Field { field, ref indices }) => {
                let field = &self.format.fields[field];
                let mut outer = outer_dims(field).into_iter().flatten();
                field.buffer != buffer
                    || outer.all(|at| {
                        field.dims[at].axis.map(|axis| Expr::Leaf(FormatLeaf::Axis(axis))).as_ref()
                            == Some(&self.graph[indices[at]].expr)
                    })
            }
            _ => true,
        })
    }

    /// For each buffer, whether it holds something that changes from element to element.
    pub fn code_buffers(&self) -> Vec<bool> {
        let mut fine = vec![false; self.format.buffers.len()];
        for (node, &period) in self.graph.nodes.iter().zip(&self.periods) {
            if let Expr::Leaf(FormatLeaf::Field { field, .. }) = node.expr {
                let field = &self.format.fields[field];
                let is_table = !field.dims.is_empty()
                    && field.dims.iter().all(|d| d.axis.is_none() && !d.is_flat());
                fine[field.buffer] |= (1..=8).contains(&period) && !is_table;
            }
        }
        fine
    }
}
