//! Copies of operands into shared memory that leave their bytes as they are.

pub mod copy;
pub mod packed;
pub mod tensor_map;
pub mod tma;
