//! Proves of some faults that they change nothing, in any launch that meets the variant's needs.

mod arithmetic;
mod circuit;
mod lanes;
mod number;
#[cfg(test)]
mod tests;
mod trace;
mod variables;

use super::site::Site;
use circuit::FALSE;
use gemmc_bundle::{Arg, Formula};
use gemmc_ir::Function;
use trace::Tracer;

/// Why a fault changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// A shuffle reads another lane that holds the same value.
    Lanes,
    /// It gives the same bits, or those that differ are dropped or reach only a prefetch.
    Unused,
    /// No values of the arguments, the indices and the data make it differ where that is seen.
    Values,
}

/// `args` are those of the function's step.
pub fn prove(function: &Function, site: &Site, args: &[Arg], needs: &[Formula]) -> Option<Reason> {
    if let Some(value) = site.read_from_neighbour(function) {
        return lanes::paired(function).contains(&value).then_some(Reason::Lanes);
    }
    let mut tracer = Tracer::new(args);
    let [original, mutant] = [function, &site.plant(function)].map(|it| tracer.trace(it));
    if !original.iter().map(|it| &it.op).eq(mutant.iter().map(|it| &it.op)) {
        return None;
    }
    let needs: Vec<_> = needs.iter().map(|need| tracer.arithmetic.formula(need)).collect();
    let (circuit, mut differences) = (&mut tracer.arithmetic.circuit, Vec::new());
    for (own, other) in original.iter().zip(&mutant) {
        let is_same = circuit.equal(&own.args.concat(), &other.args.concat());
        differences.push(circuit.xor(own.happens, other.happens));
        differences.push(circuit.and(own.happens, !is_same));
    }
    differences.retain(|&difference| difference != FALSE);
    if differences.is_empty() {
        return Some(Reason::Unused);
    }
    let given: Vec<_> = needs.iter().map(|need| !circuit.is(need, 0)).collect();
    circuit.rules_out(&given, &differences).then_some(Reason::Values)
}
