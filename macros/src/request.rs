//! What a `gemm!` asks for. The compiler is handed text, so this keeps each token's place in it.

use crate::tokens::{self, Failure, Result, cargo_folder, is};
use proc_macro::{Delimiter, Spacing, Span, TokenStream, TokenTree};
use std::path::{Path, PathBuf};

const MOST_INSTANCES: usize = 256;

pub struct Request {
    /// `pub struct`, with any attributes, and the name, where the call is an item.
    pub declared: Option<(String, String)>,
    pub source: Source,
    /// Each name with its knobs, for every combination of the lists in it. One is empty if there is none.
    pub specs: Vec<Printed>,
}

pub enum Source {
    File(PathBuf),
    Inline(Printed),
}

impl Request {
    pub fn parse(input: TokenStream) -> Result<Request> {
        let (tokens, folder) = (tokens::flatten(input), cargo_folder("CARGO_MANIFEST_DIR")?);
        let (declared, tokens) = split_declaration(&tokens)?;
        let (items, spec) = tokens.split_at(start_of_spec(tokens));
        let lone_use = match items {
            [] if spec.is_empty() => {
                return Err(Failure::new("name a kernel, as in `gemm!(linear<q4_k>)`"));
            }
            [] => Some("kernels.gemm".into()),
            [keyword, path, _] if is(keyword, "use") => tokens::string(path),
            _ => None,
        };
        let inline = || Source::Inline(Printed::new(items, &folder));
        let source = lone_use.map_or_else(inline, |path| Source::File(folder.join(path)));
        let specs = combinations(spec)?.iter().map(|spec| Printed::new(spec, &folder)).collect();
        Ok(Request { declared, source, specs })
    }
}

type Declared = Option<(String, String)>;

fn split_declaration(tokens: &[TokenTree]) -> Result<(Declared, &[TokenTree])> {
    let Some(at) = tokens.iter().position(|token| is(token, "struct")) else {
        return Ok((None, tokens));
    };
    match tokens.split_at(at + 1) {
        (head, [TokenTree::Ident(name), equals, rest @ ..]) if is(equals, "=") => {
            let head = TokenStream::from_iter(head.iter().cloned()).to_string();
            Ok((Some((head, name.to_string())), rest))
        }
        _ => Err(Failure("expected `struct Name =`".into(), tokens[at].span(), tokens[at].span())),
    }
}

/// `linear<[q4_k, q6_k]>` and `linear<W in [q4_k, q6_k]>` stand for two names. The list of a knob
/// such as `tile` is only its value.
fn combinations(spec: &[TokenTree]) -> Result<Vec<Vec<TokenTree>>> {
    let mut all = vec![Vec::new()];
    for (at, token) in spec.iter().enumerate() {
        let follows = |text| at > 0 && is(&spec[at - 1], text);
        let choices = match token {
            _ if is(token, "in") => vec![Vec::from_iter(tokens::parse("="))],
            TokenTree::Group(list)
                if list.delimiter() == Delimiter::Bracket
                    && ["<", ",", "in"].into_iter().any(follows) =>
            {
                let mut depth = 0;
                let ends_one = |token: &TokenTree| {
                    depth += i32::from(is(token, "<")) - i32::from(is(token, ">"));
                    depth == 0 && is(token, ",")
                };
                Vec::from_iter(
                    tokens::flatten(list.stream())
                        .split(ends_one)
                        .filter(|it| !it.is_empty())
                        .map(Vec::from),
                )
            }
            _ => vec![vec![token.clone()]],
        };
        if !(1..=MOST_INSTANCES).contains(&(all.len() * choices.len())) {
            let message = format!("a `gemm!` has from 1 to {MOST_INSTANCES} instances");
            return Err(Failure(message, token.span(), token.span()));
        }
        all = all
            .iter()
            .flat_map(|start: &Vec<_>| choices.iter().map(move |it| [&start[..], it].concat()))
            .collect();
    }
    Ok(all)
}

/// An item ends with `;` or `}`. What follows the last is a name, unless it is an unfinished item.
fn start_of_spec(tokens: &[TokenTree]) -> usize {
    let ends_item = |token: &TokenTree| match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        _ => is(token, ";"),
    };
    let start = tokens.iter().rposition(ends_item).map_or(0, |last| last + 1);
    match tokens.get(start + 1) {
        Some(second) if !matches!(second, TokenTree::Punct(_)) => tokens.len(),
        _ => start,
    }
}

/// Tokens as text.
#[derive(Default)]
pub struct Printed {
    pub text: String,
    /// Where each token starts.
    starts: Vec<(usize, Span)>,
}

impl Printed {
    fn new(tokens: &[TokenTree], folder: &Path) -> Printed {
        let mut printed = Printed::default();
        for (index, token) in tokens.iter().enumerate() {
            // The text is in no file, so a `use` gets the whole path.
            let is_used = index > 0 && is(&tokens[index - 1], "use");
            match is_used.then(|| tokens::string(token)).flatten() {
                Some(path) => printed.push(&format!("{:?} ", folder.join(path)), token.span()),
                None => printed.print(token.clone()),
            }
        }
        printed
    }

    /// With a stack of its own, so that the compiler's limit on nesting is what refuses a deep one.
    fn print(&mut self, token: TokenTree) {
        let mut pending = vec![Ok(token)];
        while let Some(next) = pending.pop() {
            match next {
                Err((closing, span)) => self.push(closing, span),
                Ok(TokenTree::Group(group)) => {
                    let (opening, closing) = match group.delimiter() {
                        Delimiter::Brace => ("{ ", "} "),
                        Delimiter::Bracket => ("[ ", "] "),
                        Delimiter::Parenthesis => ("( ", ") "),
                        Delimiter::None => ("", ""),
                    };
                    self.push(opening, group.span_open());
                    pending.push(Err((closing, group.span_close())));
                    pending.extend(Vec::from_iter(group.stream()).into_iter().rev().map(Ok));
                }
                Ok(TokenTree::Punct(punct)) if punct.spacing() == Spacing::Joint => {
                    self.push(&punct.to_string(), punct.span());
                }
                Ok(token) => self.push(&format!("{token} "), token.span()),
            }
        }
    }

    fn push(&mut self, text: &str, span: Span) {
        self.starts.push((self.text.len(), span));
        self.text += text;
    }

    /// An error about these bytes of the text.
    pub fn blame(&self, message: String, start: usize, end: usize) -> Failure {
        let span_at = |offset| {
            let token = self.starts.iter().rfind(|(start, _)| *start <= offset);
            token.map_or_else(Span::call_site, |(_, span)| *span)
        };
        Failure(message, span_at(start), span_at(end.saturating_sub(1).max(start)))
    }
}
