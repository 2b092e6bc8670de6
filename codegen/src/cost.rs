//! The one estimator. A family reports the resources that a variant takes, and this prices them.

use crate::Arch;
use crate::lower::problem::Problem;
use gemmc_bundle::{Formula, Input};

/// Variants whose times go with their resources in one way.
#[derive(Clone, Copy)]
pub(crate) enum Model {
    Stream,
    Gemv,
    Wgmma,
    Mma,
    Arranged,
    Nv2,
    Tiled,
    General,
}

/// What each kind of variant pays, in thousandths, for: the time that memory takes; the busiest SM's
/// work; the shorter of those two, which the longer does not wholly hide; and waiting.
/// `gemmc refit` fits them. An architecture's record may replace them, and a tuning file those.
pub const PRICES: [(&str, [u32; 4]); 8] = [
    ("stream", [1000, 1000, 355, 1000]),
    ("gemv", [1000, 1000, 62, 1000]),
    ("wgmma", [1000, 870, 270, 1000]),
    ("mma", [1000, 870, 220, 1000]),
    ("arranged", [1000, 1000, 1000, 1000]),
    ("nv2", [950, 890, 1, 1680]),
    ("tiled", [1250, 1000, 1, 1000]),
    ("general", [1000, 1000, 1000, 1000]),
];

/// Those of an architecture, four for each model.
pub fn prices(arch: &Arch) -> impl Iterator<Item = u32> {
    PRICES
        .iter()
        .flat_map(|all| arch.tuning.prices.iter().find(|own| own.0 == all.0).unwrap_or(all).1)
}

pub(crate) struct Resources {
    /// Bytes to and from the device's memory.
    pub bytes: Formula,
    /// Nanoseconds for which the busiest SM works, at the rates of the architecture's record.
    pub work: Formula,
    /// Nanoseconds beside which nothing runs: launches, first loads and last stores.
    pub waiting: Formula,
}

impl Resources {
    pub fn nanoseconds(self, problem: &Problem, model: Model) -> Formula {
        let price = |term: usize| {
            let index = 4 * model as usize + term;
            let own = Formula::from(Input::Price(index as u32));
            own.equals(0) * prices(problem.arch).nth(index).unwrap_or(0) + own
        };
        let (memory, work) = (self.bytes / problem.bandwidth() * price(0), self.work * price(1));
        (memory.max(&work) + memory.min(work) * price(2) / 1000 + self.waiting * price(3)) / 1000
    }
}
