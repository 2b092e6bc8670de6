//! Quantizes and decodes one matrix, a batch of tiles at a time, on all cores.

use crate::fields::{check_lengths, lengths, read_bits, write_bits};
use crate::levels::Levels;
use crate::plan::{Plan, plain_tiles};
use crate::search::{Shared, Tile};
use crate::window::Matrix;
use crate::{Error, Result};
use gemmc_dsl::model::Format;
use gemmc_element::Elem;
use rayon::prelude::*;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// The weights that each core takes between two reports of progress.
const BATCH: u64 = 1 << 18;
/// The weights from which the numbers that every row shares are chosen.
const SAMPLE: u64 = 1 << 16;
/// The most weights that must be chosen together.
const LARGEST_TILE: u64 = 1 << 27;
/// A column counts at least this much beside the most important, so that it is still rounded well.
const LEAST_IMPORTANCE: f32 = 1e-9;

/// A matrix to quantize.
#[derive(Clone, Copy)]
pub struct Weights<'w> {
    /// Its rows, N, and its columns, K.
    pub shape: [u64; 2],
    /// `f32`, `f16` or `bf16`, or any other type of whole bytes.
    pub elem: Elem,
    /// By rows, in little-endian order.
    pub bytes: &'w [u8],
    /// How much each column's squared error counts, such as the mean square of its activations.
    pub importance: Option<&'w [f32]>,
}

/// How far the values of a quantized matrix are from its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    /// The sums of the squares of the errors and of the weights.
    pub squares: [f64; 2],
    /// The same, with each square multiplied by its column's importance.
    pub weighted_squares: [f64; 2],
}

impl Loss {
    /// `|decoded - weights| / |weights|`.
    pub fn relative(&self) -> f64 {
        root_of_ratio(self.squares)
    }

    /// The same, with the columns weighted by their importance.
    pub fn weighted(&self) -> f64 {
        root_of_ratio(self.weighted_squares)
    }
}

fn root_of_ratio([errors, weights]: [f64; 2]) -> f64 {
    if errors == 0.0 { 0.0 } else { (errors / weights).sqrt() }
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, other: Loss) {
        for side in 0..2 {
            self.squares[side] += other.squares[side];
            self.weighted_squares[side] += other.weighted_squares[side];
        }
    }
}

type Area = [Range<u64>; 2];

fn elements([rows, columns]: &Area) -> u64 {
    (rows.end - rows.start) * (columns.end - columns.start)
}

impl Weights<'_> {
    pub(crate) fn check(&self) -> Result<()> {
        let ([n, k], elem, found) = (self.shape, self.elem, self.bytes.len());
        if elem.bits() % 8 != 0 || u128::from(n * k) * u128::from(elem.bytes()) != found as u128 {
            return Err(Error(format!("{found} bytes are not {n} x {k} weights of {elem}")));
        }
        Ok(())
    }

    /// Each column's importance, from 0 to 1.
    fn checked_importance(&self) -> Result<Vec<f32>> {
        let k = self.shape[1];
        let Some(given) = self.importance else { return Ok(vec![1.0; k as usize]) };
        if given.len() as u64 != k {
            return Err(Error(format!("it has {k} columns, but {} importances", given.len())));
        }
        if let Some(at) = given.iter().position(|it| !(0.0..f32::INFINITY).contains(it)) {
            return Err(Error(format!("the importance of its column {at} is {}", given[at])));
        }
        let most = given.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        Ok(given.iter().map(|it| (it / most).max(LEAST_IMPORTANCE)).collect())
    }

    fn read(&self, [rows, columns]: &Area) -> Result<Vec<f32>> {
        let (mut all, width) = (Vec::new(), self.elem.bytes() as usize);
        for row in rows.clone() {
            let [start, end] =
                [columns.start, columns.end].map(|it| (row * self.shape[1] + it) as usize);
            let first = all.len();
            decode_dense(self.elem, &self.bytes[start * width..end * width], &mut all);
            if let Some(at) = all[first..].iter().position(|weight| !weight.is_finite()) {
                let (weight, column) = (all[first + at], columns.start + at as u64);
                return Err(Error(format!("its weight at [{row}, {column}] is {weight}")));
            }
        }
        Ok(all)
    }
}

