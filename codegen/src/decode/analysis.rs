//! Rewrites a format's value as `scale * (±code + zero) + offset`, where all but the code stay
//! the same over a group of elements along K.

use crate::index::gcd;
use gemmc_dsl::model::{
    AXIS_K, AXIS_N, AxisId, Binary, Buffer, Expr, Field, Format, FormatLeaf, Graph, Node, NodeId,
    Size, Type, Unary,
};
use gemmc_element::Elem;
use std::sync::Arc;

/// A subexpression counts as constant over a group if that is a multiple of this. It is the
/// number of elements that are unpacked together.
const SMALLEST_GROUP: u64 = 4;

/// The widest code that is exact in `f16` once biased.
const WIDEST_CODE: u32 = 10;

/// What varies from element to element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// An integer that spans at most ten bits.
    Int { min: i64, max: i64 },
    /// A float of at most 16 bits.
    Float(Elem),
    /// An entry of a table or array of at most 16, chosen by `index`.
    Lookup { index: NodeId, entries: u32, elem: Elem },
    /// Anything else. It is then the whole value.
    General,
}

#[derive(Debug)]
pub struct Analysis {
    pub format: Arc<Format>,
    /// The format's value, followed by the nodes made here.
    pub(crate) graph: Graph<FormatLeaf>,
    /// For each node, the aligned run along K over which it is constant; 0 for all of K.
    pub(crate) periods: Vec<u64>,
    /// For each node, whether it depends on stored data.
    pub(super) reads_data: Vec<bool>,
    /// For each node, the integer of 0 or 1 that is all it depends on, if there is one.
    pub(super) sole_bits: Vec<Option<NodeId>>,
    pub(crate) form: Form,
    /// What remains of the value without its scale, zero and offset, even if no rule covers it.
    pub(crate) varying: NodeId,
    pub code: Code,
    /// The run along K that shares its scale, zero and offset; 0 for all of K.
    pub group: u32,
    /// Groups of two, three or five count too, though nothing unpacks them as codes.
    takes_any_group: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Form {
    pub code: NodeId,
    /// An integer that is 1 where the code is negated.
    pub sign: Option<NodeId>,
    /// An integer.
    pub zero: Option<NodeId>,
    pub scale: Option<NodeId>,
    pub offset: Option<NodeId>,
}

impl Form {
    fn of(code: NodeId) -> Form {
        Form { code, sign: None, zero: None, scale: None, offset: None }
    }
}

impl Analysis {
    pub fn new(format: Arc<Format>) -> Analysis {
        Analysis::with_leaf_period(format, 0, false)
    }

    /// Whether it has codes as the language sees them, however short their groups.
    pub fn has_codes(&self) -> bool {
        self.code != Code::General
            || Analysis::with_leaf_period(self.format.clone(), 0, true).code != Code::General
    }

    /// A dense tensor: one field, which the tensor's strides locate.
    pub fn dense(elem: Elem) -> Analysis {
        let ty = elem.int_range().map_or(Type::Float, |(min, max)| Type::Int { min, max });
        let expr = Expr::Leaf(FormatLeaf::Field { field: 0, indices: Vec::new() });
        let (name, offset, bits) = (String::new(), Size::Const(0), Size::Const(elem.bits().into()));
        let format = Format {
            name: elem.to_string(),
            axes: Vec::new(),
            buffers: vec![Buffer { name: name.clone(), bits, align: elem.bytes() }],
            fields: vec![Field { name, buffer: 0, elem, offset, dims: Vec::new() }],
            tables: Vec::new(),
            value: Graph { nodes: vec![Node { expr, ty }], root: 0 },
            limits: Vec::new(),
        };
        Analysis::with_leaf_period(Arc::new(format), 1, false)
    }

    fn with_leaf_period(format: Arc<Format>, leaf_period: u64, takes_any_group: bool) -> Analysis {
        let root = format.value.root;
        let mut analysis = Analysis {
            format: format.clone(),
            graph: Graph { nodes: Vec::new(), root },
            periods: Vec::new(),
            reads_data: Vec::new(),
            sole_bits: Vec::new(),
            form: Form::of(root),
            varying: root,
            code: Code::General,
            group: 0,
            takes_any_group,
        };
        for node in &format.value.nodes {
            let id = analysis.push(node.expr.clone(), node.ty);
            analysis.periods[id] = gcd(analysis.periods[id], leaf_period);
        }
        let form = analysis.decompose(root);
        (analysis.varying, analysis.code) = (form.code, analysis.classify(form.code));
        if analysis.code != Code::General {
            analysis.form = form;
            let factors = [form.zero, form.scale, form.offset].into_iter().flatten();
            let group = factors.fold(0, |group, id| gcd(group, analysis.periods[id]));
            analysis.group = u32::try_from(group).unwrap_or(0);
        }
        analysis
    }

