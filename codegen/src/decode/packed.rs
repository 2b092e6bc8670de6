//! Unpacks four elements at a time into the words that matrix and dot instructions take.

use super::analysis::{Analysis, Code};
use super::bits::{Bits, Slice, arrange, gather, ones, repeated, shift_left};
use super::evaluate::{Decoder, widened};
use crate::index::Point;
use gemmc_bundle::Numerics;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Builder, Half, Value};

/// Four codes in 16-bit floats, two to a word. Each lane holds exactly `code / gain + bias`.
pub struct HalfCodes {
    pub words: [Value; 2],
    pub bias: [f32; 4],
    pub gain: f32,
}

/// How codes stand in signed bytes: each byte is `code * gain - shift`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ByteCodes {
    pub gain: f32,
    pub shift: i64,
}

impl Analysis {
    /// `None` if the codes do not fit bytes exactly.
    pub fn byte_codes(&self) -> Option<ByteCodes> {
        let (min, max) = self.code_range()?;
        match self.code {
            Code::Float(Elem::E2M1) if !self.has_sign() => Some(ByteCodes { gain: 2.0, shift: 0 }),
            Code::Float(_) => None,
            _ if self.has_sign() && (max > 127.0 || self.range(self.form.code).0 < 0) => None,
            _ if min >= -128.0 && max <= 127.0 => Some(ByteCodes { gain: 1.0, shift: 0 }),
            _ if max - min <= 255.0 => Some(ByteCodes { gain: 1.0, shift: min as i64 + 128 }),
            _ => None,
        }
    }

    /// The 8-bit float in which [`Decoder::fp8`] gives the codes exactly, if there is one.
    pub fn fp8_codes(&self) -> Option<Elem> {
        let (least, greatest) = self.code_range().filter(|_| !self.has_sign())?;
        match self.code {
            Code::Float(elem @ (Elem::E4M3 | Elem::E5M2)) => Some(elem),
            Code::Float(Elem::E2M1) => Some(Elem::E4M3),
            Code::Int { min, max } if max - min.min(0) < 16 && greatest.max(-least) <= 16.0 => {
                Some(Elem::E4M3)
            }
            _ => None,
        }
    }

    /// Whether [`Decoder::half_codes`] loses nothing.
    pub fn has_exact_codes(&self, half: Half) -> bool {
        match self.code {
            Code::Float(elem) => elem.bits() <= 8 || elem == half.elem(),
            _ => self
                .code_range()
                .is_some_and(|(min, max)| max.max(-min) <= f64::from(2 << mantissa_bits(half))),
        }
    }

    /// Whether the codes count from 0 within a byte, as [`Decoder::natural_codes`] needs.
    pub fn has_natural_codes(&self) -> bool {
        matches!(self.code, Code::Int { min: 0, max: ..256 })
            && !self.has_sign()
            && self.constant_zero() == Some(0)
    }

    /// Whether [`Decoder::summed_codes`] gives subnormals.
    fn has_subnormal_codes(&self, half: Half) -> bool {
        half == Half::F16
            && self.has_sign()
            && matches!(self.code, Code::Int { min: 0.., max: ..256 })
    }

    /// The roundings of [`Decoder::summed_codes`]. A tensor core aligns a subnormal as if it had a
    /// leading one, which costs the least code about two.
    pub fn code_numerics(&self, half: Half) -> Numerics {
        let inexact = u32::from(!self.has_exact_codes(half));
        let operand_roundings = inexact + 2 * u32::from(self.has_subnormal_codes(half));
        let operand_type = (operand_roundings > 0).then_some(half.elem());
        Numerics { operand_type, operand_roundings, ..Numerics::default() }
    }
}

pub(super) fn mantissa_bits(half: Half) -> u32 {
    half.elem().float_layout().map_or(0, |layout| layout.mantissa_bits)
}

/// Two constants in one word.
pub fn half_pair(b: &Builder, half: Half, [low, high]: [f32; 2]) -> Value {
    b.alu(Alu::PackHalves(half), &[b.float(low), b.float(high)])
}