/// Appends the numbers that `bytes` hold.
pub(crate) fn decode_dense(elem: Elem, bytes: &[u8], all: &mut Vec<f32>) {
    let halves = bytes.as_chunks().0.iter().map(|&it| u32::from(u16::from_le_bytes(it)));
    match elem {
        Elem::F32 => all.extend(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it))),
        Elem::BF16 => all.extend(halves.map(|bits| f32::from_bits(bits << 16))),
        Elem::F16 => all.extend(halves.map(|bits| Elem::F16.decode(bits) as f32)),
        _ => all.extend(
            bytes.chunks(elem.bytes() as usize).map(|it| elem.decode(read_bits(it, 0)) as f32),
        ),
    }
}

/// Does `work` on each area, and gives `take` the results in order. After each batch, `progress`
/// hears how many more weights are done.
fn in_batches<T: Send>(
    mut areas: impl Iterator<Item = Area>,
    work: impl Fn(&Area) -> Result<T> + Sync,
    mut take: impl FnMut(&Area, T),
    progress: &dyn Fn(u64),
) -> Result<()> {
    let threads = rayon::current_num_threads();
    loop {
        let (mut batch, mut count) = (Vec::new(), 0);
        while (count < BATCH * threads as u64 || batch.len() < threads)
            && let Some(area) = areas.next()
        {
            count += elements(&area);
            batch.push(area);
        }
        if batch.is_empty() {
            return Ok(());
        }
        let results: Vec<Result<T>> = batch.par_iter().map(&work).collect();
        for (area, result) in batch.iter().zip(results) {
            take(area, result?);
        }
        progress(count);
    }
}

/// Rows from all over the matrix. The last two are each column's least and greatest weight, with
/// the small importance of two rows in the whole, so that a shared scale allows for outliers.
fn sample(
    plan: &Plan,
    weights: &Weights,
    importance: &[f32],
    progress: &dyn Fn(u64),
) -> Result<[Vec<f32>; 2]> {
    let [n, k] = weights.shape;
    let rows = (SAMPLE / k).max(8);
    if rows + 2 >= n {
        return Ok([weights.read(&[0..n, 0..k])?, importance.repeat(n as usize)]);
    }
    let mut x = Vec::new();
    for row in (0..rows).map(|step| step * n / rows) {
        x.extend(weights.read(&[row..row + 1, 0..k])?);
    }
    let (mut least, mut most) = (x[..k as usize].to_vec(), x[..k as usize].to_vec());
    let take = |[_, columns]: &Area, own: Vec<f32>| {
        for (column, weight) in columns.clone().cycle().map(|it| it as usize).zip(own) {
            least[column] = if weight < least[column] { weight } else { least[column] };
            most[column] = if weight > most[column] { weight } else { most[column] };
        }
    };
    let tiles = plain_tiles(&plan.matrix);
    in_batches(tiles.all(&plan.matrix), |area| weights.read(area), take, &|_| progress(0))?;
    let rare = Vec::from_iter(importance.iter().map(|it| it * rows as f32 / n as f32));
    Ok([[x, least, most].concat(), [importance.repeat(rows as usize), rare.repeat(2)].concat()])
}

/// Says why `format` cannot be quantized to at this shape, without looking at any weight.
pub fn check(format: &Format, shape: [u64; 2]) -> Result<()> {
    lengths(format, shape)?;
    if shape.contains(&0) { Ok(()) } else { Plan::new(format, shape).map(drop) }
}

