//! The AMDGPU and Metal emitters, their host devices, and the HIP runtime.

mod arithmetic;
mod control;
mod hip;
mod lint;
mod matrices;
mod support;
