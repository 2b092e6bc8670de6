//! An element's code as raw bits, and the factors that its group shares.

use super::analysis::Code;
use super::bits::{Bits, arrange, gather, ones, repeated};
use super::evaluate::{Decoder, float_from_bits};
use super::integer::sign_extended;

use crate::index::Point;
use gemmc_dsl::model::{Binary, Expr, NodeId};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Half, Special, Value};

impl Decoder<'_> {
    /// The `scale` of `scale * code + offset`, as an `F32`. The code includes its sign and its
    /// zero, if that is a constant.
    pub fn scale(&mut self, point: &Point) -> Value {
        match self.analysis.form.scale {
            Some(scale) => self.float_at(point, scale),
            None => self.b.float(1.0),
        }
    }

    /// The `offset` of `scale * code + offset`, as an `F32`, if the format has one.
    pub fn offset(&mut self, point: &Point) -> Option<Value> {
        let (b, form) = (self.b, self.analysis.form);
        let offset = form.offset.map(|offset| self.float_at(point, offset));
        let Some(zero) = form.zero.filter(|_| self.analysis.constant_zero().is_none()) else {
            return offset;
        };
        let (zero, scale) = (self.float_at(point, zero), self.scale(point));
        Some(offset.map_or(b.mul(zero, scale), |offset| b.fma(zero, scale, offset)))
    }

    /// The `code` of `scale * code + offset`, as an `F32`.
    pub fn code(&mut self, point: &Point) -> Value {
        let b = self.b;
        let mut code = self.float_at(point, self.analysis.form.code);
        if let Some(sign) = self.sign(point) {
            code = b.bitcast(b.xor(b.bitcast(code), sign.shl(31).value(b)));
        }
        match self.analysis.constant_zero() {
            Some(0) | None => code,
            Some(zero) => b.add(code, zero as f32),
        }
    }

    /// The bit that negates the code.
    pub(super) fn sign(&mut self, point: &Point) -> Option<Bits> {
        Some(self.int_at(point, self.analysis.form.sign?).bits(self.b).and(1))
    }

    /// An integer code as `bits + base`, before its sign and zero.
    pub(super) fn unsigned_code(&mut self, point: &Point) -> Option<(Bits, i64)> {
        self.narrow_code(point, u32::BITS)
    }

    /// Four such codes, without repeated sign bits if they would be over `widest` with them.
    pub(super) fn four_codes(
        &mut self,
        points: &[Point; 4],
        widest: u32,
    ) -> Option<([Bits; 4], i64)> {
        let node = self.analysis.form.code;
        if let Code::Int { min: 0.., .. } = self.analysis.code
            && let Some([first, second]) = self.in_lanes([&points[0], &points[1]], node)
            && let Some([third, fourth]) = self.in_lanes([&points[2], &points[3]], node)
        {
            return Some(([first, second, third, fourth], 0));
        }
        let [first, second, third, fourth] =
            points.each_ref().map(|it| self.narrow_code(it, widest));
        let (first, base) = first?;
        Some(([first, second?.0, third?.0, fourth?.0], base))
    }

    /// Evaluates two elements at once, in the halves of a word, where a code is sliced from
    /// products that fit 16 bits and whose factor both share.
    fn in_lanes(&mut self, points: [&Point; 2], id: NodeId) -> Option<[Bits; 2]> {
        let (b, analysis) = (self.b, self.analysis.clone());
        let Expr::Binary(op, x, y) = analysis.graph[id].expr else { return None };
        let (x, y) = if op != Binary::Shr && analysis.reads_data[y] { (y, x) } else { (x, y) };
        let fits = |id| analysis.range(id).0 >= 0 && analysis.range(id).1 < 1 << 16;
        if analysis.reads_data[y] || ![id, x, y].into_iter().all(fits) {
            return None;
        }
        let [shared, other] = points.map(|point| self.int_at(point, y).value(b));
        let constant = b.constant_of(shared).map(|bits| bits as u32);
        let lanes = (shared == other).then(|| self.in_lanes(points, x))?;
        match op {
            Binary::And => constant.zip(lanes).map(|(mask, lanes)| lanes.map(|it| it.and(mask))),
            Binary::Shr => constant.zip(lanes).map(|(by, lanes)| lanes.map(|it| it.shr(by))),
            Binary::Mul if !matches!(analysis.graph[y].expr, Expr::Int(n) if n.count_ones() == 1) =>
            {
                let len = 64 - analysis.range(x).1.leading_zeros();
                let lanes = lanes
                    .unwrap_or_else(|| points.map(|it| self.int_at(it, x).bits(b).and(ones(len))));
                let word = b.mul(gather(b, &lanes, 0), shared);
                let len = 64 - analysis.range(id).1.max(1).leading_zeros();
                Some([0, 16].map(|from| Bits::of(word, from, len)))
            }
            _ => None,
        }
    }

    fn narrow_code(&mut self, point: &Point, widest: u32) -> Option<(Bits, i64)> {
        let (b, node) = (self.b, self.analysis.form.code);
        match (self.analysis.code, self.analysis.encoding(node)) {
            (Code::Lookup { index, .. }, Elem::Int(_) | Elem::UInt(_)) => {
                let base = self.analysis.range(node).0.min(0);
                Some((self.look_up(point, index, Elem::UInt(8), base as f32, 1.0), base))
            }
            (Code::Int { min: min @ ..0, max }, Elem::Int(len @ ..=10)) => {
                let (bits, len) = (self.stored_at(point, node, None), u32::from(len));
                let (word, from) = match bits.single().filter(|slice| slice.len == len) {
                    Some(slice) => (slice.word, slice.from),
                    None => (bits.value(b), 0),
                };
                let kept = if len > widest { 65 - max.max(!min).leading_zeros() } else { len };
                // Flipping every sign bit in the word at once serves its other codes too.
                let signs = (from % len + kept - 1..32).step_by(len as usize);
                let signs = signs.fold(0u32, |signs, bit| signs | 1 << bit);
                Some((Bits::of(b.xor(word, signs), from, kept), -(1 << (kept - 1))))
            }
            (Code::Int { min, max }, _) => {
                let (int, base) = (self.int_at(point, node), min.min(0));
                let len = 64 - (max - base).max(1).leading_zeros();
                let bits = match base {
                    0 if self.analysis.stored_elem(node).is_some_and(|elem| elem.bits() == 8) => {
                        int.bits(b)
                    }
                    0 => int.bits(b).and(ones(len)),
                    _ => Bits::of(b.sub(int.value(b), base as u32), 0, len),
                };
                Some((bits, base))
            }
            _ => None,
        }
    }

    /// The code's entry in its table of at most 16, less `base`, times `gain`, encoded as `elem`.
    pub(super) fn look_up(
        &mut self,
        point: &Point,
        index: NodeId,
        elem: Elem,
        base: f32,
        gain: f32,
    ) -> Bits {
        if !self.lookups.contains_key(&elem) {
            let entries = self.table_entries(point);
            let entries = entries.into_iter().map(|x| self.b.mul(self.b.sub(x, base), gain));
            let planes = self.byte_planes(entries.collect(), elem);
            self.lookups.insert(elem, planes);
        }
        let index = self.int_at(point, index).bits(self.b);
        self.select_entry(&index, elem)
    }

    pub(super) fn table_entries(&mut self, point: &Point) -> Vec<Value> {
        if let Some(entries) = &self.matrix.entries {
            return entries.clone();
        }
        let Code::Lookup { entries, elem, .. } = self.analysis.code else { return Vec::new() };
        let b = self.b;
        let entry = |index: u32| {
            let bits = self.stored_at(point, self.analysis.form.code, Some(index));
            match elem {
                Elem::UInt(_) => b.alu(Alu::UnsignedToFloat, &[bits.value(b)]),
                Elem::Int(len) => b.alu(Alu::SignedToFloat, &[sign_extended(b, &bits, len.into())]),
                _ => float_from_bits(b, elem, &bits),
            }
        };
        (0..entries).map(entry).collect()
    }

    /// Four words for each byte of `elem`, holding that byte of every entry.
    pub(super) fn byte_planes(&self, entries: Vec<Value>, elem: Elem) -> Vec<Value> {
        let b = self.b;
        let encode = |x: Value| match Half::of(elem) {
            Some(half) => b.alu(Alu::PackHalves(half), &[x, x]),
            None => b.alu(Alu::FloatToSigned, &[x]),
        };
        let entries: Vec<Value> = entries.into_iter().map(encode).collect();
        let word = |byte: u32, first: usize| {
            arrange(b, [0, 1, 2, 3].map(|i| entries.get(first + i).map(|&entry| (entry, byte))))
        };
        (0..elem.bytes()).flat_map(|byte| [0, 4, 8, 12].map(|first| word(byte, first))).collect()
    }

    /// NVIDIA's permute takes only one constant or uniform word, and `ptxas` would copy the other
    /// afresh for each. Adding a zero that it cannot see through keeps that in a register.
    fn held(&self, word: Value) -> Value {
        let b = self.b;
        if !self.arch().tuning.copies_constants {
            return word;
        }
        let zero = b.shr(self.matrix.launch.blocks(), 31);
        b.add(b.and(b.special(Special::ThreadIndex), zero), word)
    }

    /// A byte permute looks up four nibbles at once, so this looks up the index's neighbours too.
    /// The elements that they belong to find the work done.
    pub(super) fn select_entry(&self, index: &Bits, elem: Elem) -> Bits {
        let b = self.b;
        let (nibbles, position, len) = match index.single().filter(|slice| slice.len <= 4) {
            Some(slice) => (b.shr(slice.word, slice.from % 4), slice.from / 4, slice.len),
            None => (index.value(b), 0, 4),
        };
        let four = |word: Value| b.shr(word, position / 4 * 16);
        let within = four(b.and(nibbles, repeated(ones(len.min(3)), 4)));
        let upper = [b.shr(nibbles, 1), b.word(0x4444_4444), b.word(0x3210_3210)];
        let which = four(b.alu(Alu::AndOr, &upper));
        self.lookups[&elem].chunks(4).zip(0..).fold(Bits::default(), |entry, (plane, byte)| {
            let mut word = b.permute(self.held(plane[0]), plane[1], within);
            if len == 4 {
                word = b.permute(word, b.permute(self.held(plane[2]), plane[3], within), which);
            }
            entry.join(&Bits::of(word, position % 4 * 8, 8).shl(byte * 8))
        })
    }
}
