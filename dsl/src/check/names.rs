//! Resolves names where types are not known yet: in functions, and in items with no default instance.

use super::body::{BUILTINS, Builtin};
use super::{Items, require_distinct};
use crate::diagnostic::{Diagnostic, Result, counted, error, over_limit};
use crate::limits;
use crate::model::Span;
use crate::syntax::ast::{
    Body, Expr, ExprKind, Function, Item, Kernel, Kind, Let, Name, Statement,
};
use gemmc_element::Elem;

pub enum Callee<'a> {
    Declared(&'a Name, &'a Function),
    Builtin(Builtin),
}

/// What a call with `given` arguments calls.
pub fn callee<'a>(items: &'a Items, name: &Name, given: usize, call: Span) -> Result<Callee<'a>> {
    let (callee, takes) = match items.find(Kind::Function, &name.text, name.span.file)? {
        Some(Item { name, body: Body::Function(function), .. }) => {
            (Callee::Declared(name, function), function.params.len())
        }
        _ => match BUILTINS.iter().find(|builtin| builtin.0 == name.text) {
            Some(&(_, builtin, takes)) => (Callee::Builtin(builtin), takes),
            None => {
                let builtins = BUILTINS.iter().map(|builtin| builtin.0.into()).collect();
                return Err(items.unknown(Kind::Function, "function", name, builtins));
            }
        },
    };
    let may_add_one = matches!(callee, Callee::Builtin(Builtin::Dot | Builtin::Quantize));
    if given != takes && !(may_add_one && given == takes + 1) {
        let takes = counted(takes, "argument", "arguments");
        return Err(error(call, format!("`{}` takes {takes}, not {given}", name.text)));
    }
    Ok(callee)
}

pub fn unknown_value(items: &Items, name: &str, span: Span, known: Vec<String>) -> Box<Diagnostic> {
    items.unknown(Kind::Table, "the name", &Name { text: name.into(), span }, known)
}

pub fn function(items: &Items, function: &Function) -> Result<()> {
    require_distinct("parameter", function.params.iter())?;
    let mut known = function.params.iter().map(|param| param.text.as_str()).collect();
    resolve(items, &mut known, &[], &function.body)
}

pub fn kernel(items: &Items, kernel: &Kernel) -> Result<()> {
    let generics = kernel.generics.iter().map(|generic| &generic.name);
    let params = kernel.params.iter().flat_map(|it| it.ty.dims.iter().chain([&it.name]));
    let splits = kernel.splits().flat_map(|it| it.digits.iter().map(|it| &it.0).chain([&it.axis]));
    let mut known = generics.chain(params).chain(splits).map(|name| &*name.text).collect();
    for statement in kernel.statements.iter().take(limits::OPERATIONS) {
        match statement {
            Statement::Split(_) => {}
            Statement::Let(Let { name, value }) => {
                resolve(items, &mut known, &[], value)?;
                known.push(&name.text);
            }
            Statement::Store { index, value, .. } => {
                [index, value].into_iter().try_for_each(|it| resolve(items, &mut known, &[], it))?
            }
        }
    }
    kernel.values.iter().try_for_each(|value| resolve(items, &mut known, &[], value))
}

/// Checks that each name in `lets` and `expr` means something, given the `known` ones.
pub fn resolve<'a>(
    items: &Items,
    known: &mut Vec<&'a str>,
    lets: &'a [Let],
    expr: &'a Expr,
) -> Result<()> {
    let outer = known.len();
    for Let { name, value } in lets {
        if known.len() - outer == limits::OPERATIONS {
            return Err(over_limit(name.span, "`let`s in one body", limits::OPERATIONS));
        }
        resolve(items, known, &[], value)?;
        known.push(&name.text);
    }
    let operands: &[Expr] = match &expr.kind {
        ExprKind::Bool(_) | ExprKind::Int(_) | ExprKind::Float(_) => &[],
        ExprKind::Name(name) => {
            let found = known.contains(&name.as_str())
                || items.find(Kind::Table, name, expr.span.file)?.is_some()
                || Elem::from_name(name).is_some();
            if !found {
                let known = known.iter().map(|&name| name.into()).collect();
                return Err(unknown_value(items, name, expr.span, known));
            }
            &[]
        }
        ExprKind::Unary(_, a) | ExprKind::Cast(a, _) | ExprKind::FromBits(_, a) => {
            std::slice::from_ref(a)
        }
        ExprKind::Binary(_, both) | ExprKind::Logical(_, both) | ExprKind::Index(both, _) => {
            &both[..]
        }
        ExprKind::If(parts) => &parts[..],
        ExprKind::Call(name, arguments) => {
            callee(items, name, arguments.len(), expr.span)?;
            arguments
        }
        ExprKind::Block(lets, result) => {
            resolve(items, known, lets, result)?;
            &[]
        }
    };
    operands.iter().try_for_each(|operand| resolve(items, known, &[], operand))?;
    known.truncate(outer);
    Ok(())
}
