//! The kernel. Each team takes a row, or each thread a run where there is nothing to share.

use super::Design;
use crate::layer::elements;
use crate::lower::Step;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::tile::graph::domain::Domain;
use crate::tile::graph::reduce::Team;
use crate::tile::graph::work::GraphWork;
use crate::tile::thread::{block_index, sync_block, thread_index};
use gemmc_bundle::Check;

pub(super) fn lower(problem: &Problem, domain: &Domain, design: Design) -> (Step, Vec<Check>) {
    let (launch, Design { threads, team, run }) = (&Launch::new(problem, design.threads), design);
    let (b, work) = (&launch.b, GraphWork::new(launch, domain.clone(), run, None));
    let (coordinates, row_run) =
        (&work.context.coordinates, if domain.has_teams { 1 } else { domain.written_run(run) });
    let count = elements(coordinates.dims, &domain.rows) / row_run;
    let number = b.add(b.mul(block_index(b), threads / team), b.div(thread_index(b), team));
    let exists = b.lt(number, launch.word(&count));
    let number = b.select(exists, number, 0);
    let places = coordinates.run(&coordinates.origin(), &domain.rows, number, row_run);
    launch.release_next();
    let wait = || launch.wait_for_previous();
    if domain.has_teams {
        work.row(&Team::new(b, team, &|| sync_block(b)), (&places[0], exists), wait);
    } else {
        wait();
        b.when(exists, || work.elements(&places));
    }
    (launch.clone().finish(count.ceil_div(threads / team)), work.needs())
}
