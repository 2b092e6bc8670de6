//! Functions, blocks and instructions.

use crate::{FragmentType, Op};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Type {
    Bool,
    /// 32 bits. The operation says whether they are signed, or packed narrower numbers.
    Word,
    /// An unsigned offset into a buffer: 64 bits, or 32 with [`Function::narrow_addresses`].
    Wide,
    F32,
}

/// An SSA value: an index into [`Function::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub u32);

/// A thread's mutable register: an index into [`Function::vars`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Var(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Param {
    /// A `Word`, `Wide` or `F32`.
    Scalar(Type),
    /// Global memory. Two buffers may overlap.
    Buffer {
        writable: bool,
    },
    TensorMap,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Inst {
    pub op: Op,
    pub args: Vec<Value>,
    pub results: Vec<Value>,
}

pub type Block = Vec<Stmt>;

#[derive(Clone, Debug, PartialEq)]
pub enum Stmt {
    Inst(Inst),
    If {
        condition: Value,
        then: Block,
        otherwise: Block,
    },
    /// Runs `header`, and while `condition` then holds, `body` and `header` again. The header's
    /// values are visible in the body. Threads meet again after an `If` or a `Loop`.
    Loop {
        header: Block,
        condition: Value,
        body: Block,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Function {
    /// The first is always a `Word`: the number of blocks. A target that must fold a long grid
    /// launches more than that, and its emitter makes the surplus return at once.
    pub params: Vec<Param>,
    /// Threads in a block.
    pub threads: u32,
    /// The subgroup size that it is written for; `None` if any will do.
    pub subgroup_size: Option<u32>,
    /// Blocks in a cluster; 1 for none.
    pub cluster: u32,
    /// Blocks that must fit on one SM at once, which bounds a thread's registers.
    pub blocks_per_sm: u32,
    /// Size of the shared array, whose start is aligned to 1024 bytes.
    pub shared_bytes: u32,
    /// `Wide` is 32 bits.
    pub narrow_addresses: bool,
    /// Read-only words, addressed by [`crate::Space::Constant`] and aligned to 16 bytes.
    pub constants: Vec<u32>,
    #[serde(skip)]
    pub values: Vec<Type>,
    pub vars: Vec<Type>,
    pub fragments: Vec<FragmentType>,
    #[serde(skip)]
    pub body: Block,
}

impl Function {
    pub fn type_of(&self, value: Value) -> Type {
        self.values[value.0 as usize]
    }

    /// Calls `visit` on every instruction, in program order.
    pub fn for_each_inst<'f>(&'f self, mut visit: impl FnMut(&'f Inst)) {
        for_each_inst(&self.body, &mut visit);
    }
}

/// Calls `visit` on every instruction of `block` and the blocks in it, in program order.
pub fn for_each_inst<'f>(block: &'f [Stmt], visit: &mut impl FnMut(&'f Inst)) {
    for stmt in block {
        match stmt {
            Stmt::Inst(inst) => visit(inst),
            Stmt::If { then: first, otherwise: second, .. }
            | Stmt::Loop { header: first, body: second, .. } => {
                for_each_inst(first, visit);
                for_each_inst(second, visit);
            }
        }
    }
}