/// Like [`quantize`](crate::quantize), into `buffers` of the right [`lengths`], which must hold
/// zeros. It needs little memory of its own, so the weights and the buffers may be mapped files.
/// Several times a second, `progress` hears how many more weights are done.
pub fn quantize_into(
    format: &Format,
    weights: &Weights,
    buffers: &mut [&mut [u8]],
    progress: &dyn Fn(u64),
) -> Result<Loss> {
    check_lengths(format, weights.shape, buffers)?;
    weights.check()?;
    if weights.bytes.is_empty() {
        return Ok(Loss::default());
    }
    let importance = weights.checked_importance()?;
    let plan = Plan::new(format, weights.shape)?;
    let (matrix, mut shared) = (&plan.matrix, Shared::new(&plan));
    if plan.factors.iter().any(|factor| factor.is_global) || !plan.codebooks.is_empty() {
        let [x, w] = sample(&plan, weights, &importance, progress)?;
        let area = [0..x.len() as u64 / weights.shape[1], 0..weights.shape[1]];
        Tile::new(&plan, matrix.window(area), &x, &w).settle(&mut shared);
    }
    let (locked, mut expected) = (Mutex::new(&mut *buffers), 0.0);
    let work = |area @ [rows, columns]: &Area| {
        if elements(area) > LARGEST_TILE {
            let why = format!(
                "it ties {} weights together, and the limit is {LARGEST_TILE}",
                elements(area)
            );
            return Err(matrix.refusal(&plan.shared_reads, &why));
        }
        let w = importance[columns.start as usize..columns.end as usize]
            .repeat((rows.end - rows.start) as usize);
        let mut tile = Tile::new(&plan, matrix.window(area.clone()), &weights.read(area)?, &w);
        let (writes, error) = tile.quantize(&shared);
        let mut buffers = locked.lock().unwrap_or_else(PoisonError::into_inner);
        writes
            .iter()
            .for_each(|it| write_bits(buffers[it.buffer as usize], it.bit, it.mask, it.bits));
        Ok(error)
    };
    in_batches(plan.tiles.all(matrix), work, |_, error| expected += error, progress)?;
    for &(field, bias) in &plan.biases {
        let bytes = &mut buffers[format.fields[field].buffer];
        for bit in matrix.places[field].bits() {
            write_bits(bytes, bit, u32::MAX, read_bits(bytes, bit).wrapping_sub(bias));
        }
    }
    let buffers = Vec::from_iter(buffers.iter().map(|bytes| &**bytes));
    let loss = measure(format, weights, &importance, &buffers, progress)?;
    // The plan saw a corner of the matrix. This is the proof that it holds for the rest.
    if loss.squares[0] <= 1.1 * expected + 1e-9 * loss.squares[1] + 1e-70 {
        return Ok(loss);
    }
    let why = "its bits do not decode to the values that were chosen, so they overlap or overflow";
    Err(matrix.refusal(&[&plan.code.reads[..], &plan.shared_reads].concat(), why))
}

fn values(matrix: &Matrix, buffers: &[&[u8]], area: &Area) -> Vec<f64> {
    let mut window = matrix.window(area.clone());
    window.buffers = buffers;
    window.value(matrix.format.value.root).full().into_owned()
}

fn measure(
    format: &Format,
    weights: &Weights,
    importance: &[f32],
    buffers: &[&[u8]],
    progress: &dyn Fn(u64),
) -> Result<Loss> {
    let (matrix, mut total) = (Matrix::new(format, weights.shape), Loss::default());
    let work = |area: &Area| {
        let importance = importance[area[1].start as usize..area[1].end as usize].iter().cycle();
        let mut loss = Loss::default();
        for ((value, weight), &w) in
            values(&matrix, buffers, area).into_iter().zip(weights.read(area)?).zip(importance)
        {
            let squares = [value - f64::from(weight), weight.into()].map(|it| it * it);
            loss += Loss { squares, weighted_squares: squares.map(|it| it * f64::from(w)) };
        }
        Ok(loss)
    };
    in_batches(plain_tiles(&matrix).all(&matrix), work, |_, loss| total += loss, &|_| progress(0))?;
    Ok(total)
}

/// Like [`dequantize`](crate::dequantize), into `out` as little-endian numbers of type `elem`,
/// which has whole bytes. A value too large for it is refused. `progress` is as for [`quantize_into`].
pub fn dequantize_into(
    format: &Format,
    shape @ [n, k]: [u64; 2],
    buffers: &[impl AsRef<[u8]>],
    (elem, out): (Elem, &mut [u8]),
    progress: &dyn Fn(u64),
) -> Result<()> {
    check_lengths(format, shape, buffers)?;
    Weights { shape, elem, bytes: out, importance: None }.check()?;
    if n * k == 0 {
        return Ok(());
    }
    let (matrix, width) = (Matrix::new(format, shape), elem.bytes() as usize);
    let buffers = Vec::from_iter(buffers.iter().map(AsRef::as_ref));
    let most = Levels::stored(elem).max;
    let work = |area: &Area| {
        let values = values(&matrix, &buffers, area);
        let overflows = |it: &&f64| it.is_finite() && it.abs() > most;
        if let Some(value) = values.iter().find(overflows) {
            return Err(Error(format!("its value {value:e} is too large for {elem}")));
        }
        let bits = values.into_iter().map(|value| elem.encode(value));
        Ok(Vec::from_iter(bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(width))))
    };
    let take = |[rows, columns]: &Area, bytes: Vec<u8>| {
        for (row, bytes) in
            rows.clone().zip(bytes.chunks((columns.end - columns.start) as usize * width))
        {
            out[(row * k + columns.start) as usize * width..][..bytes.len()].copy_from_slice(bytes);
        }
    };
    in_batches(plain_tiles(&matrix).all(&matrix), work, take, progress)
}