impl Decoder<'_> {
    /// The codes of four elements. Every bias is exact in `half`.
    pub fn half_codes(&mut self, points: &[Point; 4], half: Half) -> HalfCodes {
        let b = self.b;
        let Some(mut codes) = self.unsigned_half_codes(points, half) else {
            let codes = points.each_ref().map(|point| self.code(point));
            let words = [0, 2].map(|i| b.alu(Alu::PackHalves(half), &codes[i..i + 2]));
            return HalfCodes { words, bias: [0.0; 4], gain: 1.0 };
        };
        if self.analysis.has_sign() {
            codes.remove_bias(b, half);
            for (word, pair) in codes.words.iter_mut().zip(points.chunks(2)) {
                let signs = pair.iter().filter_map(|point| Some(self.sign(point)?.shl(15)));
                *word = b.xor(*word, gather(b, &signs.collect::<Vec<_>>(), 0));
            }
        }
        let zero = self.analysis.constant_zero().unwrap_or(0) as f32;
        let is_exact = |x: f32| half.elem().round(x.into()) == f64::from(x);
        if !codes.bias.iter().all(|bias| is_exact(bias - zero)) {
            codes.remove_bias(b, half);
        }
        codes.bias = codes.bias.map(|bias| bias - zero);
        codes
    }

    /// Four codes over 2^24, in `f16`.
    pub fn natural_codes(&mut self, points: &[Point; 4]) -> [Value; 2] {
        let (b, node) = (self.b, self.analysis.form.code);
        widen_lanes(b, &points.each_ref().map(|it| self.int_at(it, node).bits(b).and(0xff)), 0)
    }

    /// A magnitude and a sign make a subnormal as they are: the code over 2^24.
    pub(super) fn subnormal_codes(
        &mut self,
        points: &[Point; 4],
        half: Half,
    ) -> Option<[Value; 2]> {
        let is_subnormal = self.analysis.has_subnormal_codes(half);
        let (lanes, _) = is_subnormal.then(|| self.four_codes(points, u32::BITS))??;
        let signs = points.each_ref().map(|point| self.sign(point).unwrap_or_default().shl(7));
        let (low, high) = (gather(self.b, &lanes, 0), gather(self.b, &signs, 0));
        Some([0x5140, 0x7362].map(|selector| self.b.permute(low, high, selector)))
    }

    /// Before the sign and the zero; `None` where no rule beats converting one by one.
    fn unsigned_half_codes(&mut self, points: &[Point; 4], half: Half) -> Option<HalfCodes> {
        let (b, node) = (self.b, self.analysis.form.code);
        let unbiased = |words, gain| Some(HalfCodes { words, bias: [0.0; 4], gain });
        match self.analysis.code {
            Code::General => None,
            Code::Lookup { .. }
                if self.matrix.source.reads_small_tables && self.matrix.has_staged_codes() =>
            {
                None
            }
            Code::Float(Elem::E4M3) if half == Half::F16 => {
                let bits = points.each_ref().map(|point| self.stored_at(point, node, None));
                let bytes = gather(b, &bits, 0);
                unbiased([bytes, b.shr(bytes, 16)].map(|x| b.alu(Alu::E4m3ToHalves, &[x])), 1.0)
            }
            Code::Float(Elem::E2M1) if !self.keeps_subnormals(half) => {
                let lanes = points.each_ref().map(|point| self.look_up_nibble(point, half.elem()));
                unbiased(widen_lanes(b, &lanes, 0), 1.0)
            }
            Code::Float(elem) if self.keeps_subnormals(half) || elem == half.elem() => {
                let gain = widened(elem, &Bits::default(), half)?.1;
                let lanes = points.each_ref().map(|point| {
                    widened(elem, &self.stored_at(point, node, None), half).unwrap_or_default().0
                });
                let codes = unbiased(widen_lanes(b, &lanes, 0), gain)?;
                // Products of such small `bf16`s would underflow an `f32` sum.
                if half == Half::BF16 { unbiased(codes.plain(b, half), 1.0) } else { Some(codes) }
            }
            Code::Float(_) => None,
            Code::Lookup { index, elem, .. } if elem.is_float() || half == Half::BF16 => {
                let lanes =
                    points.each_ref().map(|p| self.look_up(p, index, half.elem(), 0.0, 1.0));
                unbiased(widen_lanes(b, &lanes, 0), 1.0)
            }
            Code::Int { min, max } if half == Half::BF16 && max - min.min(0) >= 128 => {
                self.wide_bf16_codes(points)
            }
            Code::Lookup { .. } | Code::Int { .. } => {
                let (lanes, base) = self.four_codes(points, mantissa_bits(half))?;
                let is_small = matches!(self.analysis.code, Code::Int { min: 0.., max: ..128 });
                let fits = is_small || lanes.iter().all(|it| it.mask() >> mantissa_bits(half) == 0);
                let mut codes = fits.then(|| in_mantissas(b, lanes, half))?;
                let bias = codes.bias.map(|bias| bias - base as f32);
                let is_exact = |x: &f32| half.elem().round((*x).into()) == f64::from(*x);
                if !bias.iter().all(is_exact) {
                    codes.remove_bias(b, half);
                }
                codes.bias = codes.bias.map(|bias| bias - base as f32);
                codes.bias.iter().all(is_exact).then_some(codes)
            }
        }
    }

    /// Whether arithmetic on pairs of `half` is sure to honour subnormals.
    pub(super) fn keeps_subnormals(&self, half: Half) -> bool {
        half == Half::F16 || self.arch().has.bf16
    }

    /// Eight bits are one more than a `bf16` mantissa holds. The low seven go under the exponent of
    /// 128, and the top one chooses between adding -128 and -256 by raising that exponent.
    fn wide_bf16_codes(&mut self, points: &[Point; 4]) -> Option<HalfCodes> {
        let (b, node) = (self.b, self.analysis.form.code);
        let is_signed = self.analysis.encoding(node) == Elem::Int(8);
        let [first, second, third, fourth] = points.each_ref().map(|point| match is_signed {
            true => Some((self.stored_at(point, node, None), -128)),
            false => self.unsigned_code(point).filter(|(bits, _)| bits.mask() <= 0xff),
        });
        let (first, base) = first?;
        let words = [[first, second?.0], [third?.0, fourth?.0]].map(|pair| {
            let bytes = pair.each_ref().map(|bits| bits.single().filter(|it| it.from % 8 == 0));
            let word = match bytes.map(|byte| byte.filter(|it| it.len == 8)) {
                [Some(low), Some(high)] => arrange(
                    b,
                    [Some((low.word, low.from / 8)), None, Some((high.word, high.from / 8)), None],
                ),
                _ => gather(b, &pair, 0),
            };
            let low = b.alu(Alu::AndOr, &[word, b.word(0x007f_007f), b.word(0x4300_4300)]);
            let top =
                b.xor(b.and(word, 0x0080_0080), if is_signed { 0xc300_c300 } else { 0xc380_c380 });
            b.alu(Alu::PairAdd(Half::BF16), &[low, top])
        });
        Some(HalfCodes { words, bias: [(-128 - base) as f32; 4], gain: 1.0 })
    }

    /// A four-bit float as `elem`, doubled if that is an integer.
    pub(super) fn look_up_nibble(&mut self, point: &Point, elem: Elem) -> Bits {
        if !self.lookups.contains_key(&elem) {
            let gain = if elem.is_float() { 1.0 } else { 2.0 };
            let entries = (0..16).map(|bits| self.b.float(Elem::E2M1.decode(bits) as f32 * gain));
            self.lookups.insert(elem, self.byte_planes(entries.collect(), elem));
        }
        let index = self.stored_at(point, self.analysis.form.code, None);
        self.select_entry(&index, elem)
    }

    /// The codes of four elements as signed bytes. The format must have [`Analysis::byte_codes`].
    pub fn bytes(&mut self, points: &[Point; 4]) -> Value {
        let (b, node) = (self.b, self.analysis.form.code);
        let shift = self.analysis.byte_codes().map_or(0, |bytes| bytes.shift);
        let zero = self.analysis.constant_zero().unwrap_or(0) - shift;
        let plain = !self.analysis.has_sign();
        let lanes = match self.analysis.code {
            Code::Float(_) => {
                points.each_ref().map(|point| self.look_up_nibble(point, Elem::Int(8)))
            }
            Code::Lookup { index, .. } if plain => points
                .each_ref()
                .map(|point| self.look_up(point, index, Elem::Int(8), -zero as f32, 1.0)),
            _ if plain && zero == 0 && self.analysis.encoding(node) == Elem::Int(8) => {
                points.each_ref().map(|point| self.stored_at(point, node, None))
            }
            _ => return self.centred_bytes(points, zero),
        };
        gather(b, &lanes, 0)
    }

    /// The codes of four elements as 8-bit floats. The format must have [`Analysis::fp8_codes`].
    pub fn fp8(&mut self, points: &[Point; 4]) -> Value {
        if matches!(self.analysis.code, Code::Float(Elem::E4M3 | Elem::E5M2)) {
            return self.raw(points);
        }
        let (node, zero) = (self.analysis.form.code, self.analysis.constant_zero().unwrap_or(0));
        let lanes = points.each_ref().map(|point| {
            let (index, base) = match self.unsigned_code(point) {
                Some((bits, base)) => (bits.and(15), Some(base)),
                None => (self.stored_at(point, node, None), None),
            };
            if !self.lookups.contains_key(&Elem::E4M3) {
                // Codes may be stored in more bits than they need. The low four tell them apart.
                let least = self.analysis.range(node).0.min(0);
                let integer =
                    |base: i64, i: u32| least + (base + i64::from(i) - least).rem_euclid(16) + zero;
                let code =
                    |i: u32| base.map_or(Elem::E2M1.decode(i), |base| integer(base, i) as f64);
                let entries = (0..16).map(|i| self.b.float(Elem::E4M3.encode(code(i)) as f32));
                self.lookups.insert(Elem::E4M3, self.byte_planes(entries.collect(), Elem::UInt(8)));
            }
            self.select_entry(&index, Elem::E4M3)
        });
        gather(self.b, &lanes, 0)
    }

    /// Works on `code + 128`, so that no byte carries into the next.
    fn centred_bytes(&mut self, points: &[Point; 4], zero: i64) -> Value {
        let b = self.b;
        let (codes, base) = self.four_codes(points, u32::BITS).unwrap_or_default();
        let addend = base + zero;
        let fits = codes.iter().all(|bits| bits.mask() <= 0xff);
        let (word, addend) = match fits {
            true => (gather(b, &codes, 0), addend),
            false => {
                let centred = |bits: Bits| b.add(bits.value(b), (addend + 128) as u32);
                (gather(b, &codes.map(|code| Bits::of(centred(code), 0, 8)), 0), -128)
            }
        };
        let signs: Vec<Bits> = points.iter().filter_map(|point| self.sign(point)).collect();
        if addend == 0 && signs.is_empty() {
            return word;
        }
        let mut raised = b.add(word, ((addend + 128) as u32).wrapping_mul(repeated(1, 8)));
        if !signs.is_empty() {
            let signs = gather(b, &signs, 0);
            raised = b.add(b.xor(raised, b.mul(signs, 0xff)), signs);
        }
        b.xor(raised, repeated(0x80, 8))
    }

    /// `(scale, offset)` such that an element is `scale * (byte + shift) + offset`.
    pub fn byte_factors(&mut self, point: &Point) -> (Value, Option<Value>) {
        let gain = self.analysis.byte_codes().map_or(1.0, |bytes| bytes.gain);
        (self.b.mul(self.scale(point), 1.0 / gain), self.offset(point))
    }

    /// The stored bits of elements that fill one word: one, two or four of a dense tensor, or the
    /// 8-bit or 4-bit float codes of a format.
    pub fn raw(&mut self, points: &[Point]) -> Value {
        let node = self.analysis.form.code;
        let lanes: Vec<Bits> =
            points.iter().map(|point| self.stored_at(point, node, None)).collect();
        if lanes.len() <= 4 {
            return gather(self.b, &lanes, 0);
        }
        let nibbles = lanes.iter().zip(0..).map(|(lane, at)| lane.shl(4 * at));
        nibbles.fold(Bits::default(), |word, nibble| word.join(&nibble)).value(self.b)
    }
}

