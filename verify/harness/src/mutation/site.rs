//! The faults that can be planted in a function, each at one instruction.

use gemmc_ir::{
    Access, Alu, Comparison, FragmentOp, Function, Half, HopperOp, Inst, Op, Stmt, Type, Value,
};
use std::fmt;

/// What a planted fault stands for.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A barrier, fence or arrival is dropped.
    Barrier,
    /// A wait is dropped, or leaves one more group pending.
    Wait,
    /// A comparison or a clamp is off by one.
    Bound,
    /// A shift is off by one.
    Shift,
    /// A mask loses a bit, or a permutation takes another byte.
    Mask,
    /// A shuffle reads another lane, or two registers or halves change places.
    Lane,
    /// A load reads the next code, scale or element.
    Index,
    /// A product, a partial sum or a store is left out.
    Lost,
    /// A running sum is rounded to `f16`.
    Narrowed,
}

#[derive(Clone, Debug, PartialEq)]
enum Edit {
    Drop,
    Become(Op),
    /// Combines an argument with a constant word.
    Bend {
        argument: usize,
        by: Alu,
        constant: u32,
    },
    /// The results are the arguments from this one on.
    Forward(usize),
    Swap(usize, usize),
    /// Rounds the first argument to `f16`.
    Narrow,
}

const NEIGHBOUR: Edit = Edit::Bend { argument: 1, by: Alu::Xor, constant: 1 };

/// One fault, at one instruction.
#[derive(Clone, Debug)]
pub struct Site {
    pub kind: Kind,
    /// Counts instructions in program order.
    position: usize,
    edit: Edit,
}

/// Every fault that can be planted in `function`.
pub fn sites(function: &Function) -> Vec<Site> {
    let (mut constants, mut sites, mut position) =
        (vec![None; function.values.len()], Vec::new(), 0);
    let mut is_sum = vec![false; function.values.len()];
    function.for_each_inst(|inst| {
        match inst.op {
            Op::Const(bits) => constants[inst.results[0].0 as usize] = Some(bits as u32),
            Op::Alu(Alu::Add | Alu::Fma) | Op::Mma(_) => {
                let floats = inst.results.iter().filter(|&&it| function.type_of(it) == Type::F32);
                floats.for_each(|sum| is_sum[sum.0 as usize] = true);
            }
            _ => {}
        }
        let narrows = matches!(inst.op, Op::Set(_)) && is_sum[inst.args[0].0 as usize];
        let edits = match inst.op {
            _ if narrows => vec![(Kind::Narrowed, Edit::Narrow)],
            Op::Alu(alu) => {
                let constant = |index: usize| constants[inst.args[index].0 as usize];
                arithmetic(alu, function.type_of(inst.args[0]), constant)
            }
            _ => effects(inst),
        };
        let changes =
            |edit: &Edit| !matches!(*edit, Edit::Swap(a, b) if inst.args[a] == inst.args[b]);
        let edits = edits.into_iter().filter(|(_, edit)| changes(edit));
        sites.extend(edits.map(|(kind, edit)| Site { kind, position, edit }));
        position += 1;
    });
    sites
}

