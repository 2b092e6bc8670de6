//! Rules, and the variants that their alternatives give.

use super::arguments::Args;
use super::body::{self, Checker, Dimensions};
use super::builder::Numbers;
use super::{Items, require_distinct};
use crate::diagnostic::{Result, error, listed, over_limit};
use crate::limits;
use crate::model::{Knobs, Rule, Schedule, Span, Unit};
use crate::syntax::ast::{self, Expr, ExprKind};

const UNITS: [(&str, Unit); 3] =
    [("fma", Unit::Fma), ("dot4", Unit::Dot4), ("matrix", Unit::Matrix)];

/// What `custom` says replaces what is `declared`.
pub fn check(
    items: &Items,
    args: &Args,
    dims: &[String],
    declared: &ast::Schedule,
    custom: &ast::Schedule,
) -> Result<Schedule> {
    let written = if custom.rules.is_empty() { &declared.rules } else { &custom.rules };
    require_distinct("rule", written.iter().map(|rule| &rule.name))?;
    let (mut rules, mut room) = (Vec::new(), limits::VARIANTS);
    for ast::Rule { name, on, when, knobs } in written {
        let when = when.as_ref().map(|expr| {
            let mut body = Checker::new(items, args, Dimensions(dims), Numbers::Integers);
            let root = body.node(expr)?;
            body.graph.require_bool(root, expr.span).map(|root| body.graph.finish(root).0)
        });
        require_distinct("knob", knobs.iter().map(|knob| &knob.name))?;
        let count =
            knobs.iter().fold(1usize, |count, knob| count.saturating_mul(knob.alternatives.len()));
        room = room
            .checked_sub(count)
            .ok_or_else(|| over_limit(name.span, "variants in one schedule", limits::VARIANTS))?;
        let variants =
            variants(knobs, &|expr, least| body::constant(items, args, dims, expr, least))?;
        let on = on.as_ref().map(|target| (target.text.clone(), target.span));
        rules.push(Rule {
            name: name.text.clone(),
            span: name.span,
            on,
            when: when.transpose()?,
            variants,
        });
    }
    let batch_invariant = custom.batch_invariant.or(declared.batch_invariant).unwrap_or(false);
    let allow_slow = custom.allow_slow.or(declared.allow_slow).unwrap_or(false);
    Ok(Schedule { rules, batch_invariant, allow_slow })
}

/// Evaluates a constant that has a least value.
type Constant<'a> = &'a dyn Fn(&Expr, u32) -> Result<u32>;

fn variants(knobs: &[ast::Knob], constant: Constant) -> Result<Vec<Knobs>> {
    let mut variants = vec![Knobs::default()];
    for ast::Knob { name, alternatives } in knobs {
        let mut extended = Vec::new();
        for earlier in variants {
            for (parts, span) in alternatives {
                let variant = set(earlier, &name.text, parts, *span, constant)?;
                if !extended.contains(&variant) {
                    extended.push(variant);
                }
            }
        }
        variants = extended;
    }
    Ok(variants)
}

fn set(
    mut knobs: Knobs,
    name: &str,
    parts: &[Expr],
    span: Span,
    constant: Constant,
) -> Result<Knobs> {
    match (name, parts) {
        ("tile", [m, n, k]) => {
            knobs.tile = Some([constant(m, 1)?, constant(n, 1)?, constant(k, 1)?])
        }
        ("tile", _) => return Err(error(span, "a tile has three sizes").help("write `[m, n, k]`")),
        ("split_k", [count]) => knobs.split_k = Some(constant(count, 1)?),
        ("warps", [count]) => knobs.warps = Some(constant(count, 1)?),
        ("stages", [count]) => knobs.stages = Some(constant(count, 0)?),
        ("cluster", [count]) => knobs.cluster = Some(constant(count, 1)?),
        ("unit", [word]) => knobs.unit = Some(unit(word)?),
        _ => {
            return Err(error(span, format!("`{name}` takes one value"))
                .help("separate alternatives with `|`"));
        }
    }
    Ok(knobs)
}

fn unit(word: &Expr) -> Result<Unit> {
    let written = if let ExprKind::Name(name) = &word.kind { name } else { "" };
    let names = UNITS.map(|(name, _)| name);
    let found = UNITS.iter().find(|(name, _)| *name == written).map(|&(_, unit)| unit);
    found.ok_or_else(|| {
        error(word.span, format!("a unit is one of {}", listed(names))).suggest(written, names)
    })
}
