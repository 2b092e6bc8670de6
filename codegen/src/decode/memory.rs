//! Turns a bit address into aligned loads, each made once.

use super::bits::Bits;
use crate::index::{Index, gcd};
use gemmc_ir::{Access, Alu, Builder, Caching, Space, Type, Value};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

/// Where a buffer's bytes are.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub space: Space,
    /// Offset of the matrix's first byte, or of the line's if `is_line`.
    pub base: Value,
    /// What the address at `base` is a multiple of. Whole units of it may be loaded.
    pub align: u32,
    /// What every stride that depends on the launch is a multiple of; 0 if nothing is promised.
    pub stride_align: u32,
    pub caching: Caching,
    /// It holds only the line of the elements asked for.
    pub is_line: bool,
    /// Bytes from one line to the next in a copy that spaces them differently.
    pub line_pitch: Option<u32>,
    /// Long runs of codes are read, and so may be the seven bytes around them. Misaligned words
    /// then come from aligned ones by a funnel shift.
    pub may_overread: bool,
    /// A term of an offset is multiplied in 32 bits, wherever it is known to fit them.
    pub has_narrow_terms: bool,
    /// What is less than a word is cut out of one. A tape then holds that word, since to shift it
    /// at once would wait for the load.
    pub loads_words: bool,
}

impl Region {
    /// One line, staged in shared memory. `base` is where its first byte would be, even if only a
    /// later part is there; it may wrap below zero.
    pub fn shared_line(base: Value, align: u32) -> Region {
        Region { is_line: true, ..Region::whole(Space::Shared, base, align) }
    }

    pub fn whole(space: Space, base: Value, align: u32) -> Region {
        let caching = Caching::Normal;
        Region {
            space,
            base,
            align,
            stride_align: 0,
            caching,
            is_line: false,
            line_pitch: None,
            may_overread: false,
            has_narrow_terms: false,
            loads_words: false,
        }
    }
}

/// Distance between neighbours along a dimension. A launch's value is a `Wide`.
#[derive(Clone, Copy)]
pub(super) enum Stride {
    Bits(u64),
    LaunchBytes { value: Value, align: u64 },
    LaunchBits { value: Value, align: u64 },
}

/// A position in a region: `bytes + bits / 8`, with what is constant kept apart.
pub(super) struct Address {
    pub region: Region,
    pub bytes: Value,
    /// What the address of `bytes` is a multiple of, up to 16.
    pub align: u32,
    pub constant_bits: u64,
    loose: Option<LooseBits>,
}

/// The part of an address that is not a whole number of bytes.
struct LooseBits {
    value: Value,
    align: u64,
    max: u64,
}

impl Address {
    pub fn new(b: &Builder, region: Region, parts: &[(Index, Stride)]) -> Address {
        let wide = b.type_of(region.base) == Type::Wide;
        let offset = |word: Value| if wide { b.widen(word) } else { word };
        let fit = |value: Value| if wide { value } else { b.alu(Alu::Narrow, &[value]) };
        let times = |word: Value, factor: u64| {
            b.mul(offset(word), if wide { b.wide(factor) } else { b.word(factor as u32) })
        };
        let (mut bytes, mut bits) = (Vec::new(), Vec::new());
        let (mut align, mut bit_align, mut bit_max) = (gcd(region.align.into(), 16), 8, 0u64);
        let mut constant_bits = 0u64;
        for (index, stride) in parts.iter().filter(|(index, _)| index.as_constant() != Some(0)) {
            let step = gcd(index.step(), index.constant as u64);
            match *stride {
                Stride::Bits(stride) => {
                    constant_bits = constant_bits.wrapping_add(index.constant as u64 * stride);
                    for term in &index.terms {
                        let size = u64::from(term.coefficient).wrapping_mul(stride);
                        if size.is_multiple_of(8) {
                            let fits = (size / 8).saturating_mul(term.max.into()) >> 32 == 0;
                            bytes.push(match region.has_narrow_terms && fits {
                                true => offset(b.mul(term.value, (size / 8) as u32)),
                                false => times(term.value, size / 8),
                            });
                            align = gcd(align, size / 8);
                        } else {
                            bits.push(times(term.value, size));
                            bit_align = gcd(bit_align, size);
                            bit_max = bit_max.saturating_add(size.saturating_mul(term.max.into()));
                        }
                    }
                }
                Stride::LaunchBytes { value, align: known } => {
                    bytes.push(b.mul(offset(index.value(b)), fit(value)));
                    align = gcd(align, known.wrapping_mul(step));
                }
                Stride::LaunchBits { value, align: known } => {
                    // Whole bytes and leftover bits apart, so that 32-bit addresses reach 4 GiB.
                    let index = index.value(b);
                    let leftover = b.and(b.alu(Alu::Narrow, &[value]), 7);
                    bytes.push(b.mul(offset(index), fit(b.shr(value, 3))));
                    bytes.push(offset(b.mul(b.shr(index, 3), leftover)));
                    bits.push(offset(b.mul(b.and(index, 7), leftover)));
                    (align, bit_align) = (1, gcd(bit_align, known.wrapping_mul(step)));
                    bit_max = u64::MAX;
                }
            }
        }
        // A displacement is 31 bits on some targets.
        let far_bytes = (constant_bits / 8) & !0xff_ffff;
        bytes.push(times(b.word(1), far_bytes));
        let loose = (!bits.is_empty()).then(|| LooseBits {
            value: b.sum(offset(b.word(0)), bits),
            align: bit_align,
            max: bit_max,
        });
        let (bytes, constant_bits) = (b.sum(region.base, bytes), constant_bits - far_bytes * 8);
        Address { region, bytes, align: align as u32, constant_bits, loose }
    }

