use crate::{COUNTERS, INPUT, Kernel, OUTPUT, access, check, counting};
use gemmc_ir::{Access, Caching, Op, Space};
use gemmc_sim::FaultKind::*;
use gemmc_sim::Memory;

#[test]
fn accesses_stay_aligned_and_within_their_buffers() {
    let program = |planted: &str| {
        let k = Kernel::new(8, None);
        let base_align = if planted == "a false promise" { 32 } else { 16 };
        let at = k.offset(INPUT, k.thread(), 16);
        k.store(access(OUTPUT, 16), at, &k.load(Access { base_align, ..access(INPUT, 16) }, at));
        let mut run = k.prepare(1, &counting(33), 32);
        match planted {
            "a short input" => run.buffer(1).bytes = 127,
            "a short output" => run.buffer(2).bytes = 127,
            "a shifted input" => {
                (run.buffer(1).address, run.buffer(1).bytes) = (run.buffer(1).address + 4, 128)
            }
            "a constant output" => run.buffer(2).constant = true,
            "an argument is missing" => drop(run.launch.args.pop()),
            "an unwritten byte" => {
                let address = run.buffer(1).address;
                run.memory.forget(address + 77, 1).unwrap();
            }
            _ => {}
        }
        run.outcome()
    };
    let faults = [
        ("a short input", OutOfBounds),
        ("a short output", OutOfBounds),
        ("a shifted input", Misaligned),
        ("a false promise", Misaligned),
        ("a constant output", ReadOnly),
        ("an argument is missing", Invalid),
        ("an unwritten byte", Undefined),
    ];
    check(program, counting(32), &faults);
}

#[test]
fn a_fault_names_its_instruction_and_thread() {
    let k = Kernel::new(64, None);
    k.write(OUTPUT, k.thread(), k.thread());
    let report = k.prepare(1, &[], 63).once(0).unwrap_err().to_string();
    let place =
        "out of bounds: 4 bytes at offset 252 of 252, in thread 63 of block 0 at `Store4(buffer2";
    assert!(report.starts_with(place), "{report}");
}

#[test]
fn a_word_at_the_edge_may_be_read_whole_only_where_the_device_must() {
    let program = |planted: &str| {
        let k = Kernel::new(1, None);
        let kept = if planted == "the neighbour is kept" { 0xff_ffff } else { 0xffff };
        k.write(OUTPUT, k.thread(), k.and(k.read(INPUT, k.thread()), kept));
        let mut run = k.prepare(1, &[0x1234_5678], 1);
        run.buffer(1).bytes = 2;
        run.launch.reads_whole_words = planted != "the device has bytes";
        run.outcome()
    };
    let faults = [("the neighbour is kept", Undefined), ("the device has bytes", OutOfBounds)];
    check(program, vec![0x5678], &faults);
}

#[test]
fn garbage_may_index_a_table_or_pass_through_scratch_if_it_is_thrown_away() {
    let program = |planted: &str| {
        let k = Kernel::new(2, None);
        k.add_constants(&[7, 8, 9, 10]);
        let thread = k.thread();
        k.when(k.eq(thread, 0), || k.write(Space::Shared, thread, k.word(2)));
        k.write(COUNTERS, thread, k.read(Space::Constant, k.and(k.read(Space::Shared, thread), 3)));
        let is_kept = k.lt(thread, if planted == "it is kept" { 2 } else { 1 });
        k.write(OUTPUT, thread, k.select(is_kept, k.read(COUNTERS, thread), 0));
        let mut run = k.prepare(1, &[], 2);
        if planted != "it is not scratch" {
            run.launch.scratch = run.buffer(3).address..u64::MAX;
        }
        run.outcome()
    };
    check(program, vec![9, 0], &[("it is kept", Undefined), ("it is not scratch", Undefined)]);
}

#[test]
fn only_constants_may_be_read_while_the_previous_launch_runs() {
    let program = |planted: &str| {
        let k = Kernel::new(64, None);
        let streamed = Access { caching: Caching::Streamed, ..access(INPUT, 4) };
        let value = k.load(streamed, k.offset(INPUT, k.thread(), 4))[0];
        if planted != "no wait" {
            k.when(k.eq(k.thread(), 0), || k.effect(Op::WaitForPrevious, &[]));
        }
        if planted != "the others are not told" {
            k.barrier();
        }
        k.write(OUTPUT, k.thread(), value);
        let mut run = k.prepare(1, &counting(64), 64);
        run.buffer(1).constant = planted != "not constant";
        run.launch.overlaps = true;
        run.outcome()
    };
    let faults = ["no wait", "the others are not told", "not constant"].map(|it| (it, TooEarly));
    check(program, counting(64), &faults);
}

#[test]
fn huge_allocations_are_sparse() {
    let mut memory = Memory::new();
    let (start, far) = (memory.allocate_zeroed(1 << 40).unwrap(), 1 << 39);
    memory.write(start + far - 1, &[1, 2]).unwrap();
    memory.forget(start + 1, far - 1).unwrap();
    let read = |memory: &Memory, at: u64| {
        let mut bytes = [9; 3];
        memory.read(start + at, &mut bytes).map(|()| bytes).map_err(|fault| fault.kind)
    };
    assert_eq!(read(&memory, 0), Ok([0, 0xff, 0xff]));
    assert_eq!(read(&memory, far - 1), Ok([0xff, 2, 0]));
    assert_eq!(read(&memory, far + 9999), Ok([0; 3]));
    assert_eq!(read(&memory, (1 << 40) - 2), Err(OutOfBounds));
    memory.free(start);
    assert_eq!(read(&memory, 0), Err(OutOfBounds));
}
