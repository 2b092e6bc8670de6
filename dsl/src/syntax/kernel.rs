//! Kernels, schedules and the names of instances.

use super::ast::{KNOBS, Kernel, Knob, Name, Param, Rule, Schedule, Spec, TensorType};
use super::cursor::{Cursor, is_group, is_punct};
use super::{expr, items};
use crate::diagnostic::{Result, error, listed};
use proc_macro2::Delimiter::{Brace, Bracket};

const SETTINGS: [&str; 2] = ["batch_invariant", "allow_slow"];

pub fn kernel(cursor: &mut Cursor) -> Result<Kernel> {
    let generics = items::generics(cursor)?;
    let params = items::parameters(cursor, param)?;
    if !(cursor.eat('-') && cursor.eat('>')) {
        return Err(cursor.expected("`->` and the result's type").help("such as `-> f16[M, N]`"));
    }
    Ok(Kernel { generics, params, result: tensor_type(cursor)?, body: expr::body(cursor)? })
}

fn param(cursor: &mut Cursor) -> Result<Param> {
    let is_const = cursor.eat_word("const");
    let name = cursor.name("a parameter's name")?;
    cursor.expect(':')?;
    Ok(Param { name, is_const, ty: tensor_type(cursor)? })
}

fn tensor_type(cursor: &mut Cursor) -> Result<TensorType> {
    let start = cursor.span();
    let repacked = cursor.eat_prefix("repacked").then_some(start);
    let storage = items::term(cursor, 0)?;
    let mut dims = Vec::new();
    if cursor.at_group(Bracket) {
        dims = cursor.list(Bracket, "`[`", |list| {
            list.name("a dimension's name").map_err(|stray| {
                stray.help("sizes arrive at launch; a schedule's `when` can fix one")
            })
        })?;
    }
    Ok(TensorType { repacked, storage, dims })
}

pub fn schedule(cursor: &mut Cursor) -> Result<Schedule> {
    cursor.group(Brace, "rules in `{ }`", |body| {
        let mut schedule = Schedule::default();
        while !body.is_empty() {
            if !body.punct_at(1, '=') {
                schedule.rules.push(rule(body)?);
                body.eat(';');
            } else if setting(body, &mut schedule)? {
                body.end_statement()?;
            } else {
                let stray = body.expected("a rule, `batch_invariant` or `allow_slow`");
                let stray = stray.help("knobs stand in a named rule: `all { split_k = 2; }`");
                return Err(stray.suggest(&body.name_at(0).unwrap_or_default(), SETTINGS));
            }
        }
        Ok(schedule)
    })
}

/// Parses a setting of the whole schedule, if one is next.
fn setting(cursor: &mut Cursor, schedule: &mut Schedule) -> Result<bool> {
    let start = cursor.span();
    let slots = [&mut schedule.batch_invariant, &mut schedule.allow_slow];
    let mut settings = SETTINGS.into_iter().zip(slots);
    let Some((name, slot)) = settings.find(|(name, _)| cursor.eat_word(name)) else {
        return Ok(false);
    };
    cursor.expect('=')?;
    let wanted = cursor.eat_word("true");
    if !wanted && !cursor.eat_word("false") {
        return Err(cursor.expected("`true` or `false`"));
    }
    match slot.replace(wanted) {
        Some(_) => Err(error(start, format!("`{name}` is given twice"))),
        None => Ok(true),
    }
}

fn rule(cursor: &mut Cursor) -> Result<Rule> {
    let name = cursor.name("a rule's name")?;
    if ["on", "when"].contains(&name.text.as_str()) && !cursor.at_group(Brace) {
        let nameless = error(name.span, "a rule starts with its name");
        return Err(nameless.help("such as `decode when M <= 8 { .. }`"));
    }
    let on = cursor.eat_word("on").then(|| cursor.name("a target or architecture")).transpose()?;
    let when = cursor.eat_word("when").then(|| expr::until(cursor, |token| is_group(token, Brace)));
    let when = when.transpose()?;
    let knobs = cursor.group(Brace, "`on`, `when` or knobs in `{ }`", |body| {
        let mut knobs = Vec::new();
        while !body.is_empty() {
            knobs.push(knob(body)?);
            if !body.eat(',') {
                body.end_statement()?;
            }
        }
        Ok(knobs)
    })?;
    Ok(Rule { name, on, when, knobs })
}

fn knob(cursor: &mut Cursor) -> Result<Knob> {
    let name = cursor.name("a knob")?;
    if SETTINGS.contains(&name.text.as_str()) {
        let misplaced = error(name.span, format!("`{}` binds the whole schedule", name.text));
        return Err(misplaced.help("move it out of the rule"));
    }
    if !KNOBS.contains(&name.text.as_str()) {
        let unknown = error(name.span, format!("there is no knob `{}`", name.text));
        return Err(unknown
            .help(format!("the knobs are {}", listed(KNOBS)))
            .suggest(&name.text, KNOBS));
    }
    cursor.expect('=')?;
    let mut alternatives = Vec::new();
    while alternatives.is_empty() || cursor.eat('|') {
        let start = cursor.span();
        let parts = if cursor.at_group(Bracket) {
            cursor.list(Bracket, "`[`", expr::in_list)?
        } else {
            vec![expr::until(cursor, |token| "|;,>".chars().any(|stop| is_punct(token, stop)))?]
        };
        alternatives.push((parts, cursor.since(start)));
    }
    Ok(Knob { name, alternatives })
}

pub fn spec(cursor: &mut Cursor) -> Result<Spec> {
    let name = cursor.name("a kernel's name")?;
    let (mut arguments, mut knobs, mut schedule) = (Vec::new(), Vec::new(), Schedule::default());
    cursor.angled(|cursor| {
        let is_knob = cursor.name_at(0).is_some_and(|word| KNOBS.contains(&word.as_str()));
        let is_list = cursor.peek(2).is_some_and(|token| is_group(token, Bracket));
        if cursor.punct_at(1, '=') && (is_knob || is_list) {
            knobs.push(knob(cursor)?);
        } else if !setting(cursor, &mut schedule)? {
            arguments.push(items::argument(cursor, 0)?);
        }
        Ok(())
    })?;
    if let Some(first) = knobs.first() {
        let name = Name { text: "custom".into(), span: first.name.span };
        schedule.rules.push(Rule { name, on: None, when: None, knobs });
    }
    Ok(Spec { name, arguments, schedule })
}