    /// An access of `bytes` at a displacement from the address's variable part.
    pub fn access(&self, displacement: u32, bytes: u32) -> Access {
        let Region { space, caching, .. } = self.region;
        Access { space, displacement, bytes: bytes as u8, base_align: self.align as u8, caching }
    }
}

/// Lets loads from buffers run ahead of their use. Decode the next elements while recording,
/// keep the words in variables, and later decode the same pattern while replaying them. The
/// arithmetic of the first pass and the addresses of the second are dead, and vanish.
#[derive(Clone, Default)]
pub struct Tape(Rc<RefCell<Reel>>);

#[derive(Default)]
enum Reel {
    #[default]
    Off,
    Recording(Vec<Value>),
    Replaying(std::vec::IntoIter<Value>),
}

impl Tape {
    /// The words that the decoders on the tape load in `read`, which must have no effect.
    pub fn record(read: impl FnOnce(&Tape)) -> Vec<Value> {
        let tape = Tape(Rc::new(Reel::Recording(Vec::new()).into()));
        read(&tape);
        match tape.0.take() {
            Reel::Recording(words) => words,
            Reel::Off | Reel::Replaying(_) => Vec::new(),
        }
    }

    pub fn replaying(words: Vec<Value>) -> Tape {
        Tape(Rc::new(Reel::Replaying(words.into_iter()).into()))
    }

    /// The step to record or replay at. Both passes must make the same loads, but at a constant
    /// step some addresses would fold into one, so this hides that it is constant.
    pub fn position(b: &Builder, step: Value) -> Value {
        if b.constant_of(step).is_some() { b.get(b.var(step)) } else { step }
    }
}

#[derive(Default)]
pub(super) struct Loads {
    made: FxHashMap<(Access, Value), Value>,
    pub tape: Tape,
}

/// What is being read.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub len: u32,
    /// Its neighbours are wanted too.
    pub in_run: bool,
    /// Its address comes from other loads, so it cannot run ahead.
    pub dependent: bool,
}

