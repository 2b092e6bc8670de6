//! Formats and tables.

use super::ast::{Content, Definition, Entry, Field, Format, Layout, Name, Split, Table};
use super::cursor::Cursor;
use super::expr::{self, Number};
use super::items;
use crate::diagnostic::{Result, error};
use proc_macro2::Delimiter::{Brace, Bracket};

pub fn format(cursor: &mut Cursor, name: &Name) -> Result<Format> {
    let generics = items::generics(cursor)?;
    let definition = if cursor.eat('=') {
        let original = items::term(cursor, 0)?;
        cursor.expect(';')?;
        Definition::Alias(original)
    } else {
        Definition::Layout(cursor.group(Brace, "`{` or `=`", |body| layout(body, name))?)
    };
    Ok(Format { generics, definition })
}

fn layout(body: &mut Cursor, name: &Name) -> Result<Layout> {
    let (mut splits, mut buffers, mut lets) = (Vec::new(), Vec::new(), Vec::new());
    let mut value = None;
    while !body.is_empty() {
        let start = body.span();
        if body.eat_prefix("split") {
            splits.push(split(body)?);
        } else if body.eat_word("let") {
            lets.push(expr::binding(body)?);
        } else if body.punct_at(1, '=') {
            if !body.eat_word("value") {
                return Err(body.expected("`value`").help("name anything else with `let`"));
            }
            body.advance();
            if let Some((first, _)) = value.replace((start, expr::statement(body)?)) {
                return Err(error(start, "`value` is given twice").note(first, "first given here"));
            }
        } else {
            buffers.push(field(body)?);
        }
    }
    let Some((_, value)) = value else {
        let missing = error(name.span, format!("format `{}` has no `value`", name.text));
        return Err(missing.help("end it with the element's value, such as `value = d * q;`"));
    };
    Ok(Layout { splits, buffers, lets, value })
}

/// Parses what follows `split`.
pub fn split(cursor: &mut Cursor) -> Result<Split> {
    let axis = cursor.name("an axis")?;
    cursor.expect('=')?;
    let digits = cursor.list(Bracket, "digits in `[ ]`", |list| {
        let name = list.name("a digit's name")?;
        Ok((name, list.eat(':').then(|| expr::in_list(list)).transpose()?))
    })?;
    cursor.end_statement()?;
    Ok(Split { axis, digits })
}

/// Parses a field and the `,` or `;` after it, which a record may leave out.
fn field(cursor: &mut Cursor) -> Result<Field> {
    let name = cursor.name("a field's name")?;
    let mut dims = Vec::new();
    while cursor.at_group(Bracket) {
        dims.extend(cursor.list(Bracket, "`[`", expr::in_list)?);
    }
    let content = if cursor.eat(':') {
        Content::Number(cursor.name("an element type")?)
    } else if cursor.at_group(Brace) {
        Content::Record(cursor.group(Brace, "`{`", record)?)
    } else {
        let stray = cursor.expected("`:` and a type, or a record in `{ }`");
        return Err(stray.suggest(&name.text, ["split", "let"]));
    };
    let separated = cursor.eat(',') || cursor.eat(';') || cursor.is_empty();
    if !separated && matches!(content, Content::Number(_)) {
        let stray = cursor.expected("`,` or `;`");
        let axes_last = cursor.at_group(Bracket);
        return Err(if axes_last { stray.help("axes follow the name: `q[j]: u4`") } else { stray });
    }
    Ok(Field { name, dims, content })
}

fn record(cursor: &mut Cursor) -> Result<Vec<Field>> {
    let mut fields = vec![field(cursor)?];
    while !cursor.is_empty() {
        fields.push(field(cursor)?);
    }
    Ok(fields)
}

pub fn table(cursor: &mut Cursor) -> Result<Table> {
    let shape = cursor.list(Bracket, "the table's size in `[ ]`", expr::in_list)?;
    cursor.expect(':')?;
    let elem = cursor.name("an element type")?;
    cursor.expect('=')?;
    let entries = entry_list(cursor)?;
    cursor.expect(';')?;
    Ok(Table { shape, elem, entries })
}

fn entry_list(cursor: &mut Cursor) -> Result<Entry> {
    let mut open = cursor.span();
    open.end = open.end.min(open.start + 1);
    let entries = cursor.list(Bracket, "entries in `[ ]`", |list| {
        if list.at_group(Bracket) {
            return entry_list(list);
        }
        Ok(match items::signed_number(list, "a number")? {
            (Number::Int(value), span) => Entry::Number(value as f64, span),
            (Number::Float(value), span) => Entry::Number(value, span),
        })
    })?;
    Ok(Entry::List(entries, open))
}