    pub fn has_scale(&self) -> bool {
        self.form.scale.is_some()
    }

    /// Whether [`super::Decoder::offset`] gives one.
    pub fn has_offset(&self) -> bool {
        self.form.offset.is_some() || self.constant_zero().is_none()
    }

    /// The aligned run of rows that share their scales; 0 for all of them.
    pub fn scale_rows(&self) -> u64 {
        self.form.scale.map_or(0, |scale| self.row_period(scale))
    }

    /// The aligned run of rows over which a node is constant; 0 for all of them.
    pub(super) fn row_period(&self, id: NodeId) -> u64 {
        let mut periods: Vec<u64> = Vec::new();
        for node in &self.graph.nodes {
            periods.push(match &node.expr {
                &Expr::Leaf(FormatLeaf::Axis(axis)) => self.axis_period(axis, AXIS_N),
                expr => expr.operands().fold(0, |period, id| gcd(period, periods[id])),
            });
        }
        periods[id]
    }

    /// The field of codes, if that is a row-major matrix of bytes which the value only scales.
    pub fn plain_byte_field(&self) -> Option<&Field> {
        let Expr::Leaf(FormatLeaf::Field { field, indices }) = &self.graph[self.form.code].expr
        else {
            return None;
        };
        let (field, axes) = (&self.format.fields[*field], [AXIS_N, AXIS_K]);
        let read_at = indices.iter().map(|&index| self.graph[index].expr.clone());
        let is_plain = read_at.eq(axes.map(|axis| Expr::Leaf(FormatLeaf::Axis(axis))))
            && field.dims.iter().map(|dim| dim.axis).eq(axes.map(Some))
            && [&field.offset, &field.dims[1].stride].map(Size::constant) == [Some(0), Some(8)]
            && self.format.fields.iter().filter(|it| it.buffer == field.buffer).count() == 1
            && matches!(field.elem, Elem::E4M3 | Elem::E5M2 | Elem::Int(8))
            && (self.constant_zero(), self.form.offset, self.form.sign) == (Some(0), None, None);
        is_plain.then_some(field)
    }

    /// The most significant bits that a scale can have, if it is a product of `f16`s, integers
    /// and moderate constants.
    pub fn scale_bits(&self) -> Option<u32> {
        self.significant_bits(self.form.scale?)
    }

    fn significant_bits(&self, id: NodeId) -> Option<u32> {
        let (min, max) = self.range(id);
        match self.graph[id].expr {
            _ if self.is_int(id) => Some(64 - min.abs().max(max).leading_zeros()),
            Expr::Float(value) if (1e-3..1e3).contains(&value.abs()) => {
                Some(24 - value.to_bits().trailing_zeros().min(23))
            }
            Expr::Unary(Unary::ToFloat | Unary::Neg, x) => self.significant_bits(x),
            Expr::Binary(Binary::Mul, x, y) => {
                let first = self.significant_bits(x).filter(|&bits| bits < 24 && x != y)?;
                Some(first + self.significant_bits(y)?)
            }
            _ => (self.encoding(id) == Elem::F16).then_some(11),
        }
    }

    pub fn has_sign(&self) -> bool {
        self.form.sign.is_some()
    }

    /// The zero, if it is the same everywhere. Otherwise it counts as part of the offset.
    pub fn constant_zero(&self) -> Option<i64> {
        self.form.zero.map_or(Some(0), |zero| self.int_constant(zero))
    }

    /// The least and greatest code, with its sign and constant zero, where those are known.
    pub fn code_range(&self) -> Option<(f64, f64)> {
        let (min, max) = match (self.code, self.graph[self.form.code].ty) {
            (Code::Int { .. } | Code::Lookup { .. }, Type::Int { min, max }) => {
                (min as f64, max as f64)
            }
            (Code::Float(elem), _) => {
                let largest = elem.decode(elem.float_layout()?.max_finite());
                (-largest, largest)
            }
            _ => return None,
        };
        let (min, max) = if self.has_sign() { (min.min(-max), max.max(-min)) } else { (min, max) };
        let zero = self.constant_zero().unwrap_or(0) as f64;
        Some((min + zero, max + zero))
    }

    pub(super) fn range(&self, id: NodeId) -> (i64, i64) {
        match self.graph[id].ty {
            Type::Int { min, max } => (min, max),
            _ => (0, 0),
        }
    }

    fn int_constant(&self, id: NodeId) -> Option<i64> {
        let (min, max) = self.range(id);
        (min == max && self.is_int(id)).then_some(min)
    }