impl Loads {
    pub fn read(&mut self, b: &Builder, address: &Address, request: Request) -> Bits {
        let Request { len, in_run, .. } = request;
        let realigns = address.align < 4 && address.region.may_overread && in_run;
        let unit_bits = if realigns { 32 } else { address.align.min(4) * 8 };
        let first = (address.constant_bits / u64::from(unit_bits)) as u32;
        let from = (address.constant_bits % u64::from(unit_bits)) as u32;
        let room = unit_bits.checked_sub(from + len).map(u64::from);
        if let Some(loose) = address.loose.as_ref().filter(|loose| Some(loose.max) > room) {
            return self.read_anywhere(b, address, loose, request);
        }
        let mut unit = |index: u32| match realigns {
            true => self.realigned_word(b, address, first + index, request),
            false => {
                let access = address.access((first + index) * unit_bits / 8, unit_bits / 8);
                match address.region.loads_words && access.bytes < 4 {
                    true => self.part_of_word(b, access, address.bytes, request),
                    false => self.load(b, access, address.bytes, request),
                }
            }
        };
        match (&address.loose, room) {
            (Some(loose), _) => Bits::of(b.shr(unit(0), narrow(b, loose.value)), from, len),
            (None, Some(_)) => Bits::of(unit(0), from, len),
            (None, None) if unit_bits == 32 => {
                let shift = if len <= 16 { 16 } else { from };
                let word = b.alu(Alu::FunnelShr, &[unit(0), unit(1), b.word(shift)]);
                Bits::of(word, from - shift, len)
            }
            (None, None) => {
                let mut joined = Bits::of(unit(0), from, unit_bits - from);
                for index in 1..(from + len).div_ceil(unit_bits) {
                    let next = Bits::of(unit(index), 0, unit_bits);
                    joined = joined.join(&next.shl(index * unit_bits - from));
                }
                Bits::of(joined.value(b), 0, len)
            }
        }
    }

    fn part_of_word(&mut self, b: &Builder, part: Access, at: Value, request: Request) -> Value {
        let at = b.add(at, part.displacement % 4);
        let whole = Access { bytes: 4, base_align: 4, ..part }.at(part.displacement & !3);
        let word = self.load(b, whole, b.shl(b.shr(at, 2), 2), request);
        b.and(b.shr(word, b.shl(b.and(narrow(b, at), 3), 3)), (1 << (8 * part.bytes)) - 1)
    }

    fn realigned_word(&mut self, b: &Builder, at: &Address, index: u32, request: Request) -> Value {
        let (aligned, shift) = (b.and(at.bytes, !3), b.shl(b.and(at.bytes, 3), 3));
        let [low, high] = [index, index + 1].map(|word| {
            self.load(b, Access { base_align: 4, ..at.access(word * 4, 4) }, aligned, request)
        });
        b.alu(Alu::FunnelShr, &[low, high, shift])
    }

    /// Byte by byte, at a bit position known only at run time, touching no byte past the field.
    fn read_anywhere(
        &mut self,
        b: &Builder,
        address: &Address,
        loose: &LooseBits,
        request: Request,
    ) -> Bits {
        let step = loose.align as u32;
        let within = (address.constant_bits % 8) as u32;
        let from = within % step;
        let position = b.add(loose.value, within - from);
        let (start, shift) =
            (b.add(address.bytes, b.shr(position, 3)), b.and(narrow(b, position), 7));
        let access = address.access((address.constant_bits / 8) as u32, 1);
        let last = b.shr(b.add(shift, from + request.len - 1), 3);
        let mut words = [b.word(0); 2];
        for byte in 0..(8 - step + from + request.len).div_ceil(8) {
            let ahead = if byte == 0 { b.word(0) } else { b.min(last, byte) };
            let ahead = if b.type_of(start) == Type::Wide { b.widen(ahead) } else { ahead };
            let loaded =
                self.load(b, Access { base_align: 1, ..access }, b.add(start, ahead), request);
            let word = &mut words[byte as usize / 4];
            *word = b.or(*word, b.shl(loaded, byte % 4 * 8));
        }
        let (shift, from) =
            if from + request.len > 32 { (b.add(shift, from), 0) } else { (shift, from) };
        let word = match b.constant_of(words[1]) {
            Some(_) => b.shr(words[0], shift),
            None => b.alu(Alu::FunnelShr, &[words[0], words[1], shift]),
        };
        Bits::of(word, from, request.len)
    }

    fn load(&mut self, b: &Builder, access: Access, offset: Value, request: Request) -> Value {
        let taped = matches!(access.space, Space::Buffer(_)) && !request.dependent;
        let load = || b.load(access, offset)[0];
        *self.made.entry((access, offset)).or_insert_with(|| match &mut *self.tape.0.borrow_mut() {
            Reel::Recording(words) if taped => *words.push_mut(load()),
            Reel::Replaying(words) if taped => words.next().unwrap_or_else(load),
            _ => load(),
        })
    }
}

fn narrow(b: &Builder, value: Value) -> Value {
    if b.type_of(value) == Type::Wide { b.alu(Alu::Narrow, &[value]) } else { value }
}
