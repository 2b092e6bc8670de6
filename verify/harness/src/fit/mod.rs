//! Whether a checkpoint's tensors are in some format, and which formats they are in. Everything
//! here follows from the formats' declarations.

mod found;
mod stated;

pub use found::{Found, matrices_in};
pub(crate) use stated::{check_shape, check_type};

use gemmc_checkpoint::{Stored, StoredKind, TensorFile};
use gemmc_dsl::Program;
use gemmc_dsl::model::Format;
use gemmc_dsl::reference::Decoder;
use gemmc_element::Elem;
use std::collections::BTreeSet;
use std::sync::Arc;

/// The values that are tried for a format's parameter, by the kind of its default.
const SIZES: [&str; 8] = ["16", "32", "64", "128", "256", "512", "1024", "K"];
const SMALL: [&str; 5] = ["0", "1", "2", "4", "8"];
const FLOATS: [&str; 4] = ["f16", "bf16", "f32", "e8m0"];
const CODES: [&str; 6] = ["u2", "u3", "u4", "u5", "u6", "u8"];
/// The most combinations of them that are tried for one format.
const MOST_INSTANCES: usize = 256;
/// How many rows two formats must agree on.
const SAMPLED_ROWS: u64 = 8;

/// The tensors of one matrix, or of a stack of them, which are named after one prefix.
#[derive(Clone, Copy)]
pub(crate) struct Group<'f> {
    pub file: &'f TensorFile,
    pub prefix: &'f str,
}

/// The one size below 2^31 at which the non-decreasing `bytes` gives `wanted`.
pub(crate) fn only_size(bytes: impl Fn(u64) -> u64, wanted: u64) -> Option<u64> {
    let (mut low, mut high) = (0, 1 << 31);
    while low < high {
        let middle = (low + high) / 2;
        (low, high) = if bytes(middle) < wanted { (middle + 1, high) } else { (low, middle) };
    }
    (bytes(low) == wanted && bytes(low + 1) > wanted).then_some(low)
}

/// The name of the standard format that `format` is, under whatever name.
pub(crate) fn standard_name(format: &Format) -> Option<&'static str> {
    let standard = standard_program()?;
    let is_same =
        |other: Arc<Format>| Format { name: other.name.clone(), ..format.clone() } == *other;
    let own = format.name.split('<').next()?;
    let by_name = Program::standard_format_names().find(|name| *name == own);
    by_name.filter(|_| standard.format(&format.name).is_ok_and(is_same)).or_else(|| {
        Program::standard_format_names().find(|name| standard.format(name).is_ok_and(is_same))
    })
}

/// A program of nothing but the standard items.
pub(crate) fn standard_program() -> Option<&'static Program> {
    static STANDARD: std::sync::OnceLock<Option<Program>> = std::sync::OnceLock::new();
    STANDARD.get_or_init(|| Program::from_text("").ok()).as_ref()
}

fn buffer_names(format: &Format) -> Vec<&str> {
    format.buffers.iter().map(|buffer| &*buffer.name).collect()
}

impl<'f> Group<'f> {
    /// The name of the tensor that holds `buffer`, which is one of `all`. It is the usual name if
    /// there is no such tensor.
    pub fn name_of(&self, buffer: &str, all: &[&str]) -> String {
        let exists = |name: &String| self.file.index.tensors.contains_key(name);
        let stem = self.stem(all);
        let joined = |joint, name: &str| {
            if stem.is_empty() { name.into() } else { [stem, name].join(joint) }
        };
        let under_first = format!("{}.{buffer}", joined(".", all[0]));
        let whole = (all.len() == 1).then(|| self.prefix.into());
        let names =
            whole.into_iter().chain([joined(".", buffer), joined("_", buffer), under_first]);
        names.into_iter().find(exists).unwrap_or_else(|| joined(".", buffer))
    }