fn arithmetic(alu: Alu, ty: Type, constant: impl Fn(usize) -> Option<u32>) -> Vec<(Kind, Edit)> {
    use Alu::*;
    let bend = |kind, argument, by, constant| (kind, Edit::Bend { argument, by, constant });
    let mask = |argument: usize| {
        let bits = constant(argument).filter(|&bits| bits != 0);
        let ends = bits.into_iter().flat_map(|bits| [bits.trailing_zeros(), bits.ilog2()]);
        let mut edits = Vec::from_iter(ends.map(|bit| bend(Kind::Mask, argument, Xor, 1 << bit)));
        edits.dedup();
        edits
    };
    match (alu, ty) {
        (Compare(Comparison::Lt | Comparison::Le), Type::Word) => {
            vec![bend(Kind::Bound, 0, Add, 1), bend(Kind::Bound, 1, Add, 1)]
        }
        (Min, Type::Word) => vec![bend(Kind::Bound, 1, Add, 1), bend(Kind::Bound, 1, Sub, 1)],
        (Shl | Shr | ShrSigned, _) => vec![bend(Kind::Shift, 1, Xor, 1)],
        (FunnelShr, _) => vec![bend(Kind::Shift, 2, Xor, 1)],
        (And | AndOr, Type::Word) => mask(1),
        (BitSelect, _) => mask(0),
        (Permute, _) => vec![bend(Kind::Mask, 2, Xor, 1)],
        (PackHalves(_) | PackFp8(_), _) => vec![(Kind::Lane, Edit::Swap(0, 1))],
        (UnpackHalf { half, high }, _) => {
            vec![(Kind::Lane, Edit::Become(Op::Alu(UnpackHalf { half, high: !high })))]
        }
        (Add, Type::F32) => vec![(Kind::Lost, Edit::Forward(0)), (Kind::Lost, Edit::Forward(1))],
        (Fma | Dot2 | Dot4 | PairFma(_), _) => vec![(Kind::Lost, Edit::Forward(2))],
        _ => Vec::new(),
    }
}

fn effects(inst: &Inst) -> Vec<(Kind, Edit)> {
    use HopperOp::*;
    let wait = |later: Op| vec![(Kind::Wait, Edit::Drop), (Kind::Wait, Edit::Become(later))];
    let one = match inst.op {
        Op::AsyncWait(keep) => return wait(Op::AsyncWait(keep + 1)),
        Op::Hopper(WgmmaWait(keep)) => return wait(Op::Hopper(WgmmaWait(keep + 1))),
        Op::Hopper(BulkWait(keep)) => return wait(Op::Hopper(BulkWait(keep + 1))),
        Op::Mma(_) => {
            let sums = inst.args.len() - inst.results.len();
            return vec![(Kind::Lost, Edit::Forward(sums)), (Kind::Lane, Edit::Swap(0, 1))];
        }
        Op::AsyncCommit
        | Op::WaitForPrevious
        | Op::Hopper(BarrierWait | ClusterWait | WgmmaCommit | BulkCommit) => {
            (Kind::Wait, Edit::Drop)
        }
        Op::Barrier { .. }
        | Op::SubgroupBarrier
        | Op::DeviceFence
        | Op::Hopper(NamedBarrier | NamedArrive | FenceProxy | FenceBarrierInit | WgmmaFence)
        | Op::Hopper(BarrierArrive | BarrierArriveRemote | AsyncCopyArrive) => {
            (Kind::Barrier, Edit::Drop)
        }
        Op::Shuffle(_) => (Kind::Lane, NEIGHBOUR),
        Op::LoadMatrix { transposed } => {
            (Kind::Lane, Edit::Become(Op::LoadMatrix { transposed: !transposed }))
        }
        Op::Load(access) => {
            let displacement = access.displacement.wrapping_add(access.bytes.into());
            (Kind::Index, Edit::Become(Op::Load(Access { displacement, ..access })))
        }
        Op::SubgroupSum => (Kind::Lost, Edit::Forward(0)),
        Op::Store(_)
        | Op::AsyncCopy { .. }
        | Op::Fragment(FragmentOp::MultiplyAdd { .. })
        | Op::Hopper(Wgmma(_) | TensorStore { .. } | StoreMatrix { .. }) => {
            (Kind::Lost, Edit::Drop)
        }
        _ => return Vec::new(),
    };
    vec![one]
}

/// Writes the instructions that replace one.
struct Writer<'f> {
    types: &'f mut Vec<Type>,
    written: Vec<Inst>,
}

