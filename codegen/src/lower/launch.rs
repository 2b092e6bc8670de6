//! One program under construction, with the arguments that the runtime will pass it.

use super::Step;
use super::problem::{self, Problem};
use crate::index::{Index, Point};
use gemmc_bundle::{Arg, Formula, Tensor, TensorMap};
use gemmc_dsl::model::DimId;
use gemmc_ir::{Builder, Op, Param, Type, Value};
use std::cell::RefCell;

/// Asking twice for the same argument gives the same parameter.
#[derive(Clone)]
pub struct Launch<'p> {
    pub b: Builder,
    pub problem: &'p Problem<'p>,
    /// Those after the block count.
    args: RefCell<Vec<Arg>>,
}

impl<'p> Launch<'p> {
    /// Its subgroup size is the architecture's; use `b.configure` for another.
    pub fn new(problem: &'p Problem<'p>, threads: u32) -> Launch<'p> {
        let b = Builder::new(threads);
        b.configure(|function| {
            function.subgroup_size = problem.arch.subgroup_size;
            function.narrow_addresses = problem.arch.narrow_addresses;
        });
        Launch { b, problem, args: RefCell::default() }
    }

    fn bind(&self, arg: Arg, param: Param) -> u32 {
        let mut args = self.args.borrow_mut();
        match args.iter().position(|known| *known == arg) {
            Some(position) => position as u32 + 1,
            None => {
                args.push(arg);
                self.b.add_param(param)
            }
        }
    }

    fn scalar_arg(&self, arg: Arg, ty: Type) -> Value {
        self.b.param(self.bind(arg, Param::Scalar(ty)), ty)
    }

    /// A formula that the host evaluates, as a `Word`.
    pub fn word(&self, formula: impl Into<Formula>) -> Value {
        match formula.into() {
            Formula::Const(value) => self.b.word(value as u32),
            formula => self.scalar_arg(Arg::U32(formula), Type::Word),
        }
    }

    /// A formula that the host evaluates, as a `Wide`.
    pub fn wide(&self, formula: impl Into<Formula>) -> Value {
        match formula.into() {
            Formula::Const(value) => self.b.wide(value as u64),
            formula => self.scalar_arg(Arg::Wide(formula), Type::Wide),
        }
    }

    /// A condition that the host evaluates, as a `Bool`.
    pub fn holds(&self, condition: Formula) -> Value {
        self.b.ne(self.word(condition), 0)
    }

    pub fn dim(&self, dim: DimId) -> Value {
        self.word(problem::dim(dim))
    }

    /// A scalar parameter of the kernel, as an `F32`.
    pub fn scalar(&self, param: usize) -> Value {
        self.scalar_arg(Arg::Scalar(param as u32), Type::F32)
    }

    /// The number of blocks in the grid.
    pub fn blocks(&self) -> Value {
        self.b.param(0, Type::Word)
    }

    /// The parameter for an address. Only the result and the workspace start out writable.
    pub fn buffer(&self, arg: Arg) -> u32 {
        let writable =
            matches!(arg, Arg::Workspace | Arg::Buffer { tensor: Tensor::Result(_), .. });
        self.bind(arg, Param::Buffer { writable })
    }

    pub fn writable_buffer(&self, arg: Arg) -> u32 {
        let index = self.buffer(arg);
        self.b.configure(|f| f.params[index as usize] = Param::Buffer { writable: true });
        index
    }

    pub fn tensor_map(&self, map: TensorMap) -> u32 {
        self.bind(Arg::TensorMap(Box::new(map)), Param::TensorMap)
    }

    /// The coordinates along `dims` of a row-major `flat` index, which must be in range.
    pub fn unflatten(&self, dims: &[DimId], flat: &Index) -> Point {
        let Some((&outermost, inner)) = dims.split_first() else { return Point::default() };
        let (mut point, mut rest) = (Point::default(), flat.clone());
        for &dim in inner.iter().rev() {
            let (value, size) = (rest.value(&self.b), self.dim(dim));
            let quotient = self.b.div(value, size);
            point = point.with(dim, Index::of(self.b.sub(value, self.b.mul(quotient, size))));
            rest = Index::of(quotient);
        }
        point.with(outermost, rest)
    }

    /// [`Launch::unflatten`] of a multiple of `run`, where the last of `dims` is a multiple too.
    pub fn unflatten_run(&self, dims: &[DimId], flat: &Index, run: u32) -> Point {
        let point = self.unflatten(dims, flat);
        match dims {
            [_, .., last] => point.with(*last, point.at(*last).div_rem(&self.b, run).0 * run),
            _ => point,
        }
    }

    /// Waits for the previous launch, where launches can overlap. A step that has called this
    /// must do so before every access to anything but `const` tensors.
    pub fn wait_for_previous(&self) {
        if self.problem.arch.has.dependent_launch {
            self.b.effect(Op::WaitForPrevious, &[]);
        }
    }

    /// Lets the next launch start, where launches can overlap.
    pub fn release_next(&self) {
        if self.problem.arch.has.dependent_launch {
            self.b.effect(Op::ReleaseNext, &[]);
        }
    }

    pub fn finish(self, blocks: Formula) -> Step {
        let function = self.b.finish();
        let mut overlaps = false;
        function.for_each_inst(|inst| overlaps |= inst.op == Op::WaitForPrevious);
        let args = [Arg::U32(blocks.clone())].into_iter().chain(self.args.into_inner()).collect();
        Step {
            blocks,
            threads: function.threads,
            cluster: function.cluster,
            shared_bytes: function.shared_bytes,
            overlaps,
            args,
            program: function,
            leaves: String::new(),
        }
    }
}