    fn float_constant(&self, id: Option<NodeId>) -> Option<f32> {
        match self.graph[id?].expr {
            Expr::Float(value) => Some(value),
            _ => None,
        }
    }

    pub(crate) fn is_int(&self, id: NodeId) -> bool {
        matches!(self.graph[id].ty, Type::Int { .. })
    }

    pub(super) fn is_coarse(&self, id: NodeId) -> bool {
        self.periods[id].is_multiple_of(SMALLEST_GROUP)
            || self.takes_any_group && self.periods[id] > 1
    }

    /// The type of a node that is a plain read.
    pub(super) fn stored_elem(&self, id: NodeId) -> Option<Elem> {
        match self.graph[id].expr {
            Expr::Leaf(FormatLeaf::Field { field, .. }) => Some(self.format.fields[field].elem),
            Expr::Leaf(FormatLeaf::Table { table, .. }) => Some(self.format.tables[table].elem),
            _ => None,
        }
    }

    /// An axis changes at multiples of its divisor, and wherever an axis above it wraps.
    fn axis_period(&self, axis: AxisId, along: AxisId) -> u64 {
        let mut chain = Vec::new();
        let mut root = axis;
        while let Some(digit) = self.format.axes[root].digit {
            chain.push(digit);
            root = digit.parent;
        }
        let (mut divisor, mut wraps) = (1u64, 0);
        for digit in chain.into_iter().rev() {
            divisor = divisor.saturating_mul(digit.divisor.into());
            wraps = gcd(wraps, divisor.saturating_mul(digit.modulus.unwrap_or(0).into()));
        }
        if root == along { gcd(divisor, wraps) } else { 0 }
    }

    fn push(&mut self, expr: Expr<FormatLeaf>, ty: Type) -> NodeId {
        let operands: Vec<NodeId> = expr.operands().collect();
        let period = match expr {
            Expr::Leaf(FormatLeaf::Axis(axis)) => self.axis_period(axis, AXIS_K),
            _ => operands.iter().fold(0, |period, &id| gcd(period, self.periods[id])),
        };
        let is_read = matches!(expr, Expr::Leaf(FormatLeaf::Field { .. }));
        self.reads_data.push(is_read || operands.iter().any(|&id| self.reads_data[id]));
        self.periods.push(period);
        let sole_bit = match (ty, &expr) {
            (Type::Int { min: 0, max: 1 }, _) => Some(self.graph.nodes.len()),
            (_, Expr::Leaf(_)) => None,
            _ => self.common_bit(&operands),
        };
        self.sole_bits.push(sole_bit);
        self.graph.nodes.push(Node { expr, ty });
        self.graph.nodes.len() - 1
    }

    fn common_bit(&self, operands: &[NodeId]) -> Option<NodeId> {
        let is_literal = |id: NodeId| matches!(self.graph[id].expr, Expr::Int(_) | Expr::Float(_));
        let mut bits = operands.iter().filter(|&&id| !is_literal(id)).map(|&id| self.sole_bits[id]);
        let first = bits.next()??;
        bits.all(|bit| bit == Some(first)).then_some(first)
    }

    fn float(&mut self, value: f32) -> NodeId {
        self.push(Expr::Float(value), Type::Float)
    }

    fn floated(&mut self, id: NodeId) -> NodeId {
        match self.int_constant(id) {
            Some(value) => self.float(value as f32),
            None if self.is_int(id) => self.push(Expr::Unary(Unary::ToFloat, id), Type::Float),
            None => id,
        }
    }

    /// `x op y` in floats, where a missing `x` is `identity`.
    fn combine(&mut self, op: Binary, x: Option<NodeId>, identity: f32, y: NodeId) -> NodeId {
        let y = self.floated(y);
        let x = match (x, op) {
            (None, Binary::Add | Binary::Mul) => return y,
            (None, _) => self.float(identity),
            (Some(x), _) => x,
        };
        match (op, self.float_constant(Some(x)), self.float_constant(Some(y))) {
            (Binary::Add, Some(x), Some(y)) => self.float(x + y),
            (Binary::Sub, Some(x), Some(y)) => self.float(x - y),
            (Binary::Mul, Some(x), Some(y)) => self.float(x * y),
            (Binary::Sub, Some(0.0), _) => self.push(Expr::Unary(Unary::Neg, y), Type::Float),
            _ => self.push(Expr::Binary(op, x, y), Type::Float),
        }
    }

    fn scaled(&mut self, form: Form, op: Binary, factor: NodeId) -> Form {
        let scale = Some(self.combine(op, form.scale, 1.0, factor));
        let offset = form.offset.map(|offset| self.combine(op, Some(offset), 0.0, factor));
        Form { scale, offset, ..form }
    }

    fn negated(&mut self, form: Form) -> Form {
        let minus_one = self.float(-1.0);
        self.scaled(form, Binary::Mul, minus_one)
    }