impl Writer<'_> {
    fn define(&mut self, op: Op, args: &[Value], ty: Type) -> Value {
        let result = Value(self.types.len() as u32);
        self.types.push(ty);
        self.written.push(Inst { op, args: args.into(), results: [result][..].into() });
        result
    }

    fn apply(mut self, edit: &Edit, mut inst: Inst) -> Vec<Inst> {
        match *edit {
            Edit::Drop => return Vec::new(),
            Edit::Become(ref op) => inst.op = op.clone(),
            Edit::Bend { argument, by, constant } => {
                let constant = self.define(Op::Const(constant.into()), &[], Type::Word);
                inst.args[argument] =
                    self.define(Op::Alu(by), &[inst.args[argument], constant], Type::Word);
            }
            Edit::Forward(first) => {
                let yes = self.define(Op::Const(1), &[], Type::Bool);
                let copies =
                    inst.results.iter().zip(&inst.args[first..]).map(|(&to, &from)| Inst {
                        op: Op::Alu(Alu::Select),
                        args: [yes, from, from][..].into(),
                        results: [to][..].into(),
                    });
                self.written.extend(copies);
                return self.written;
            }
            Edit::Swap(a, b) => inst.args.swap(a, b),
            Edit::Narrow => {
                let (half, high) = (Half::F16, false);
                let pair =
                    self.define(Op::Alu(Alu::PackHalves(half)), &[inst.args[0]; 2], Type::Word);
                inst.args[0] =
                    self.define(Op::Alu(Alu::UnpackHalf { half, high }), &[pair], Type::F32);
            }
        }
        self.written.push(inst);
        self.written
    }
}

/// The block that holds an instruction, and its index there. It counts `skipped` down.
fn find<'b>(block: &'b mut Vec<Stmt>, skipped: &mut usize) -> Option<(&'b mut Vec<Stmt>, usize)> {
    let count = |stmts: &[Stmt]| {
        let mut count = 0;
        gemmc_ir::for_each_inst(stmts, &mut |_| count += 1);
        count
    };
    let index = block
        .chunks(1)
        .map(count)
        .position(|count| skipped.checked_sub(count).map(|rest| *skipped = rest).is_none())?;
    if let Stmt::Inst(_) = block[index] {
        return Some((block, index));
    }
    match &mut block[index] {
        Stmt::If { then: first, otherwise: second, .. }
        | Stmt::Loop { header: first, body: second, .. } => {
            find(first, skipped).or_else(|| find(second, skipped))
        }
        Stmt::Inst(_) => None,
    }
}

impl Site {
    pub fn plant(&self, function: &Function) -> Function {
        let (mut mutant, mut skipped) = (function.clone(), self.position);
        if let Some((block, index)) = find(&mut mutant.body, &mut skipped)
            && let Stmt::Inst(inst) = block.remove(index)
        {
            let writer = Writer { types: &mut mutant.values, written: Vec::new() };
            block.splice(index..index, writer.apply(&self.edit, inst).into_iter().map(Stmt::Inst));
        }
        mutant
    }

    fn inst<'f>(&self, function: &'f Function) -> &'f Inst {
        let mut all = Vec::new();
        function.for_each_inst(|inst| all.push(inst));
        all[self.position]
    }

    /// The value, if the fault is that a shuffle reads it from the other lane of a pair.
    pub fn read_from_neighbour(&self, function: &Function) -> Option<Value> {
        let inst = self.inst(function);
        (matches!(inst.op, Op::Shuffle(_)) && self.edit == NEIGHBOUR).then(|| inst.args[0])
    }

    /// The instruction as the IR prints it, and what was done to it.
    pub fn describe(&self, function: &Function) -> String {
        format!("instruction {}, `{}`, {}", self.position, self.inst(function), self.edit)
    }
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Edit::Drop => f.write_str("is dropped"),
            Edit::Become(op) => write!(f, "becomes `{op}`"),
            Edit::Bend { argument, by, constant } => {
                write!(f, "has {by:?} {constant:#x} applied to argument {argument}")
            }
            Edit::Forward(first) => write!(f, "passes on argument {first}"),
            Edit::Swap(a, b) => write!(f, "has arguments {a} and {b} swapped"),
            Edit::Narrow => f.write_str("rounds to f16"),
        }
    }
}
