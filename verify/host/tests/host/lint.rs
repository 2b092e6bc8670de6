//! Mistakes in Metal text are caught, by the lint or by the shim.

use crate::support::*;
use gemmc_codegen::arch::METAL;
use gemmc_ir::{Alu, Op, Space, Special};

fn kernel() -> gemmc_bundle::Kernel {
    let b = builder(&METAL, 32);
    let thread = b.special(Special::ThreadIndex);
    let shared = access(Space::Shared, b.allocate_shared(128, 4), 4);
    b.store(shared, b.mul(thread, 4), &read(&b, thread, 1));
    b.effect(Op::Barrier { global: false }, &[]);
    let root = b.alu(Alu::Sqrt, &[b.bitcast(b.load(shared, b.word(4))[0])]);
    package(&finish(b, &[root]).0, &METAL, 1)
}

fn source(kernel: &mut gemmc_bundle::Kernel) -> &mut Vec<u8> {
    &mut kernel.builds[0].variants[0].steps[0].program.code
}

fn replaced(right: &str, wrong: &str) -> String {
    let text = String::from_utf8(source(&mut kernel()).clone()).unwrap();
    assert_eq!(gemmc_host::lint(&text), Ok(()));
    assert!(text.contains(right), "{text}");
    text.replacen(right, wrong, 1)
}

#[test]
fn the_lint_catches_what_clang_would_not() {
    for (right, wrong, complaint) in [
        ("[[buffer(2)]]", "[[buffer(1)]]", "repeats the binding"),
        ("[[buffer(2)]]", "[[buffer(31)]]", "not a valid kernel parameter"),
        ("thread_index_in_threadgroup", "thread_index_in_group", "not a valid kernel parameter"),
        ("uint3 groups", "uint groups", "not a valid kernel parameter"),
        ("struct Scalars", "struct [[packed]] Scalars", "an attribute outside"),
        ("float arg2", "double arg2", "`double` is not allowed"),
        ("precise::", "fast::", "`fast` is not allowed"),
        ("mem_threadgroup", "mem_none", "does not order threadgroup memory"),
        ("(threadgroup uint*)", "(device uint*)", "changes the address space"),
        ("contract(off)", "contract(fast)", "contraction"),
    ] {
        let error = gemmc_host::lint(&replaced(right, wrong)).unwrap_err();
        assert!(error.contains(complaint), "{wrong}: {error}");
    }
}

#[test]
#[ignore = "needs clang"]
fn the_shim_catches_the_rest() {
    let device = host_device(&METAL);
    assert_eq!(run(&device, &kernel(), &[9f32.to_bits(); 32], 32).unwrap(), [3f32.to_bits(); 32]);
    for (right, wrong, complaint) in [
        ("precise::", "", "undeclared identifier 'sqrt'"),
        ("threadgroup uchar* shared =", "device uchar* shared =", "cannot initialize"),
        ("as_type<float>", "as_type<ulong>", "does not equal destination size"),
        ("ulong arg4", "uint arg4, more, still_more", "wrong scalars"),
    ] {
        let mut kernel = kernel();
        *source(&mut kernel) = replaced(right, wrong).into_bytes();
        let error = run(&device, &kernel, &[0; 32], 32).unwrap_err().to_string();
        assert!(error.contains(complaint), "{wrong}: {error}");
    }
}
