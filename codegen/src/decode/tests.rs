//! Every way of reading a format, against the reference decoder.

use super::{Decoder, Matrix, Packing, Region};
use crate::arch::{SM_75, SM_80};
use crate::index::{Index, Point};
use crate::lower::Step;
use crate::lower::{launch::Launch, problem::Problem, source::Source};
use crate::testing::{Bench, instances, invented, random_matrix};
use gemmc_bundle::Arg;
use gemmc_dsl::model::Product;
use gemmc_dsl::reference;
use gemmc_element::Elem;
use gemmc_ir::{Access, Alu, Half, Space, Special, Value};

const ROWS: u32 = 8;
const DEPTH: u32 = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    Value,
    Factors,
    Halves(Half),
    HalfCodes(Half),
    Bytes,
    Fp8,
}

const PATHS: [Path; 8] = [
    Path::Value,
    Path::Factors,
    Path::Halves(Half::F16),
    Path::Halves(Half::BF16),
    Path::HalfCodes(Half::F16),
    Path::HalfCodes(Half::BF16),
    Path::Bytes,
    Path::Fp8,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Home {
    Declared,
    Aligned,
    /// Lines and codebooks are staged.
    Shared,
}

/// For each of four elements, `[scale, code, offset]`.
fn read(decoder: &mut Decoder, path: Path, points: &[Point; 4]) -> Option<[[Value; 3]; 4]> {
    let (b, analysis) = (decoder.b, decoder.analysis.clone());
    let (zero, one) = (b.float(0.0), b.float(1.0));
    let lane = |half, words: [Value; 2], i: usize| {
        b.alu(Alu::UnpackHalf { half, high: i % 2 == 1 }, &[words[i / 2]])
    };
    let factored = |decoder: &mut Decoder, i: usize, code| {
        [decoder.scale(&points[i]), code, decoder.offset(&points[i]).unwrap_or(zero)]
    };
    Some(match path {
        Path::Value => points.each_ref().map(|point| [one, decoder.value(point), zero]),
        Path::Factors => [0, 1, 2, 3].map(|i| {
            let code = decoder.code(&points[i]);
            factored(decoder, i, code)
        }),
        Path::Halves(half) => {
            let words = decoder.halves(points, half);
            [0, 1, 2, 3].map(|i| [one, lane(half, words, i), zero])
        }
        Path::HalfCodes(half) if analysis.has_exact_codes(half) => {
            if points[0].at(1).constant % 8 == 0 {
                let words = decoder.half_codes(points, half).plain(b, half);
                return Some([0, 1, 2, 3].map(|i| factored(decoder, i, lane(half, words, i))));
            }
            let (words, gain) = decoder.summed_codes(points, half);
            [0, 1, 2, 3].map(|i| {
                let offset = decoder.summed_offset(&points[i], half).unwrap_or(zero);
                [decoder.scale(&points[i]), b.mul(lane(half, words, i), gain), offset]
            })
        }
        Path::Fp8 if analysis.fp8_codes() == Some(Elem::E4M3) => {
            let word = decoder.fp8(points);
            let words = [word, b.shr(word, 16)].map(|pair| b.alu(Alu::E4m3ToHalves, &[pair]));
            [0, 1, 2, 3].map(|i| factored(decoder, i, lane(Half::F16, words, i)))
        }
        Path::Bytes if analysis.byte_codes().is_some() => {
            let word = decoder.bytes(points);
            [0, 1, 2, 3].map(|i| {
                let byte = b.alu(Alu::ShrSigned, &[b.shl(word, 24 - 8 * i), b.word(24)]);
                let (scale, offset) = decoder.byte_factors(&points[i as usize]);
                let shift = analysis.byte_codes().unwrap().shift as u32;
                [scale, b.alu(Alu::SignedToFloat, &[b.add(byte, shift)]), offset.unwrap_or(zero)]
            })
        }
        _ => return None,
    })
}

/// A block for each row and a thread for each `run` along K. It writes four words for each path
/// and element.
fn program(kernel: &Product, home: Home, run: u32) -> (Step, Vec<Path>) {
    let problem = Problem::new(kernel, if home == Home::Declared { &SM_75 } else { &SM_80 });
    let mut source = problem.dots[0][1].clone();
    let [n, k] = [source.dims[0], source.dims[1]];
    let bench = Bench::new(&[1, DEPTH.into(), ROWS.into()]);
    for buffer in (0..source.buffers.len()).filter(|_| home == Home::Aligned) {
        let mut promised = source.clone();
        if bench.eval(&promised.promise(buffer, 16).holds) != 0 {
            source = promised;
        }
    }
    let launch = Launch::new(&problem, DEPTH / run);
    let b = &launch.b;
    let (block, thread) = (b.special(Special::BlockIndex), b.special(Special::ThreadIndex));
    let row = Point::default().with(n, Index::of(block));
    let mut matrix = Matrix::bind(&launch, &source, &row);
    if home == Home::Shared {
        stage(&launch, &mut matrix, &row);
    }
    let (start, steps) = super::cost::share(b, &source, Index::below(thread, DEPTH / run), run);
    let points: Vec<Point> = steps.iter().map(|&i| row.with(k, start.clone() + i)).collect();
    let first = b.widen(b.mul(b.add(b.mul(block, DEPTH), start.value(b)), 16));
    let out = Access::aligned(Space::Buffer(launch.buffer(Arg::Workspace)), 16);
    let mut taken = Vec::new();
    for path in PATHS {
        let mut decoder = matrix.decoder();
        let packing = match path {
            Path::Halves(half) | Path::HalfCodes(half) => Packing::Halves(half),
            _ => Packing::Bytes,
        };
        let fours = match home {
            Home::Declared => (0..run as usize).collect::<Vec<_>>().as_chunks().0.to_vec(),
            _ => decoder.order(&points, packing),
        };
        let plane = taken.len() as u32 * ROWS * DEPTH;
        let written = fours.into_iter().try_for_each(|four| {
            let elements = read(&mut decoder, path, &four.map(|i| points[i].clone()))?;
            for (i, [scale, code, offset]) in four.into_iter().zip(elements) {
                // A zero may cancel the declared offset, but not its rounding.
                let declared =
                    source.analysis.form.offset.map(|id| decoder.float_at(&points[i], id));
                let words = [scale, code, offset, declared.unwrap_or(offset)].map(|x| b.bitcast(x));
                b.store(out.at((plane + steps[i]) * 16), first, &words);
            }
            Some(())
        });
        taken.extend(written.map(|()| path));
    }
    (launch.clone().finish(ROWS.into()), taken)
}

/// Copies each line to shared memory, two bytes off alignment where its format allows.
fn stage(launch: &Launch, matrix: &mut Matrix, row: &Point) {
    let (b, source) = (&launch.b, matrix.source.clone());
    let (thread, threads) = (b.special(Special::ThreadIndex), b.configure(|f| f.threads));
    matrix.stage_codebooks();
    for buffer in 0..source.buffers.len() {
        let Some(lines) = source.lines(buffer, source.dims[1]) else { continue };
        let Some(bytes) = lines.bytes(DEPTH.next_multiple_of(lines.unit_depth)) else { continue };
        let align = if lines.unit_bits % 32 == 16 { 2 } else { 16 };
        let to = b.allocate_shared(bytes + 48, 16) + 16 + align;
        let (from, space) = (matrix.line_offset(buffer, row), matrix.regions[buffer].space);
        b.for_range(thread, bytes, threads, |at| {
            let byte = b.load(Access::aligned(space, 1), b.add(from, b.widen(at)));
            b.store(Access::aligned(Space::Shared, 1).at(to), at, &byte);
        });
        let region = Region::shared_line(b.word(to), align);
        matrix.regions[buffer] = Region { may_overread: true, ..region };
    }
    b.effect(gemmc_ir::Op::Barrier { global: false }, &[]);
}

fn check(kernel: &Product, home: Home, run: u32) -> Result<(), String> {
    let Source { analysis, buffers: homes, .. } = Source::of(kernel, &kernel.dots[0].operands[1]);
    let shape = [ROWS.into(), DEPTH.into()];
    let buffers = random_matrix(&analysis.format, shape, run.into());
    let mut bench = Bench::new(&[1, DEPTH.into(), ROWS.into()]);
    buffers.iter().zip(homes).for_each(|(bytes, home)| bench.set(home.arg, bytes));
    let (step, paths) = program(kernel, home, run);
    let count = (ROWS * DEPTH) as usize;
    bench.set(Arg::Workspace, &vec![0xff; paths.len() * count * 16]);
    bench.run(&step).map_err(|fault| fault.to_string())?;
    let written = bench.get(&Arg::Workspace);
    let floats = written.as_chunks().0.iter().map(|&word| f64::from(f32::from_le_bytes(word)));
    let floats: Vec<f64> = floats.collect();
    let found = floats.as_chunks::<4>().0;

    let mut reference = reference::Decoder::new(&analysis.format, shape[0], shape[1]);
    let expected: Vec<f64> = (0..shape[0]).flat_map(|n| reference.row(n, &buffers)).collect();
    for (plane, path) in paths.into_iter().enumerate() {
        for (at, &expected) in expected.iter().enumerate() {
            let [scale, code, offset, _] = found[plane * count + at];
            let value = scale * code + offset;
            let [scale, code, offset, declared] = found[count + at];
            let size = (scale * code).abs() + offset.abs().max(declared.abs());
            let (bound, range) = match path {
                Path::Value => (0.0, f64::INFINITY),
                Path::Halves(half) => {
                    let numerics = analysis.half_numerics(half);
                    let (unit, tiny) = match half {
                        Half::F16 => (2f64.powi(-11), 2f64.powi(-24)),
                        Half::BF16 => (2f64.powi(-8), 1e-37),
                    };
                    let one = expected.abs() * unit * 1.01 + tiny;
                    (
                        one * f64::from(numerics.operand_roundings) + size * 2e-7,
                        largest(half.elem()),
                    )
                }
                _ => ((size + scale.abs() * 256.0) * 2e-7, 1e30),
            };
            let is_defined = path == Path::Value || size.max(scale.abs()) < range;
            let agree = value == expected || value.is_nan() && expected.is_nan();
            if is_defined && !(agree || (value - expected).abs() <= bound) {
                let (n, k) = (at / DEPTH as usize, at % DEPTH as usize);
                return Err(format!("{path:?} gives {value} for {expected} at [{n}, {k}]"));
            }
        }
    }
    Ok(())
}

fn largest(elem: Elem) -> f64 {
    elem.decode(elem.float_layout().unwrap().max_finite())
}

fn check_all(kernels: Vec<Product>, cases: &[(Home, u32)]) {
    let mut failures = Vec::new();
    for kernel in kernels {
        for &(home, run) in cases {
            if let Err(why) = check(&kernel, home, run) {
                let format = crate::explain::format(&Source::param(&kernel, 1).analysis.format);
                failures.push(format!("{home:?} by {run}: {why}\n{format}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_path_reads_every_format() {
    check_all(
        instances("linear"),
        &[(Home::Declared, 4), (Home::Aligned, 32), (Home::Shared, 16), (Home::Shared, 64)],
    );
}

#[test]
fn every_path_reads_every_repacked_format() {
    check_all(instances("repacked_half"), &[(Home::Shared, 32)]);
    check_all(instances("repacked_bytes"), &[(Home::Declared, 16)]);
}

#[test]
fn every_path_reads_invented_formats() {
    check_all(invented("linear", 30), &[(Home::Declared, 4), (Home::Shared, 32)]);
    check_all(invented("repacked_half", 15), &[(Home::Aligned, 16)]);
}

#[test]
fn a_shared_trial_counts_what_each_architecture_would_by_itself() {
    use super::cost::{Unpacking, instructions, instructions_per_weight};
    for kernel in instances("linear").iter().step_by(4) {
        for arch in crate::Arch::ALL {
            let problem = Problem::new(kernel, arch);
            let halves = [Half::F16, Half::BF16].map(Unpacking::Values);
            for (how, source) in halves.map(|how| (how, &problem.dots[0][1])) {
                let own = instructions(&problem, source, how).per_weight(arch);
                let format = &source.analysis.format.name;
                assert_eq!(
                    instructions_per_weight(&problem, source, how),
                    own,
                    "{format} {}",
                    arch.name
                );
            }
        }
    }
}
