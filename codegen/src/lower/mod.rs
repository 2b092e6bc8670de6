//! What the lowering of every variant starts from: a kernel as matrix products, where each operand's
//! bytes lie, and the launches and workspace under construction.

pub mod general;
pub mod launch;
pub mod problem;
pub mod scratch;
pub mod source;
pub mod trial;

/// A launch whose program is still IR.
pub type Step = gemmc_bundle::Step<gemmc_ir::Function>;
pub type Variant = gemmc_bundle::Variant<gemmc_ir::Function>;

/// A function as a bundle holds it, before its code is emitted.
pub fn stored(function: gemmc_ir::Function) -> gemmc_bundle::Program {
    gemmc_bundle::Program { ir: function.to_bytes(), ..Default::default() }
}