impl HalfCodes {
    /// Words whose lanes hold the codes themselves.
    pub fn plain(mut self, b: &Builder, half: Half) -> [Value; 2] {
        self.remove_bias(b, half);
        let gain = half_pair(b, half, [self.gain; 2]);
        let amplified = |word| b.alu(Alu::PairMul(half), &[word, gain]);
        if self.gain == 1.0 { self.words } else { self.words.map(amplified) }
    }

    pub(super) fn largest_bias(&self) -> f32 {
        self.bias.iter().fold(0.0, |most, bias| most.max(bias.abs()))
    }

    /// What takes the bias off one of its words, if that has any.
    pub(super) fn unbias(&self, b: &Builder, half: Half, pair: usize) -> Option<Value> {
        let bias = [self.bias[2 * pair], self.bias[2 * pair + 1]];
        (bias != [0.0; 2]).then(|| half_pair(b, half, bias.map(|bias| -bias)))
    }

    pub(super) fn remove_bias(&mut self, b: &Builder, half: Half) {
        for pair in 0..2 {
            if let Some(addend) = self.unbias(b, half, pair) {
                self.words[pair] = b.alu(Alu::PairAdd(half), &[self.words[pair], addend]);
            }
        }
        self.bias = [0.0; 4];
    }
}

/// Four 16-bit lanes over `fill`. Codes of several slices that stay within one byte of their lane
/// are first joined in byte lanes, four at a time.
fn widen_lanes(b: &Builder, lanes: &[Bits; 4], fill: u32) -> [Value; 2] {
    let used = lanes.iter().fold(0, |mask, lane| mask | lane.mask());
    if used & 0xff != 0 && used >> 8 != 0 || lanes.iter().all(|lane| lane.0.len() < 2) {
        let apart = |pair| gather(b, pair, repeated(fill, 16));
        let pair =
            |pair| mask_nibbles(b, pair).filter(|_| fill == 0).unwrap_or_else(|| apart(pair));
        return [&lanes[..2], &lanes[2..]].map(pair);
    }
    let masked = (fill == 0 && used & 0xff == 0).then(|| mask_high_bytes(b, lanes)).flatten();
    masked.unwrap_or_else(|| interleave_bytes(b, lanes, fill))
}

