//! Kernels, schedules and the names of instances.

use super::ast::{
    Expr, KNOBS, Kernel, Knob, Name, Param, Rule, Schedule, Spec, Statement, TensorType,
};
use super::cursor::{Cursor, is_group, is_punct};
use super::{expr, format, items};
use crate::diagnostic::{Result, error, listed};
use proc_macro2::Delimiter::{Brace, Bracket, Parenthesis};

const SETTINGS: [&str; 2] = ["batch_invariant", "allow_slow"];

pub fn kernel(cursor: &mut Cursor) -> Result<Kernel> {
    let generics = items::generics(cursor)?;
    let params = items::parameters(cursor, param)?;
    let only_stores = cursor.at_group(Brace) && params.iter().any(|param| param.is_mut);
    let results = if only_stores { Vec::new() } else { results(cursor)? };
    let (statements, values) = cursor.group(Brace, "a body in `{ }`", |body| {
        let mut statements = Vec::new();
        while let Some(statement) = statement(body)? {
            statements.push(statement);
        }
        Ok((statements, values(body, results.len())?))
    })?;
    Ok(Kernel { generics, params, results, statements, values })
}

fn param(cursor: &mut Cursor) -> Result<Param> {
    let (start, is_const) = (cursor.span(), cursor.eat_word("const"));
    let is_mut = cursor.eat_prefix("mut");
    if is_mut && (is_const || cursor.eat_prefix("const")) {
        return Err(error(cursor.since(start), "a parameter cannot be both `const` and `mut`"));
    }
    let name = cursor.name("a parameter's name")?;
    cursor.expect(':')?;
    Ok(Param { name, is_const, is_mut, ty: tensor_type(cursor)? })
}

fn results(cursor: &mut Cursor) -> Result<Vec<(Option<Name>, TensorType)>> {
    if !(cursor.eat('-') && cursor.eat('>')) {
        return Err(cursor
            .expected("`->` and the result's type")
            .help("such as `-> f16[M, N]`; only a kernel with a `mut` parameter needs none"));
    }
    if !cursor.at_group(Parenthesis) {
        return Ok(vec![(None, tensor_type(cursor)?)]);
    }
    items::parameters(cursor, |list| {
        if !list.punct_at(1, ':') {
            let nameless = error(list.span(), "each of several results has a name");
            return Err(nameless.help("such as `-> (a: f16[M, N], b: f32[M])`"));
        }
        let name = list.name("a result's name")?;
        list.advance();
        Ok((Some(name), tensor_type(list)?))
    })
}

fn statement(body: &mut Cursor) -> Result<Option<Statement>> {
    let is_indexed = body.peek(1).is_some_and(|token| is_group(token, Bracket));
    Ok(Some(if body.eat_word("let") {
        Statement::Let(expr::binding(body)?)
    } else if body.punct_at(2, '=') && body.eat_prefix("split") {
        Statement::Split(format::split(body)?)
    } else if is_indexed && body.punct_at(2, '=') && !body.punct_at(3, '=') {
        let target = body.name("a `mut` parameter")?;
        let index = body.group(Bracket, "`[`", |index| expr::until(index, |_| false))?;
        body.advance();
        Statement::Store { target, index, value: expr::statement(body)? }
    } else {
        return Ok(None);
    }))
}

fn values(body: &mut Cursor, count: usize) -> Result<Vec<Expr>> {
    let (start, is_tuple) = (body.span(), body.at_group(Parenthesis) && body.peek(1).is_none());
    let values = match count {
        0 if body.is_empty() => Vec::new(),
        0 => {
            let stray = error(start, "this kernel has no result, so it ends with its last store");
            return Err(stray.help("write `t[ids] = value;`, or give the result's type after `->`"));
        }
        2.. if is_tuple => body.list(Parenthesis, "`(`", expr::in_list)?,
        _ => vec![expr::until(body, |token| is_punct(token, ';'))?],
    };
    if !body.is_empty() {
        return Err(expr::no_result(body.span()));
    }
    if values.len() != count {
        let message = format!("expected {count} results, found {}", values.len());
        return Err(error(body.since(start), message).help("end with a tuple, such as `(a, b)`"));
    }
    Ok(values)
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
