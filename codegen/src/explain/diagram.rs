//! Draws the first bits of a buffer.

use super::SIDE;
use crate::decode::Analysis;
use gemmc_dsl::model::{AXIS_K, Field, FieldDim, Format};

const ROW_BITS: u64 = 16;
/// Characters for each bit.
const WIDTH: usize = 4;
/// Least and most bits drawn.
const SPAN: [u64; 2] = [64, 8192];

/// One stored number.
#[derive(Clone, PartialEq)]
struct Slot<'f> {
    field: &'f Field,
    indices: Vec<u64>,
}

/// A heading, then the bits from lowest to highest. Of a run of rows that hold the same fields,
/// the middle is left out.
pub(super) fn buffer(analysis: &Analysis, index: usize) -> Vec<String> {
    let (format, buffer) = (&*analysis.format, &analysis.format.buffers[index]);
    let fields: Vec<&Field> = format.fields.iter().filter(|field| field.buffer == index).collect();
    let (heading, record) = match analysis.lines(index).filter(|_| fields.len() > 1) {
        Some(it) => {
            let (size, depth) = (f64::from(it.unit_bits) / 8.0, it.unit_depth);
            (
                format!("a record of {size} bytes for {} x {depth} weights", it.rows),
                it.unit_bits.into(),
            )
        }
        None => (
            format!("{} bytes at N = K = {SIDE}", buffer.bits.eval(SIDE, SIDE).div_ceil(8)),
            SPAN[0],
        ),
    };
    let bits = record.min(SPAN[1]).min(buffer.bits.eval(SIDE, SIDE));
    let slots: Vec<Option<Slot>> =
        (0..bits).map(|bit| fields.iter().find_map(|it| locate(it, bit))).collect();
    let rows: Vec<&[Option<Slot>]> = slots.chunks(ROW_BITS as usize).collect();
    let legends: Vec<String> = rows.iter().map(|row| legend(format, row)).collect();

    let ruler: String =
        (0..ROW_BITS).step_by(4).map(|bit| format!("{bit:<0$}", 4 * WIDTH)).collect();
    let mut lines =
        vec![format!("{}: {heading}", buffer.name), format!("  byte  {}", ruler.trim_end())];
    for (at, row) in rows.iter().enumerate() {
        let repeats = |back: usize| at >= back && legends[at - back] == legends[at];
        if repeats(1) && repeats(2) && legends.get(at + 1) == Some(&legends[at]) {
            lines.extend((!repeats(3)).then(|| "     :".into()));
            continue;
        }
        let cells = row.chunk_by(|a, b| a == b).map(|run| {
            let room = run.len() * WIDTH - 1;
            let label = run[0].as_ref().map(|slot| label(format, slot, room)).unwrap_or_default();
            format!("|{label:room$.room$}")
        });
        let (byte, cells) = (at as u64 * ROW_BITS / 8, cells.collect::<String>() + "|");
        let legend = if repeats(1) { "" } else { &legends[at] };
        lines.push(
            format!("{byte:6}  {cells:0$}  {legend}", ROW_BITS as usize * WIDTH + 1)
                .trim_end()
                .into(),
        );
    }
    lines
}

fn locate(field: &Field, bit: u64) -> Option<Slot<'_>> {
    let mut rest = bit.checked_sub(field.offset.eval(SIDE, SIDE))?;
    let indices = field.dims.iter().map(|dim| {
        let stride = dim.stride.eval(SIDE, SIDE).max(1);
        let index = rest / stride;
        rest %= stride;
        (index < dim.extent.eval(SIDE, SIDE)).then_some(index)
    });
    let indices = indices.collect::<Option<_>>()?;
    (rest < field.elem.bits().into()).then_some(Slot { field, indices })
}

fn legend(format: &Format, row: &[Option<Slot>]) -> String {
    let mut fields: Vec<&Field> = Vec::new();
    for slot in row.iter().flatten() {
        if !fields.contains(&slot.field) {
            fields.push(slot.field);
        }
    }
    let declaration = |field: &Field| {
        let dims = field.dims.iter().map(|dim| match dim.axis {
            Some(axis) => format.axes[axis].name.clone(),
            None => dim.extent.to_string(),
        });
        format!("{}[{}]: {}", field.name, dims.collect::<Vec<_>>().join(", "), field.elem)
            .replace("[]", "")
    };
    fields.into_iter().map(declaration).collect::<Vec<_>>().join("; ")
}

/// The first weight that a number serves, with its field's name where there is room.
fn label(format: &Format, slot: &Slot, room: usize) -> String {
    let (mut first, mut numeric) = ([0; 2], String::new());
    for (dim, &index) in slot.field.dims.iter().zip(&slot.indices) {
        match dim.axis {
            Some(axis) => first[format.root_of(axis)] += index * format.step_of(axis),
            None => numeric += &format!("[{index}]"),
        }
    }
    if slot.field.dims.iter().any(FieldDim::is_flat) {
        // Which weight it serves depends on the matrix's shape.
        let named = format!("{}{numeric}", slot.field.name);
        return if named.chars().count() <= room { named } else { numeric };
    }
    let row = if first[0] == 0 { String::new() } else { format!("n{} ", first[0]) };
    let (name, k) = (&slot.field.name, first[AXIS_K]);
    let labels = [format!("{name}{numeric} {row}k{k}"), format!("{row}k{k}{numeric}")];
    labels.into_iter().find(|label| label.chars().count() <= room).unwrap_or(k.to_string())
}