/// Where two lanes come from the same nibble of a word's halves, in two slices each, one selection
/// joins the slices of both nibbles in that byte. The other nibble's lanes then find it done.
fn mask_nibbles(b: &Builder, lanes: &[Bits]) -> Option<Value> {
    let [low, high] = lanes[0].0[..] else { return None };
    let (mask, lower) = (lanes[0].mask(), if low.from % 8 < 4 { 0 } else { 4 });
    let suits = lanes[1].0[..] == [low, high].map(|slice| Slice { from: slice.from + 16, ..slice })
        && (low.word, low.from / 4) == (high.word, (high.from + high.len - 1) / 4)
        && mask & (mask >> 4 | 0xf) == 0;
    let moved = |slice: Slice| {
        shift_left(b, slice.word, (slice.to + lower) as i32 - (slice.from + 4) as i32)
    };
    let from_high =
        repeated((ones(high.len) * 0x11) << high.to.checked_sub(4).filter(|_| suits)?, 16);
    let joined = b.alu(Alu::BitSelect, &[b.word(from_high), moved(high), moved(low)]);
    Some(b.and(b.shl(joined, 4 - lower), repeated(mask, 16)))
}

/// Where the lanes' high bytes come from bytes 0, 2, 1 and 3 of one word, in two slices each, one
/// selection joins those, and the mask that parts the pairs also clears what came along.
fn mask_high_bytes(b: &Builder, lanes: &[Bits; 4]) -> Option<[Value; 2]> {
    let [low, high] = lanes[0].0[..] else { return None };
    let is_moved_by = |lane: &Bits, byte: u32| {
        lane.0[..] == [low, high].map(|slice| Slice { from: slice.from + 8 * byte, ..slice })
    };
    if !lanes.iter().zip([0, 2, 1, 3]).all(|(lane, byte)| is_moved_by(lane, byte)) {
        return None;
    }
    let moved = |slice: Slice| shift_left(b, slice.word, slice.to as i32 - 8 - slice.from as i32);
    let from_high = repeated(ones(high.len) << (high.to - 8), 8);
    let joined = b.xor(moved(low), b.and(b.xor(moved(low), moved(high)), from_high));
    let mask = repeated(lanes[0].mask(), 16);
    Some([b.shl(joined, 8), joined].map(|word| b.and(word, mask)))
}

