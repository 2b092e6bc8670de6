//! What the simulator reports.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FaultKind {
    /// The function, or the arguments of a call, are malformed.
    Invalid,
    OutOfBounds,
    Misaligned,
    /// Unwritten memory, an unset variable or an undefined result reached a global store, an
    /// address or a branch.
    Undefined,
    Race,
    /// The data of an asynchronous operation was touched, or its block ended, before a wait.
    Unawaited,
    /// Only some of the threads that must run an instruction together did.
    Divergence,
    Deadlock,
    Runaway,
    ReadOnly,
    /// What the previous launch may still be using was touched before `WaitForPrevious`.
    TooEarly,
    /// A fence that the hardware asks for is missing.
    MissingFence,
    /// An instruction was used against its rules.
    Misuse,
}

/// The first thing that went wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    pub place: Option<Box<Place>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub block: u32,
    pub thread: u32,
    /// The statement, as the IR prints it.
    pub instruction: String,
}

impl Fault {
    #[cold]
    pub(crate) fn new(kind: FaultKind, message: impl ToString) -> Fault {
        Fault { kind, message: message.to_string(), place: None }
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            FaultKind::Invalid => "invalid call",
            FaultKind::OutOfBounds => "out of bounds",
            FaultKind::Misaligned => "misaligned access",
            FaultKind::Undefined => "undefined data",
            FaultKind::Race => "race",
            FaultKind::Unawaited => "unawaited operation",
            FaultKind::Divergence => "divergence",
            FaultKind::Deadlock => "deadlock",
            FaultKind::Runaway => "runaway loop",
            FaultKind::ReadOnly => "write to read-only memory",
            FaultKind::TooEarly => "access before the previous launch has ended",
            FaultKind::MissingFence => "missing fence",
            FaultKind::Misuse => "misused instruction",
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.message)?;
        match self.place.as_deref() {
            Some(Place { block, thread, instruction }) => {
                write!(f, ", in thread {thread} of block {block} at `{instruction}`")
            }
            None => Ok(()),
        }
    }
}

/// A fault within a subgroup, which does not yet know its place.
pub(crate) struct Trap {
    pub kind: FaultKind,
    pub message: String,
    pub lane: usize,
    /// The site of the instruction that this one conflicts with.
    pub other: Option<u16>,
}

pub(crate) type Outcome<T = ()> = Result<T, Box<Trap>>;

impl Trap {
    #[cold]
    #[inline(never)]
    pub fn new(kind: FaultKind, lane: usize, message: fmt::Arguments) -> Box<Trap> {
        Box::new(Trap { kind, message: message.to_string(), lane, other: None })
    }
}

/// Returns a [`Trap`] of some kind, in some lane.
macro_rules! trap {
    ($kind:ident, $lane:expr, $($message:tt)+) => {
        return Err($crate::fault::Trap::new(
            $crate::FaultKind::$kind,
            $lane,
            format_args!($($message)+),
        ))
    };
}
