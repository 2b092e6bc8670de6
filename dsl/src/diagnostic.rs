//! Errors, and their rendering in rustc's style.

use crate::model::Span;
use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use std::fmt;

pub(crate) type Result<T> = std::result::Result<T, Box<Diagnostic>>;

/// One mistake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub message: String,
    pub span: Span,
    /// Other places that bear on it.
    pub notes: Vec<(Span, String)>,
    /// What to do about it.
    pub help: Option<String>,
}

/// One or more mistakes. It displays as rustc would print them, source lines included.
#[derive(Clone, PartialEq, Eq)]
pub struct Diagnostics {
    errors: Vec<Diagnostic>,
    places: Vec<Option<(String, usize, usize)>>,
    rendered: String,
}

pub(crate) fn error(span: Span, message: impl Into<String>) -> Box<Diagnostic> {
    Box::new(Diagnostic { message: message.into(), span, notes: Vec::new(), help: None })
}

pub(crate) fn over_limit(span: Span, what: &str, limit: impl fmt::Display) -> Box<Diagnostic> {
    error(span, format!("too many {what}: the limit is {limit}"))
}

/// "1 entry", "2 entries".
pub(crate) fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// "`a`, `b`, `c`".
pub(crate) fn listed<T: fmt::Display>(names: impl IntoIterator<Item = T>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

impl Diagnostic {
    pub(crate) fn help(mut self: Box<Self>, help: impl Into<String>) -> Box<Self> {
        self.help = Some(help.into());
        self
    }

    pub(crate) fn note(mut self: Box<Self>, span: Span, note: impl Into<String>) -> Box<Self> {
        self.notes.push((span, note.into()));
        self
    }

    /// Replaces the help by the candidate that `written` most likely misspells, if there is one.
    pub(crate) fn suggest<T: AsRef<str>>(
        self: Box<Self>,
        written: &str,
        candidates: impl IntoIterator<Item = T>,
    ) -> Box<Self> {
        let length = written.chars().count();
        if length > 64 {
            return self;
        }
        let lower = written.to_lowercase();
        let scored = candidates.into_iter().map(|candidate| {
            let candidate = candidate.as_ref();
            let start: String = candidate.chars().take(128).collect();
            (strsim::osa_distance(&lower, &start.to_lowercase()), candidate.to_owned())
        });
        let near =
            scored.filter(|(distance, name)| *distance <= (length + 1) / 3 && name != written);
        match near.min_by_key(|(distance, _)| *distance) {
            Some((_, name)) => self.help(format!("did you mean `{name}`?")),
            None => self,
        }
    }

    fn render<'a>(&'a self, source: &impl Fn(u32) -> Option<(&'a str, &'a str)>) -> String {
        let snippet = |span: Span, kind: AnnotationKind| {
            let (name, text) = source(span.file)?;
            let range = span.start as usize..span.end as usize;
            text.get(range.clone())?;
            Some(Snippet::source(text).path(name).annotation(kind.span(range)))
        };
        let first = Group::with_title(Level::ERROR.primary_title(&self.message))
            .elements(snippet(self.span, AnnotationKind::Primary))
            .elements(self.help.iter().map(|help| Level::HELP.message(help)));
        let notes = self.notes.iter().map(|(span, note)| {
            Group::with_title(Level::NOTE.secondary_title(note))
                .elements(snippet(*span, AnnotationKind::Context))
        });
        Renderer::plain().render(&[first].into_iter().chain(notes).collect::<Vec<_>>())
    }
}

impl Diagnostics {
    /// `source` gives a file's name and text.
    pub(crate) fn new<'a>(
        errors: &'a [Diagnostic],
        source: impl Fn(u32) -> Option<(&'a str, &'a str)>,
    ) -> Diagnostics {
        let rendered: Vec<_> = errors.iter().map(|error| error.render(&source)).collect();
        let place = |error: &Diagnostic| {
            let (name, text) = source(error.span.file)?;
            let mut lines = text.get(..error.span.start as usize)?.split('\n');
            let column = lines.next_back()?.chars().count() + 1;
            Some((name.into(), lines.count() + 1, column))
        };
        let places = errors.iter().map(place).collect();
        Diagnostics { errors: errors.to_vec(), places, rendered: rendered.join("\n\n") }
    }

    /// The file, line and column at which each error starts, where it has a place.
    pub fn places(&self) -> &[Option<(String, usize, usize)>] {
        &self.places
    }

    /// At least one.
    pub fn errors(&self) -> &[Diagnostic] {
        &self.errors
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rendered)
    }
}

/// As `Display`, so that `unwrap` and `main` print something readable.
impl fmt::Debug for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl std::error::Error for Diagnostics {}