/// Makes the low bytes of four lanes in one word and their high bytes in another.
fn interleave_bytes(b: &Builder, lanes: &[Bits; 4], fill: u32) -> [Value; 2] {
    let mut by_address = [0, 1, 2, 3];
    by_address.sort_by_key(|&i| lanes[i].0.first().map(|slice| (slice.word, slice.from)));
    let [low, high] = [0, 8].map(|shift| {
        let bytes = by_address.map(|i| lanes[i].shr(shift).and(0xff));
        gather(b, &bytes, repeated(fill >> shift & 0xff, 8))
    });
    let at = |i: usize| by_address.iter().position(|&j| j == i).unwrap_or(0) as u32;
    [0, 2].map(|i| {
        arrange(b, [(low, at(i)), (high, at(i)), (low, at(i + 1)), (high, at(i + 1))].map(Some))
    })
}

/// Puts unsigned codes under an exponent that makes their lowest bit worth one. The exponent can
/// suit wherever a code already lies in the mantissa, which saves most shifts.
fn in_mantissas(b: &Builder, lanes: [Bits; 4], half: Half) -> HalfCodes {
    let mantissa = mantissa_bits(half);
    let leading_one = |position: u32| (1u32 << (mantissa - position)) as f32;
    let exponent = |position: u32| half.elem().encode(leading_one(position).into());
    // Planes are joined around their lowest, which then need not move.
    let place =
        |lane: &Bits| lane.0.first().filter(|_| lane.0.len() > 1).map(|slice| slice.from % 8);
    let stays = |&at: &u32| {
        lanes.iter().all(|it| place(it) == Some(at) && it.mask() << at >> mantissa == 0)
    };
    if let Some(at) = place(&lanes[0]).filter(stays) {
        let words = interleave_bytes(b, &lanes.each_ref().map(|lane| lane.shl(at)), exponent(at));
        return HalfCodes { words, bias: [leading_one(at); 4], gain: 1.0 };
    }
    let mut codes = HalfCodes {
        words: widen_lanes(b, &lanes, exponent(0)),
        bias: [leading_one(0); 4],
        gain: 1.0,
    };
    for pair in 0..2 {
        let slices = lanes[2 * pair].single().zip(lanes[2 * pair + 1].single());
        let Some((low, high)) = slices.filter(|(low, _)| low.len != 8) else { continue };
        if let Some((word, positions)) = within_mantissas(b, [low, high], mantissa) {
            let mask = ones(low.len) << positions[0] | ones(high.len) << (16 + positions[1]);
            let exponents = exponent(positions[0]) | exponent(positions[1]) << 16;
            codes.words[pair] = b.alu(Alu::AndOr, &[word, b.word(mask), b.word(exponents)]);
            codes.bias[2 * pair..][..2].copy_from_slice(&positions.map(leading_one));
        }
    }
    codes
}