    /// The prefix, less the name of a buffer if it names that buffer's tensor.
    fn stem(&self, buffers: &[&str]) -> &'f str {
        let (stem, last) = self.prefix.rsplit_once('.').unwrap_or(("", self.prefix));
        let is_buffer =
            buffers.contains(&last) && self.file.index.tensors.contains_key(self.prefix);
        if is_buffer { stem } else { self.prefix }
    }

    fn names(&self, format: &Format) -> Vec<String> {
        let all = buffer_names(format);
        all.iter().map(|buffer| self.name_of(buffer, &all)).collect()
    }

    fn tensors(&self, format: &Format) -> Option<Vec<&'f Stored>> {
        self.names(format).iter().map(|name| self.file.index.tensors.get(name)).collect()
    }

    /// The shape at which the tensors are in `format`. One of the `known` sizes may be missing.
    fn shape_in(&self, format: &Format, known: &[Option<u64>]) -> Option<Vec<u64>> {
        let tensors = self.tensors(format)?;
        let with = |guess| Vec::from_iter(known.iter().map(|size| size.unwrap_or(guess)));
        let lengths = |guess| stated::lengths(format, &with(guess));
        let found = Vec::from_iter(tensors.iter().map(|stored| stored.bytes));
        let total =
            |lengths: &[u64]| lengths.iter().fold(0, |all: u64, it| all.saturating_add(*it));
        let guess = match known.iter().filter(|size| size.is_none()).count() {
            0 => 0,
            1 => only_size(|guess| total(&lengths(guess)), total(&found))?,
            _ => return None,
        };
        let shape = with(guess);
        let agrees = |(buffer, stored): (usize, &&Stored)| {
            check_type(format, buffer, stored)
                .and(check_shape(format, buffer, &shape, stored))
                .is_ok()
        };
        (lengths(guess) == found && tensors.iter().enumerate().all(agrees)).then_some(shape)
    }

    /// Each format of `program` that has tensors here of its own types and shapes, with that shape.
    fn candidates(&self, program: &Program, known: &[Option<u64>]) -> Vec<(Arc<Format>, Vec<u64>)> {
        let names = BTreeSet::from_iter(
            program
                .format_names()
                .chain(Program::standard_format_names().map(|name| -> &str { name })),
        );
        let fitting = |name: &str| {
            self.tensors(&*program.format(name).ok()?)?;
            let mut formats = instances(program, name);
            formats.find_map(|format| self.shape_in(&format, known).map(|shape| (format, shape)))
        };
        names.into_iter().filter_map(fitting).collect()
    }

    /// The names of the formats that the tensors may be in. Those that read most come first.
    pub fn formats(&self, program: &Program, known: &[Option<u64>]) -> Vec<String> {
        if let Some(Stored { kind, .. }) = self.file.index.tensors.get(self.prefix)
            && matches!(kind, StoredKind::Blocks(_))
        {
            return vec![kind.to_string()];
        }
        let all = self.candidates(program, known);
        let is_whole = |(format, shape): &&(Arc<Format>, Vec<u64>)| {
            self.left_out(format, shape, &all).is_none()
        };
        let mut formats = Vec::from_iter(all.iter().filter(is_whole).map(|(format, _)| format));
        formats.sort_by_key(|format| std::cmp::Reverse(format.buffers.len()));
        formats.into_iter().map(|format| format.name.clone()).collect()
    }

    /// A tensor here that `format` does not read, although it changes the values.
    pub fn unread(&self, program: &Program, format: &Format, shape: &[u64]) -> Option<String> {
        self.others(format).next()?;
        let known = Vec::from_iter(shape.iter().copied().map(Some));
        self.left_out(format, shape, &self.candidates(program, &known))
    }

    /// The tensors of the same stem that `format` does not read, each with the rest of its name.
    fn others(&self, format: &Format) -> impl Iterator<Item = (&'f String, &'f str)> {
        let (own, stem) = (self.names(format), self.stem(&buffer_names(format)));
        let unread = self.file.index.tensors.keys().filter(move |name| !own.contains(name));
        unread.filter_map(move |name| match name.strip_prefix(stem)? {
            rest if stem.is_empty() => Some((name, rest)),
            rest => Some((name, rest.strip_prefix(['.', '_'])?)),
        })
    }

    fn left_out(
        &self,
        format: &Format,
        shape: &[u64],
        all: &[(Arc<Format>, Vec<u64>)],
    ) -> Option<String> {
        let own = self.names(format);
        let fuller = all.iter().filter(|(other, its_shape)| {
            let names = self.names(other);
            its_shape == shape && names.len() > own.len() && own.iter().all(|it| names.contains(it))
        });
        let fuller = Vec::from_iter(fuller.map(|(other, _)| other));
        match fuller.first() {
            Some(_) if fuller.iter().any(|other| self.agree(format, other, shape)) => None,
            Some(other) => self.names(other).into_iter().find(|name| !own.contains(name)),
            None => self.undeclared(format, shape.len()),
        }
    }

    /// A tensor that no format declares, but that is named like all of `format`'s own, as
    /// `weight_zero_point` is beside `weight_packed` and `weight_scale`. One that is uniform, or
    /// too small to be more than a shape, says nothing.
    fn undeclared(&self, format: &Format, rank: usize) -> Option<String> {
        let names = buffer_names(format);
        let family = &names.last()?[..=names.last()?.find('_')?];
        names.iter().all(|name| name.starts_with(family)).then_some(())?;
        let matters = |(name, rest): &(&String, &str)| {
            rest.starts_with(family)
                && self.file.tensor(name).is_ok_and(|(stored, bytes)| {
                    stored.bytes > 8 * rank as u64 && bytes.iter().any(|byte| *byte != bytes[0])
                })
        };
        self.others(format).find(matters).map(|(name, _)| name.clone())
    }

    /// Whether two formats give the first matrix the same values, on some rows of it.
    fn agree(&self, first: &Format, second: &Format, shape: &[u64]) -> bool {
        let Some(&[n, k]) = shape.last_chunk().filter(|_| !shape.contains(&0)) else { return true };
        let values = |format: &Format| {
            let read = |name: &String| Some(self.file.tensor(name).ok()?.1);
            let buffers: Vec<&[u8]> = self.names(format).iter().map(read).collect::<Option<_>>()?;
            let mut decoder = Decoder::new(format, n, k);
            let rows = (0..n).step_by(n.div_ceil(SAMPLED_ROWS) as usize);
            Some(Vec::from_iter(rows.flat_map(|row| decoder.row(row, &buffers))))
        };
        // A codebook that is built in may be rounded otherwise than the one that is stored.
        let are_near = |(a, b): (&f64, &f64)| {
            a == b || (a - b).abs() <= 1e-6 * a.abs() || a.is_nan() && b.is_nan()
        };
        values(first).zip(values(second)).is_some_and(|(a, b)| a.iter().zip(&b).all(are_near))
    }
}

/// The format called `name` with likely arguments, those with the fewest changes first.
fn instances(program: &Program, name: &str) -> impl Iterator<Item = Arc<Format>> {
    let mut all: Vec<Vec<String>> = vec![Vec::new()];
    for (parameter, default) in program.format_parameters(name) {
        let values = match default.as_deref().and_then(Elem::from_name) {
            Some(elem) if elem.is_float() => FLOATS.to_vec(),
            Some(_) => CODES.to_vec(),
            None if default.as_deref().is_some_and(|it| SMALL.contains(&it)) => SMALL.to_vec(),
            None => SIZES.to_vec(),
        };
        let values = values.into_iter().filter(|value| Some(*value) != default.as_deref());
        let changed = values.flat_map(|value| {
            all.iter()
                .map(move |earlier| [&earlier[..], &[format!("{parameter} = {value}")]].concat())
        });
        all.extend(Vec::from_iter(changed));
        all.sort_by_key(Vec::len);
        all.truncate(MOST_INSTANCES);
    }
    all.into_iter().filter_map(move |arguments| match &arguments[..] {
        [] => program.format(name).ok(),
        _ => program.format(&format!("{name}<{}>", arguments.join(", "))).ok(),
    })
}
