//! Syntax tree to model: names are resolved, parameters substituted and functions inlined.

mod arguments;
mod body;
mod builder;
mod cases;
mod digits;
mod dot;
mod format;
mod integer;
mod interval;
mod items;
mod kernel;
mod layout;
mod length;
mod names;
mod ranges;
mod schedule;
mod table;
mod tensor;

pub use items::Items;
pub use kernel::{instance, instances};

use crate::diagnostic::{Diagnostic, Result, error, over_limit};
use crate::limits;
use crate::model::Kernel;
use crate::syntax::ast::{Body, Item, Kind, Name};
use rustc_hash::FxHashSet;

/// Checks every item of the program's own, and returns the default instances.
pub fn program(items: &Items) -> std::result::Result<Vec<Kernel>, Vec<Diagnostic>> {
    let (mut kernels, mut errors) = (Vec::new(), Vec::<Diagnostic>::new());
    for item in items.all() {
        let Err(error) = check_item(items, item, &mut kernels) else { continue };
        // A mistake is met again by each item that uses the faulty one.
        if !errors.iter().any(|known| known.span == error.span) {
            errors.push(*error);
        }
        if errors.len() == limits::ERRORS || kernels.len() > limits::INSTANCES {
            break;
        }
    }
    if errors.is_empty() { Ok(kernels) } else { Err(errors) }
}

fn check_item(items: &Items, item: &Item, kernels: &mut Vec<Kernel>) -> Result<()> {
    match &item.body {
        Body::Table(table) => items.table(&item.name, table).map(drop),
        Body::Function(function) => names::function(items, function),
        Body::Format(format) => format::check_declaration(items, &item.name, format),
        Body::Schedule(_) => items.require(Kind::Kernel, &item.name).map(drop),
        Body::Kernel(kernel) => {
            kernels.extend(kernel::default_instances(items, item, kernel)?);
            if kernels.len() > limits::INSTANCES {
                return Err(over_limit(item.name.span, "default instances", limits::INSTANCES));
            }
            Ok(())
        }
    }
}

fn declared_twice(what: &str, first: &Name, second: &Name) -> Box<Diagnostic> {
    error(second.span, format!("{what} `{}` is declared twice", second.text))
        .note(first.span, "first declared here")
}

fn require_distinct<'a>(what: &str, names: impl Iterator<Item = &'a Name> + Clone) -> Result<()> {
    let mut seen = FxHashSet::default();
    let Some(second) = names.clone().find(|name| !seen.insert(&name.text)) else { return Ok(()) };
    let first = names.into_iter().find(|name| name.text == second.text).unwrap_or(second);
    Err(declared_twice(what, first, second))
}
