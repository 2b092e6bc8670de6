//! The most that a program may ask for. Each is far above real use, and keeps checking quick.

/// Bytes in one file.
pub const SOURCE_BYTES: usize = 4 << 20;
/// Files in one program.
pub const FILES: usize = 256;
/// Levels of brackets, records or `<..>` arguments.
pub const NESTING: usize = 64;
/// Tokens in one expression.
pub const EXPRESSION_TOKENS: usize = 4096;
/// Operators in one chain, through the functions that it calls.
pub const EXPRESSION_DEPTH: usize = 256;
/// Subexpressions visited while inlining the functions of one body.
pub const INLINING_STEPS: usize = 100_000;
/// Distinct operations in one body.
pub const OPERATIONS: usize = 4096;
/// Those in a format's value, which kernels unroll for thousands of elements.
pub const FORMAT_OPERATIONS: usize = 512;
/// Entries in one table.
pub const TABLE_ENTRIES: u64 = 1 << 16;
/// Axes in one format.
pub const AXES: usize = 64;
/// Fields and records in one format.
pub const FIELDS: usize = 128;
/// Terms in a length that depends on N or K.
pub const LENGTH_TERMS: usize = 64;
/// Dimensions of one field, table or kernel.
pub const DIMENSIONS: usize = 16;
/// Parameters of one kernel, format or function.
pub const PARAMETERS: usize = 64;
/// Digits that one kernel's splits name.
pub const DIGITS: usize = 32;
/// Products and reductions in one kernel.
pub const SUMS: usize = 64;
/// Parts that one kernel is cut into.
pub const PARTS: usize = 1024;
/// Default instances of one program.
pub const INSTANCES: usize = 4096;
/// Variants in one schedule.
pub const VARIANTS: usize = 1024;
/// Operations evaluated while enumerating one format's axes. Past it, an axis counts as any of
/// its values, which widens ranges and never narrows them.
pub const ENUMERATION_STEPS: u64 = 1 << 21;
/// Errors reported at once.
pub const ERRORS: usize = 20;
/// The greatest dimension, or size of an axis.
pub const EXTENT: u64 = i32::MAX as u64;
