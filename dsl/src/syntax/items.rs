//! A file's items, and the parts that several kinds share.

use super::ast::{Argument, Body, File, Function, Generic, Item, Kind, Name, Term};
use super::cursor::Cursor;
use super::expr::{self, Number};
use super::{format, kernel};
use crate::diagnostic::{Result, error, over_limit};
use crate::limits;
use crate::model::Span;
use proc_macro2::{Delimiter, TokenTree};

pub fn file(cursor: &mut Cursor) -> Result<File> {
    let mut file = File::default();
    while !cursor.is_empty() {
        if cursor.eat_word("use") {
            file.uses.push(path(cursor)?);
        } else if !cursor.eat(';') {
            file.items.push(item(cursor)?);
        }
    }
    Ok(file)
}

fn item(cursor: &mut Cursor) -> Result<Item> {
    let (doc, start) = (cursor.doc(), cursor.span());
    let Some(kind) = Kind::ALL.into_iter().find(|kind| cursor.eat_word(kind.keyword())) else {
        let stray = cursor.expected("`format`, `table`, `fn`, `kernel`, `schedule` or `use`");
        return Err(
            stray.suggest(&cursor.name_at(0).unwrap_or_default(), Kind::ALL.map(Kind::keyword))
        );
    };
    let name = cursor.name("a name")?;
    let body = match kind {
        Kind::Format => Body::Format(format::format(cursor, &name)?),
        Kind::Table => Body::Table(format::table(cursor)?),
        Kind::Function => Body::Function(function(cursor)?),
        Kind::Kernel => Body::Kernel(kernel::kernel(cursor)?),
        Kind::Schedule => Body::Schedule(kernel::schedule(cursor)?),
    };
    Ok(Item { name, doc, span: cursor.since(start), body })
}

fn literal(cursor: &Cursor) -> Option<syn::Lit> {
    match cursor.peek(0) {
        Some(TokenTree::Literal(literal)) => Some(syn::Lit::new(literal.clone())),
        _ => None,
    }
}

fn path(cursor: &mut Cursor) -> Result<Name> {
    let Some(syn::Lit::Str(text)) = literal(cursor) else {
        return Err(cursor.expected("a path in quotes").help("write `use \"more.gemm\";`"));
    };
    let name = Name { text: text.value(), span: cursor.span() };
    cursor.advance();
    cursor.expect(';')?;
    Ok(name)
}

fn function(cursor: &mut Cursor) -> Result<Function> {
    let params = parameters(cursor, |list| {
        let name = list.name("a parameter's name")?;
        if list.punct_at(0, ':') {
            let typed = error(list.span(), "a function's parameters take no types");
            return Err(typed.help("they have those of each call's arguments"));
        }
        Ok(name)
    })?;
    Ok(Function { params, body: expr::body(cursor)? })
}

pub fn parameters<T>(cursor: &mut Cursor, item: fn(&mut Cursor) -> Result<T>) -> Result<Vec<T>> {
    let span = cursor.span();
    let params = cursor.list(Delimiter::Parenthesis, "parameters in `( )`", item)?;
    if params.len() > limits::PARAMETERS {
        return Err(over_limit(span, "parameters", limits::PARAMETERS));
    }
    Ok(params)
}

/// Parses a literal that may have a minus sign.
pub fn signed_number(cursor: &mut Cursor, what: &str) -> Result<(Number, Span)> {
    let start = cursor.span();
    let negative = cursor.eat('-');
    let literal = literal(cursor).ok_or_else(|| cursor.expected(what))?;
    cursor.advance();
    let span = if negative { cursor.since(start) } else { start };
    let number = match expr::number(&literal, span)? {
        Number::Int(value) if negative => Number::Int(-value),
        Number::Float(value) if negative => Number::Float(-value),
        number => number,
    };
    Ok((number, span))
}

pub fn generics(cursor: &mut Cursor) -> Result<Vec<Generic>> {
    cursor.angled(|cursor| {
        let name = cursor.name("a parameter's name")?;
        let defaults = if cursor.eat('=') {
            vec![term(cursor, 0)?]
        } else if cursor.eat_word("in") {
            cursor.list(Delimiter::Bracket, "a list in `[ ]`", |list| term(list, 0))?
        } else {
            Vec::new()
        };
        Ok(Generic { name, defaults })
    })
}

pub fn term(cursor: &mut Cursor, depth: usize) -> Result<Term> {
    if depth == limits::NESTING {
        return Err(over_limit(cursor.span(), "nested arguments", limits::NESTING));
    }
    if cursor.name_at(0).is_none() {
        return match signed_number(cursor, "a type, a format or an integer")? {
            (Number::Int(value), span) => Ok(Term::Int(value, span)),
            (Number::Float(_), span) => Err(error(span, "a parameter cannot be a float")),
        };
    }
    let name = cursor.name("a name")?;
    Ok(Term::Named(name, cursor.angled(|cursor| argument(cursor, depth + 1))?))
}

pub fn argument(cursor: &mut Cursor, depth: usize) -> Result<Argument> {
    let mut name = None;
    if cursor.punct_at(1, '=') {
        name = Some(cursor.name("a parameter's name")?);
        cursor.advance();
    }
    Ok(Argument { name, value: term(cursor, depth)? })
}
