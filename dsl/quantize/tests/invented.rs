//! Formats that nobody has seen. `GEMMC_TEST_FORMATS` says how many to invent.

use fastrand::Rng;
use gemmc_dsl::reference::Decoder;
use gemmc_generate::Choices;
use gemmc_quantize::{Elem, Format, Program, dequantize, lengths, pack, quantize, unpack};
use std::sync::Arc;

struct Case {
    text: String,
    format: Arc<Format>,
    shape: [u64; 2],
    rng: Rng,
}

fn cases() -> impl Iterator<Item = Case> {
    let count = std::env::var("GEMMC_TEST_FORMATS").map_or(300, |count| count.parse().unwrap());
    (0..count).map(|seed| {
        let text = gemmc_generate::format(&Choices::new(seed), "invented");
        let format = Program::from_text(&text).unwrap().format("invented").unwrap();
        let mut rng = Rng::with_seed(seed);
        let shape = [rng.u64(1..12), if rng.bool() { 512 } else { rng.u64(100..700) }];
        Case { text: format!("seed {seed}, {shape:?}:\n{text}"), format, shape, rng }
    })
}

impl Case {
    fn random_bytes(&mut self) -> Vec<Vec<u8>> {
        let lengths = lengths(&self.format, self.shape).unwrap().into_iter();
        lengths.map(|length| (0..length).map(|_| self.rng.u8(..)).collect()).collect()
    }

    /// Random integers, floats near 1, and groups in their plain order.
    fn held_weights(&mut self) -> Vec<f32> {
        let bytes = self.random_bytes();
        let mut fields = unpack(&self.format, self.shape, &bytes).unwrap();
        let block = self.format.axes.iter().position(|axis| axis.name == "b").unwrap();
        for field in self.format.fields.iter().filter(|field| field.name != "_") {
            for (at, value) in (0..).zip(&mut fields.get_mut(&field.name).unwrap().values) {
                *value = match (&*field.name, field.elem) {
                    ("order", _) => self.format.axis_value(block, [0, at]) as f64,
                    // The upper byte of an `f16`.
                    ("d1", _) => self.rng.u8(0x38..0x40).into(),
                    ("q" | "levels", elem) if elem.is_float() => 4.0 * self.rng.f64() - 2.0,
                    (_, Elem::UInt(_) | Elem::Int(_)) => *value,
                    _ => 0.5 + self.rng.f64(),
                };
            }
        }
        let bytes = pack(&self.format, self.shape, &fields).unwrap();
        dequantize(&self.format, self.shape, &bytes).unwrap()
    }
}

/// The search is local. Of three thousand formats, a few with an offset that scales of both signs
/// share, or with a stored codebook, settle far from the numbers that made the weights.
#[test]
fn weights_that_a_format_holds_come_back_closely() {
    let (mut errors, mut refused) = (Vec::new(), 0);
    for mut case in cases() {
        let weights = case.held_weights();
        match quantize(&case.format, case.shape, &weights, None) {
            Ok((_, loss)) => errors.push((loss.relative(), case.text)),
            Err(why) => {
                assert!(why.to_string().contains("for the field `"), "{why}\n{}", case.text);
                refused += 1;
            }
        }
    }
    assert!(refused <= errors.len() / 30, "{refused} were refused");
    errors.sort_by(|a, b| a.0.total_cmp(&b.0));
    for (percentile, most) in [(50, 0.0005), (90, 0.025), (99, 0.12), (100, 0.6)] {
        let (error, text) = &errors[(errors.len() - 1) * percentile / 100];
        assert!(*error <= most, "percentile {percentile} is {error}, at {text}");
    }
}

#[test]
fn any_bytes_decode_as_the_reference_does_and_pack_inverts_unpack() {
    for mut case in cases() {
        let bytes = case.random_bytes();
        let Case { text, format, shape, .. } = &case;
        let mut decoder = Decoder::new(format, shape[0], shape[1]);
        let expected = (0..shape[0]).flat_map(|row| decoder.row(row, &bytes));
        let values = dequantize(format, *shape, &bytes).unwrap();
        for (value, expected) in values.into_iter().zip(expected.map(|it| it as f32)) {
            assert!(
                value == expected || value.is_nan() && expected.is_nan(),
                "{value} {expected} {text}"
            );
        }
        let fields = unpack(format, *shape, &bytes).unwrap();
        let packed = pack(format, *shape, &fields).unwrap();
        let again = unpack(format, *shape, &packed).unwrap();
        assert!(format!("{again:?}") == format!("{fields:?}"), "{text}");
        // Only padding and the bits of a NaN may differ.
        let is_plain = !text.contains("_:")
            && format.buffers.iter().all(|it| it.bits.eval(shape[0], shape[1]) % 8 == 0)
            && fields.values().flat_map(|it| &it.values).all(|value| !value.is_nan());
        assert!(!is_plain || packed == bytes, "{text}");
    }
}
