//! Moves a buffer that a function only loads from into another of its buffers.

use crate::rebuild::{self, Rewrite};
use crate::{Access, Builder, Function, Op, Param, Space, Type, Value};

/// `function` with the parameter `inner` made an offset into the buffer `outer`, where that buffer's
/// bytes now start. The offset and the address of `outer` must be multiples of 16.
pub fn nest_buffer(function: &Function, inner: u32, outer: u32) -> Function {
    let b = rebuild::start(function);
    b.configure(|new| new.params[inner as usize] = Param::Scalar(Type::Wide));
    rebuild::copy(function, &b, &Nest { b: &b, inner, outer });
    b.finish()
}

struct Nest<'a> {
    b: &'a Builder,
    inner: u32,
    outer: u32,
}

impl Rewrite for Nest<'_> {
    fn inst(&self, op: &Op, args: &[Value]) -> Option<Vec<Value>> {
        let Nest { b, inner, outer } = *self;
        match *op {
            Op::Load(access) if access.space == Space::Buffer(inner) => {
                let offset = b.add(b.param(inner, Type::Wide), args[0]);
                Some(b.load(Access { space: Space::Buffer(outer), ..access }, offset))
            }
            _ => None,
        }
    }
}
