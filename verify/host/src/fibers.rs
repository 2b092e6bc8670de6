//! Runs one block, each thread on a fiber of its own.
//!
//! A thread runs alone until it needs others, and a subgroup until it reaches a barrier, so a
//! missing barrier shows as a wrong result.

use crate::intrinsic::{Collective, Intrinsic, Words};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use std::cell::{Cell, RefCell};

/// Unoptimised code keeps every value of a large kernel on the stack.
const STACK_BYTES: usize = 2 << 20;

pub(crate) type Entry = unsafe extern "C" fn(arguments: *const u64);
pub(crate) type Callback = unsafe extern "C" fn(index: u32, words: *mut Words);

/// Where a thread waits, and the words that it brings.
type Meeting = (Collective, *mut Words);

#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub intrinsics: &'a [Intrinsic],
    pub threads: u32,
    pub lanes: u32,
    /// In the folded grid, whose rows are `width` long.
    pub position: [u32; 2],
    pub width: u32,
}

struct Thread<'a> {
    block: &'a Block<'a>,
    index: u32,
    yielder: &'a Yielder<(), Meeting>,
}

thread_local! {
    /// The [`Thread`] that is running.
    static CURRENT: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
/// Only the code that [`Block::run`] enters may call it, with an index into the block's intrinsics.
pub(crate) unsafe extern "C" fn callback(index: u32, words: *mut Words) {
    let current = CURRENT.get();
    // SAFETY: each fiber sets `CURRENT` to its own thread whenever it starts or resumes.
    let thread = unsafe { &*current.cast::<Thread>() };
    match thread.block.intrinsics[index as usize] {
        // SAFETY: the program lends its words for the call.
        Intrinsic::Local(local) => local.run(thread.block, thread.index, unsafe { &mut *words }),
        Intrinsic::Collective(collective) => {
            thread.yielder.suspend((collective, words));
            CURRENT.set(current);
        }
    }
}

struct Fiber(Coroutine<(), Meeting, (), DefaultStack>);

impl Block<'_> {
    /// # Safety
    /// `entry` is a program that calls these intrinsics, and may be given `arguments`.
    pub unsafe fn run(&self, entry: Entry, arguments: *const u64) -> Result<(), String> {
        let mut stacks = SPARE_STACKS.take();
        while stacks.len() < self.threads as usize {
            stacks.push(DefaultStack::new(STACK_BYTES).map_err(|error| error.to_string())?);
        }
        let spawn = |(stack, index)| {
            let body = move |yielder: &Yielder<(), Meeting>, ()| {
                let thread = Thread { block: self, index, yielder };
                CURRENT.set((&raw const thread).cast());
                // SAFETY: the caller's promise.
                unsafe { entry(arguments) }
            };
            // SAFETY: every fiber is taken apart below, while `self` is still borrowed.
            Fiber(unsafe { Coroutine::with_stack_unchecked(stack, body) })
        };
        let mut fibers: Vec<_> =
            stacks.drain(..self.threads as usize).zip(0..).map(spawn).collect();
        let outcome = self.schedule(&mut fibers);
        for Fiber(mut coroutine) in fibers {
            // SAFETY: nothing on a fiber's stack has a destructor.
            unsafe { coroutine.force_reset() };
            stacks.push(coroutine.into_stack());
        }
        SPARE_STACKS.set(stacks);
        outcome
    }

    fn schedule(&self, fibers: &mut [Fiber]) -> Result<(), String> {
        loop {
            let subgroups = fibers.chunks_mut(self.lanes as usize);
            let waiting: Vec<bool> = subgroups.map(run_to_barrier).collect::<Result<_, _>>()?;
            if !waiting.contains(&true) {
                return Ok(());
            } else if waiting.contains(&false) {
                return Err("some subgroups end while others wait at a barrier".to_owned());
            }
        }
    }
}

/// Runs a subgroup to the block's next barrier, giving true, or to its end.
fn run_to_barrier(lanes: &mut [Fiber]) -> Result<bool, String> {
    let mut brought = Vec::with_capacity(lanes.len());
    loop {
        let mut agreed = None;
        brought.clear();
        for Fiber(coroutine) in lanes.iter_mut() {
            let reached = match coroutine.resume(()) {
                CoroutineResult::Yield((collective, words)) => {
                    brought.push(words);
                    Some(collective)
                }
                CoroutineResult::Return(()) => None,
            };
            let first = *agreed.get_or_insert(reached);
            if first != reached {
                return Err(format!("a subgroup's lanes part ways: {first:?} and {reached:?}"));
            }
        }
        match agreed.flatten() {
            None => return Ok(false),
            Some(Collective::BlockBarrier) => return Ok(true),
            Some(collective) => {
                // SAFETY: each pointer is into the stack of a different fiber, which is suspended.
                let words = brought.iter().map(|&words| unsafe { &mut *words });
                collective.run(&mut words.collect::<Vec<_>>())?;
            }
        }
    }
}
