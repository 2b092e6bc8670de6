//! When a captured launch may fetch its weights early, with no promise from the caller.
//!
//! A graph shows that nothing lies between two launches. If the first of such a chain waited for all
//! earlier work, only the chain's own results can still be in flight.

use gemmc_runtime::View;
use gemmc_runtime::cuda::LastNode;
use std::ops::Range;

/// Launches that follow each other in a graph.
pub struct Chain {
    pub last: LastNode,
    written: Vec<Range<u64>>,
}

impl Chain {
    /// The chain that ends in a launch which wrote `views`, after the `earlier` ones.
    pub fn new<'v>(
        earlier: Option<Chain>,
        last: LastNode,
        views: impl Iterator<Item = &'v View<'v>>,
    ) -> Chain {
        let mut written = earlier.map_or(Vec::new(), |it| it.written);
        written.extend(views.map(addresses));
        Chain { last, written }
    }

    pub fn writes(&self, view: &View) -> bool {
        let own = addresses(view);
        self.written.iter().any(|it| it.start < own.end && own.start < it.end)
    }
}

fn addresses(view: &View) -> Range<u64> {
    let region = view.region();
    region.offset..region.offset + region.bytes
}
