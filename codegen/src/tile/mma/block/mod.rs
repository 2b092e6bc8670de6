//! Products of two operands that are both staged in shared memory, as the atom takes them. Any
//! operand and any atom will do.

pub mod copy;
pub mod method;
pub mod multiply;
pub mod operand;
pub mod shared_tile;
