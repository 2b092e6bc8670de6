//! A function in the flat form that the simulator runs.

use crate::arithmetic::Operation;
use crate::matrix::LaneMaps;
use crate::registers::Reg;
use crate::{Fault, FaultKind, Launch, Memory};
use gemmc_ir::{FragmentType, Function, Inst, Param, Special, Value};
use std::sync::Arc;

/// A function made ready to run, any number of times and from any thread.
#[derive(Default)]
pub struct Program {
    pub(crate) steps: Vec<Step>,
    pub(crate) params: Vec<Param>,
    pub(crate) threads: u32,
    pub(crate) subgroup_size: Option<u32>,
    pub(crate) cluster: u32,
    pub(crate) blocks_per_sm: u32,
    pub(crate) shared_bytes: u32,
    /// Where the shared memory of emulated tiles starts. Nothing from there on can race.
    pub(crate) tile_scratch: Option<u32>,
    pub(crate) narrow_addresses: bool,
    pub(crate) constants: Vec<u8>,
    pub(crate) fragments: Vec<FragmentType>,
    pub(crate) registers: usize,
    /// What the first registers hold when a subgroup starts.
    pub(crate) presets: Vec<Preset>,
    /// How many variables and values a `Wgmma` may hold on to.
    pub(crate) guards: usize,
    pub(crate) waits_for_previous: bool,
    /// It has instructions that only NVIDIA has.
    pub(crate) is_for_nvidia: bool,
    /// The size of the smallest write to shared memory, and to global memory.
    pub(crate) smallest_writes: [u32; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Preset {
    Constant(u32),
    Param { index: u32, shift: u32 },
    Special(Special),
    Variable,
}

/// Every `skip` is the index of a step.
pub(crate) enum Step {
    /// `[result, a, b, c]`.
    Compute(Operation, [Reg; 4]),
    Get {
        to: Reg,
        from: Reg,
    },
    Set {
        to: Reg,
        from: Reg,
    },
    /// Skips to its `Else` if no lane takes it.
    If {
        condition: Condition,
        skip: usize,
    },
    /// Skips to its `End` if no lane takes it.
    Else {
        skip: usize,
    },
    Loop,
    /// Skips to its loop's `End` if no lane goes on.
    While {
        condition: Condition,
        skip: usize,
    },
    Repeat {
        skip: usize,
    },
    /// Restores the lanes of the last `If` or `Loop`.
    End,
    /// `inst` uses something that a `Wgmma` may hold.
    Touch {
        guard: usize,
        inst: Box<Inst>,
    },
    Call(Box<Call>),
}

pub(crate) struct Condition {
    pub reg: Reg,
    pub value: Value,
}

/// Any instruction but arithmetic. A `Wide` argument is two registers, low and high.
pub(crate) struct Call {
    pub inst: Inst,
    pub args: Vec<Reg>,
    /// For a `Wgmma`, its sums.
    pub results: Vec<Reg>,
    /// Names it in the record of an access. `u16::MAX` is shared by all that do not fit.
    pub site: u16,
    /// What a `Wgmma` holds on to: its sums, then its operand in registers.
    pub guards: Vec<usize>,
    pub lane_maps: Option<Arc<LaneMaps>>,
}

impl Program {
    /// Verifies and decodes `function`.
    pub fn new(function: &Function) -> Result<Program, Fault> {
        gemmc_ir::verify(function).map_err(|why| Fault::new(FaultKind::Invalid, why))?;
        let emulated = gemmc_ir::has_tiles(function).then(|| gemmc_ir::emulate_tiles(function));
        let program = crate::decode::decode(emulated.as_ref().unwrap_or(function));
        Ok(Program { tile_scratch: emulated.map(|_| function.shared_bytes), ..program })
    }

    /// Runs every block to its end, or up to the first fault.
    pub fn run(&self, memory: &mut Memory, launch: &Launch) -> Result<(), Fault> {
        crate::exec::run(self, memory, launch)
    }

    /// The statement that a step came from.
    pub(crate) fn describe(&self, step: usize) -> String {
        match self.steps.get(step) {
            Some(Step::Call(call)) => call.inst.to_string(),
            Some(Step::Touch { inst, .. }) => inst.to_string(),
            Some(Step::If { condition, .. }) => format!("if {}", condition.value),
            Some(Step::While { condition, .. }) => format!("while {}", condition.value),
            _ => "the end".to_owned(),
        }
    }

    pub(crate) fn site(&self, site: u16) -> Option<&Inst> {
        self.calls().find(|call| call.site == site && site != u16::MAX).map(|call| &call.inst)
    }

    pub(crate) fn calls(&self) -> impl Iterator<Item = &Call> {
        self.steps.iter().filter_map(|step| match step {
            Step::Call(call) => Some(&**call),
            _ => None,
        })
    }
}

impl Step {
    /// Calls `visit` on each register, saying whether it is written. Reads come first.
    pub fn for_each_reg(&mut self, mut visit: impl FnMut(&mut Reg, bool)) {
        let (read, written): (&mut [Reg], &mut [Reg]) = match self {
            Step::Compute(_, [result, args @ ..]) => (args, std::slice::from_mut(result)),
            Step::Get { to, from } | Step::Set { to, from } => {
                (std::slice::from_mut(from), std::slice::from_mut(to))
            }
            Step::If { condition, .. } | Step::While { condition, .. } => {
                (std::slice::from_mut(&mut condition.reg), &mut [])
            }
            Step::Call(call) => (&mut call.args, &mut call.results),
            _ => return,
        };
        read.iter_mut().for_each(|reg| visit(reg, false));
        written.iter_mut().for_each(|reg| visit(reg, true));
    }
}
