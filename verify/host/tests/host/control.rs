//! Control flow, memory and lane operations, against the simulator.

use crate::support::*;
use gemmc_codegen::Target;
use gemmc_ir::{Access, Alu, Caching, Op, Shuffle, Space, Special, Type};

fn random_words(count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(|_| random.u32(..)).collect()
}

fn values_survive_assignments_to_the_variables_that_they_came_from(target: Target) {
    for (arch, device) in hosts(target) {
        let b = builder(arch, 64);
        let words = read(&b, b.special(Special::ThreadIndex), 2);
        let [x, y] = [words[0], words[1]].map(|word| b.var(word));
        let (before, unused_until_the_loop) = (b.add(b.get(x), 3), b.get(y));
        b.for_range(0, b.and(words[0], 7), 1, |index| {
            let (old_x, old_y) = (b.get(x), b.get(y));
            b.set(x, b.xor(old_y, unused_until_the_loop));
            b.set(y, b.sub(old_x, b.sub(index, old_y)));
            let odd = b.not(b.eq(b.and(old_x, 1), 0));
            b.branch(
                odd,
                || b.set(x, b.mul(b.add(b.get(x), 1), 3)),
                || b.set(y, b.shr(b.get(y), 1)),
            );
        });
        let header = || (b.lt(b.word(1000), b.load(access(INPUT, 0, 4), b.wide(0))[0]), b.get(y));
        let header = || {
            let (large, value) = header();
            (b.and(large, b.lt(b.word(9), value)), value)
        };
        b.repeat_while(header, |value| b.set(y, b.div(value, 5)));
        let wide = b.add(b.mul(b.param(4, Type::Wide), b.widen(words[1])), b.wide(1 << 40));
        let high = b.alu(Alu::Narrow, &[b.shr(b.shr(wide, 16), 16)]);
        let scaled =
            b.sub(b.param(2, Type::F32), b.alu(Alu::Neg, &[b.mul(b.param(2, Type::F32), -1e-3)]));
        let results =
            [b.get(x), b.get(y), before, high, scaled, b.permute(words[0], words[1], 0x1740)];
        assert_agrees(&device, arch, finish(b, &results), 7, &random_words(128));
    }
}

fn every_width_moves_through_every_space(target: Target) {
    for (arch, device) in hosts(target) {
        let (b, mut results) = (builder(arch, 128), Vec::new());
        let (thread, table) = (b.special(Special::ThreadIndex), b.add_constants(&random_words(20)));
        for bytes in [1, 2, 4, 8, 16] {
            let shared =
                access(Space::Shared, b.allocate_shared(128 * u32::from(bytes), 16), bytes);
            let at = |index| b.mul(index, u32::from(bytes));
            let streamed = Access { caching: Caching::Streamed, ..access(INPUT, 16, bytes) };
            b.store(shared, at(thread), &b.load(streamed, b.widen(at(thread))));
            b.effect(Op::Barrier { global: bytes == 4 }, &[]);
            results.extend(b.load(shared, at(b.xor(thread, 65))));
            results
                .extend(b.load(access(Space::Constant, table + 16, bytes), at(b.and(thread, 3))));
            if arch.has.device_fence {
                b.effect(Op::DeviceFence, &[]);
                let coherent = Access { caching: Caching::Coherent, ..access(INPUT, 0, bytes) };
                results.extend(b.load(coherent, b.widen(at(thread))));
            }
        }
        let counter = b.allocate_shared(4, 4);
        b.when(b.eq(thread, 0), || {
            b.store(access(Space::Shared, counter, 4), b.word(0), &[thread])
        });
        b.effect(Op::Barrier { global: false }, &[]);
        b.inst(Op::AtomicAdd(Space::Shared), &[b.word(counter), thread], &[Type::Word]);
        b.effect(Op::Barrier { global: false }, &[]);
        results.extend(b.load(access(Space::Shared, counter, 4), b.word(0)));
        assert_agrees(&device, arch, finish(b, &results), 2, &random_words(516));
    }
}

fn lanes_exchange_values(target: Target) {
    for (arch, device) in hosts(target) {
        let (b, lanes) = (builder(arch, 128), arch.subgroup_size.unwrap());
        let word = read(&b, b.special(Special::ThreadIndex), 1)[0];
        let shuffle = |how, selector| b.inst(Op::Shuffle(how), &[word, selector], &[Type::Word])[0];
        let masks = (0..lanes.ilog2()).map(|bit| b.word(1 << bit)).chain([b.rem(word, lanes)]);
        let mut results: Vec<_> = masks.map(|mask| shuffle(Shuffle::Xor, mask)).collect();
        results.extend(
            [b.word(lanes - 3), b.rem(word, lanes)].map(|lane| shuffle(Shuffle::Index, lane)),
        );
        let small = b.alu(Alu::UnsignedToFloat, &[b.and(word, 255)]);
        results.extend(b.inst(Op::SubgroupSum, &[small], &[Type::F32]));
        results.extend([Special::LaneIndex, Special::SubgroupIndex].map(|which| b.special(which)));
        assert_agrees(&device, arch, finish(b, &results), 1, &random_words(128));
    }
}

fn a_barrier_that_some_threads_miss_is_reported(target: Target) {
    for (arch, device) in hosts(target) {
        let b = builder(arch, 128);
        let thread = b.special(Special::ThreadIndex);
        b.when(b.lt(thread, 64), || b.effect(Op::Barrier { global: false }, &[]));
        let (function, outputs) = finish(b, &[thread]);
        let error = run(&device, &package(&function, arch, 1), &[0], outputs).unwrap_err();
        assert!(error.to_string().contains("others wait at a barrier"), "{error}");
    }
}

fn too_much_shared_memory_names_the_limit(target: Target) {
    for (arch, _) in hosts(target) {
        let b = builder(arch, 64);
        b.allocate_shared(arch.max_shared_bytes + 4, 4);
        let error = gemmc_codegen::emit(&b.finish(), arch).unwrap_err().to_string();
        assert!(
            error.ends_with(&format!("{} has {}", arch.name, arch.max_shared_bytes)),
            "{error}"
        );
    }
}

on_each_target!(
    values_survive_assignments_to_the_variables_that_they_came_from,
    every_width_moves_through_every_space,
    lanes_exchange_values,
    a_barrier_that_some_threads_miss_is_reported,
    too_much_shared_memory_names_the_limit
);

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs LLVM, which Rust ships for Linux")]
fn on_gfx942_each_wave_waits_for_its_stores_before_one_publishes_them() {
    let arch = &gemmc_codegen::arch::GFX942;
    let b = builder(arch, 256);
    let thread = b.special(Special::ThreadIndex);
    b.store(access(OUTPUT, 0, 4), b.widen(b.mul(thread, 4)), &[thread]);
    b.effect(Op::Barrier { global: true }, &[]);
    b.when(b.eq(thread, 0), || b.effect(Op::DeviceFence, &[]));
    let file = gemmc_codegen::emit(&b.finish(), arch).unwrap();
    let code = gemmc_host::CodeObject::parse(&file).unwrap().code;
    let all = gemmc_codegen::emit::amdgpu::disassemble(code, arch).unwrap();
    let at = |start: &str| all.iter().position(|it| it.text.starts_with(start)).unwrap();
    let between = &all[at("global_store")..at("s_barrier")];
    assert!(between.iter().any(|it| it.text.contains("vmcnt(0)")), "{between:?}");
    assert!(!file.windows(3).any(|it| it == b"LLD"), "the linker's version is in the file");
}