    /// A small integer added straight to the code is its zero, which can be taken off exactly.
    fn shifted(&mut self, form: Form, op: Binary, amount: NodeId) -> Form {
        let (low, high) = self.range(amount);
        let (low, high) = if op == Binary::Sub { (-high, -low) } else { (low, high) };
        let (min, max) = form.zero.map_or((0, 0), |zero| self.range(zero));
        let (min, max) = (min + low, max + high);
        let bare = form.scale.is_none() && form.offset.is_none() && form.sign.is_none();
        if !(bare && self.is_int(amount) && self.is_int(form.code) && min.abs().max(max) <= 512) {
            return Form { offset: Some(self.combine(op, form.offset, 0.0, amount)), ..form };
        }
        let zero = match form.zero {
            Some(zero) => zero,
            None => self.push(Expr::Int(0), Type::Int { min: 0, max: 0 }),
        };
        let zero = self.push(Expr::Binary(op, zero, amount), Type::Int { min, max });
        Form { zero: Some(zero), ..form }
    }

    fn decompose(&mut self, id: NodeId) -> Form {
        match self.graph[id].expr {
            Expr::Unary(Unary::ToFloat, x) => self.decompose(x),
            Expr::Unary(Unary::Neg, x) => {
                let form = self.decompose(x);
                self.negated(form)
            }
            Expr::Binary(op, x, y) => self.decompose_binary(id, op, x, y).unwrap_or(Form::of(id)),
            _ => Form::of(id),
        }
    }

    fn decompose_binary(&mut self, id: NodeId, op: Binary, x: NodeId, y: NodeId) -> Option<Form> {
        let (fine, coarse) = match (self.is_coarse(x), self.is_coarse(y)) {
            (false, true) => (x, y),
            (true, false) => (y, x),
            (false, false) if op == Binary::Mul => {
                return self.signed(x, y).or_else(|| self.signed(y, x));
            }
            _ => return None,
        };
        let form = self.decompose(fine);
        match op {
            Binary::Mul => Some(self.scaled(form, op, coarse)),
            Binary::Div if fine == x && !self.is_int(id) => Some(self.scaled(form, op, coarse)),
            Binary::Sub if fine == y => {
                let negated = self.negated(form);
                Some(self.shifted(negated, Binary::Add, coarse))
            }
            Binary::Add | Binary::Sub => Some(self.shifted(form, op, coarse)),
            _ => None,
        }
    }

    /// `magnitude * factor`, where the factor is `c` or `-c` according to one bit.
    fn signed(&mut self, magnitude: NodeId, factor: NodeId) -> Option<Form> {
        let bit = self.decompose(factor);
        let (step, base) = (self.float_constant(bit.scale)?, self.float_constant(bit.offset)?);
        let is_bit = self.range(bit.code) == (0, 1) && bit.zero.is_none() && bit.sign.is_none();
        if !is_bit || step != -2.0 * base {
            return None;
        }
        let form = self.decompose(magnitude);
        let bare = form.offset.is_none() && form.zero.is_none() && form.sign.is_none();
        let form = bare.then_some(Form { sign: Some(bit.code), ..form })?;
        Some(if base == 1.0 { form } else { self.scaled(form, Binary::Mul, bit.offset?) })
    }

    fn classify(&self, code: NodeId) -> Code {
        let small_float = |elem: Elem| elem.float_layout().is_some() && elem.bits() <= 16;
        if let Some(lookup) = self.as_lookup(code) {
            return lookup;
        }
        match (&self.graph[code], self.stored_elem(code)) {
            (&Node { ty: Type::Int { min, max }, .. }, _)
                if min.abs().max(max) < 1 << WIDEST_CODE && max - min < 1 << WIDEST_CODE =>
            {
                Code::Int { min, max }
            }
            (&Node { expr: Expr::Unary(Unary::FromBits(elem), _), .. }, _) | (_, Some(elem))
                if small_float(elem) =>
            {
                Code::Float(elem)
            }
            _ => Code::General,
        }
    }

    fn as_lookup(&self, code: NodeId) -> Option<Code> {
        let elem = self.stored_elem(code).filter(|elem| elem.is_float() || elem.bits() <= 8)?;
        let [index] = Vec::from_iter(self.graph[code].expr.operands())[..] else { return None };
        if let Expr::Leaf(FormatLeaf::Field { field, .. }) = self.graph[code].expr {
            self.format.fields[field].dims[0].extent.constant()?;
        }
        let (min, max) = self.range(index);
        (self.reads_data[index] && min >= 0 && max < 16).then_some(Code::Lookup {
            index,
            entries: max as u32 + 1,
            elem,
        })
    }
}