/// A word that has each slice within the mantissa of its lane, and where. It takes at most one
/// shift and one permute, chosen so that neighbouring codes share them.
fn within_mantissas(b: &Builder, slices: [Slice; 2], mantissa: u32) -> Option<(Value, [u32; 2])> {
    let fit = |positions: [Option<u32>; 2]| {
        let positions = [positions[0]?, positions[1]?];
        (0..2).all(|i| positions[i] + slices[i].len <= mantissa).then_some(positions)
    };
    let [low, high] = slices;
    let shifted = [0, 8, 4, 12].into_iter().find_map(|shift| {
        let positions = fit([low.from.checked_sub(shift), high.from.checked_sub(16 + shift)])?;
        (low.word == high.word).then(|| (b.shr(low.word, shift), positions))
    });
    shifted.or_else(|| {
        let shifts = slices.map(|s| if s.from % 8 + s.len <= mantissa { 0 } else { 4 });
        let from = [0, 1].map(|i| slices[i].from.checked_sub(shifts[i]));
        let positions = fit(from.map(|from| Some(from? % 8)))?;
        let byte = |i: usize, next: u32| {
            let is_needed = next * 8 < positions[i] + slices[i].len;
            Some((b.shr(slices[i].word, shifts[i]), from[i]? / 8 + next)).filter(|_| is_needed)
        };
        Some((arrange(b, [byte(0, 0), byte(0, 1), byte(1, 0), byte(1, 1)]), positions))
    })
}
