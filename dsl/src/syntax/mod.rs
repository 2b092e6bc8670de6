//! Text to syntax tree: `proc-macro2` finds the tokens, and `syn` parses the expressions.

pub mod ast;
mod cursor;
mod expr;
mod format;
mod items;
mod kernel;

use crate::diagnostic::{Result, error};
use crate::model::Span;
use crate::{limits, source};
use cursor::Cursor;
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Enough for `syn` to recurse once for each token of the longest expression, unoptimised.
const PARSER_STACK_BYTES: usize = 256 << 20;

pub fn parse_file(file: u32, text: &str) -> Result<ast::File> {
    parse(file, text, items::file)
}

pub fn parse_spec(text: &str) -> Result<ast::Spec> {
    parse(Span::SPEC, text, kernel::spec)
}

pub fn parse_term(text: &str) -> Result<ast::Term> {
    parse(Span::SPEC, text, |cursor| items::term(cursor, 0))
}

/// The tokens of a valid text, without its comments and without any list that follows `in`.
pub fn words(text: &str) -> Result<Vec<String>> {
    parse(Span::SPEC, text, |cursor| {
        let mut words = Vec::new();
        add_words(cursor, &mut words);
        Ok(words)
    })
}

fn add_words(cursor: &mut Cursor, words: &mut Vec<String>) {
    while let Some(token) = cursor.peek(0).cloned() {
        cursor.advance();
        let TokenTree::Group(group) = token else {
            words.push(token.to_string());
            continue;
        };
        let [open, close] = match group.delimiter() {
            Delimiter::Bracket if words.last().is_some_and(|word| word == "in") => continue,
            Delimiter::Bracket => ["[", "]"],
            Delimiter::Brace => ["{", "}"],
            _ => ["(", ")"],
        };
        words.push(open.into());
        add_words(&mut Cursor::new(group.stream(), Span::default(), 0), words);
        words.push(close.into());
    }
}

/// Parses on a thread of its own, which has a known stack, and whose end frees the copy that
/// `proc-macro2` keeps of every text.
fn parse<T: Send>(file: u32, text: &str, grammar: fn(&mut Cursor) -> Result<T>) -> Result<T> {
    let nowhere = Span { file, start: u32::MAX, end: u32::MAX };
    if text.len() > limits::SOURCE_BYTES {
        return Err(error(nowhere, source::too_large()));
    }
    // Inside a macro the default is the compiler's lexer, whose spans have no offsets.
    proc_macro2::fallback::force();
    let work = || {
        let tokens: TokenStream = text.parse().map_err(|cause| lex_error(file, text, &cause))?;
        let end = text.trim_end().len() as u32;
        Cursor::new(tokens, Span { file, start: end, end }, 0).whole(grammar)
    };
    std::thread::scope(|scope| {
        let parser = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        match parser.spawn_scoped(scope, work) {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(cause) => Err(error(nowhere, format!("cannot start the parser: {cause}"))),
        }
    })
}

fn lex_error(file: u32, text: &str, cause: &proc_macro2::LexError) -> Box<crate::Diagnostic> {
    let start = cause.span().byte_range().start;
    let rest = text.get(start..).unwrap_or_default();
    let first = rest.chars().next().unwrap_or(' ');
    let message = match first {
        '(' | '[' | '{' => format!("this `{first}` is never closed"),
        ')' | ']' | '}' => format!("this `{first}` does not match an open bracket"),
        '"' => "this string is never closed, or has a bad escape".into(),
        '/' => "this comment is never closed, or has a stray carriage return".into(),
        '0'..='9' => "this is not a number".into(),
        _ => format!("unexpected character `{}`", first.escape_debug()),
    };
    let end = (start + first.len_utf8()).min(text.len());
    error(Span { file, start: start as u32, end: end as u32 }, message)
}
