//! Launches that convert an operand once, into the workspace, before the product.
//!
//! What they write is dense with K last, and its rows start at multiples of 16 bytes. Given a
//! `Routing`, they write the first operand's rows in sorted order: the last of the problem's
//! `rows` then stands for the position, and the others are gone.

pub mod cast;
pub mod fragments;
pub mod quantized;
pub mod rows;
pub mod unpack;
