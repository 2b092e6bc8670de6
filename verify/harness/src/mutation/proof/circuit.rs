//! Boolean circuits of AND gates, and whether one can ever give true.

use batsat::{Callbacks, ClauseKind, Lit, Solver, SolverInterface, lbool};
use rustc_hash::FxHashMap;
use std::ops::Not;

/// The solver gives up after learning this many clauses.
const MOST_CONFLICTS: u32 = 5000;

/// A node of a [`Circuit`], and in its lowest bit whether it is inverted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Bit(u32);

pub const FALSE: Bit = Bit(0);
pub const TRUE: Bit = Bit(1);

impl Not for Bit {
    type Output = Bit;
    fn not(self) -> Bit {
        Bit(self.0 ^ 1)
    }
}

/// Equal gates are made once, so what is computed in the same way is the same [`Bit`].
pub struct Circuit {
    /// The two inputs of each gate; `None` for a free bit. The first node is [`FALSE`].
    nodes: Vec<Option<[Bit; 2]>>,
    gates: FxHashMap<[Bit; 2], Bit>,
    /// What is known to hold, by the nodes that it is about.
    facts: FxHashMap<u32, Vec<Bit>>,
}

struct Budget(u32);

impl Callbacks for Budget {
    fn on_new_clause(&mut self, _: &[Lit], kind: ClauseKind) {
        self.0 = self.0.saturating_sub(matches!(kind, ClauseKind::Learnt).into());
    }

    fn stop(&self) -> bool {
        self.0 == 0
    }
}

impl Circuit {
    pub fn new() -> Circuit {
        Circuit { nodes: vec![None], gates: FxHashMap::default(), facts: FxHashMap::default() }
    }

    pub fn free(&mut self) -> Bit {
        self.nodes.push(None);
        Bit(2 * (self.nodes.len() as u32 - 1))
    }

    /// The solver is told `fact` once it meets any bit of `about`.
    pub fn assume(&mut self, about: &[Bit], fact: Bit) {
        for bit in about.iter().filter(|&&bit| bit > TRUE) {
            self.facts.entry(bit.0 / 2).or_default().push(fact);
        }
    }

    pub fn and(&mut self, a: Bit, b: Bit) -> Bit {
        let (a, b) = (a.min(b), a.max(b));
        if a == FALSE || a == !b {
            return FALSE;
        } else if a == TRUE || a == b {
            return b;
        }
        *self.gates.entry([a, b]).or_insert_with(|| {
            self.nodes.push(Some([a, b]));
            Bit(2 * (self.nodes.len() as u32 - 1))
        })
    }

    pub fn or(&mut self, a: Bit, b: Bit) -> Bit {
        !self.and(!a, !b)
    }

    pub fn xor(&mut self, a: Bit, b: Bit) -> Bit {
        self.select(a.min(b), !a.max(b), a.max(b))
    }

    pub fn select(&mut self, condition: Bit, then: Bit, otherwise: Bit) -> Bit {
        if then == otherwise {
            return then;
        }
        let (first, second) = (self.and(condition, then), self.and(!condition, otherwise));
        self.or(first, second)
    }

    /// Whether `given` and the facts rule out each of `goals`. It says no where the solver gives up.
    pub fn rules_out(&self, given: &[Bit], goals: &[Bit]) -> bool {
        let solver = Solver::new(Default::default(), Budget(MOST_CONFLICTS));
        let mut told = Told { circuit: self, solver, variables: FxHashMap::default() };
        given.iter().chain(&[TRUE]).for_each(|&fact| told.tell(vec![fact]));
        goals.iter().all(|&goal| {
            told.tell(vec![goal, !goal]);
            let literal = told.literal(goal, &mut Vec::new());
            told.solver.solve_limited(&[literal]) == lbool::FALSE
        })
    }
}

/// A solver that knows the part of a circuit that has been asked about.
struct Told<'c> {
    circuit: &'c Circuit,
    solver: Solver<Budget>,
    variables: FxHashMap<u32, batsat::Var>,
}

impl Told<'_> {
    /// Adds a clause, and those that say what its bits are.
    fn tell(&mut self, clause: Vec<Bit>) {
        let mut waiting = vec![clause];
        while let Some(clause) = waiting.pop() {
            let mut literals = clause.iter().map(|&bit| self.literal(bit, &mut waiting)).collect();
            self.solver.add_clause_reuse(&mut literals);
        }
    }

    fn literal(&mut self, bit: Bit, waiting: &mut Vec<Vec<Bit>>) -> Lit {
        let (node, gate) = (bit.0 / 2, Bit(bit.0 & !1));
        let variable = self.variables.entry(node).or_insert_with(|| {
            if let Some([a, b]) = self.circuit.nodes[node as usize] {
                waiting.extend([vec![!gate, a], vec![!gate, b], vec![gate, !a, !b]]);
            }
            waiting.extend(self.circuit.facts.get(&node).into_iter().flatten().map(|&it| vec![it]));
            self.solver.new_var_default()
        });
        Lit::new(*variable, bit == gate)
    }
}
