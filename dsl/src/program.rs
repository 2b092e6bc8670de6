//! A checked program: the crate's way in.

use crate::check::{self, Items};
use crate::diagnostic::{Diagnostic, Diagnostics, Result, error, over_limit};
use crate::model::{Format, Kernel, Span};
use crate::source::{Disk, Loader, Source};
use crate::syntax::{self, ast, ast::Kind};
use crate::{limits, standard};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

/// A file, those it uses, and the standard items.
pub struct Program {
    sources: Vec<Source>,
    items: Items,
    defaults: Vec<Kernel>,
}

type Checked<T> = std::result::Result<T, Diagnostics>;

impl Program {
    /// Parses and checks `text`. Errors call it `name`, and `use` starts from that path's folder.
    pub fn parse(name: &str, text: &str, loader: &mut impl Loader) -> Checked<Program> {
        let mut sources = vec![Source::new(name, text)];
        let checked = load(&mut sources, loader)
            .map_err(|error| vec![*error])
            .and_then(Items::new)
            .and_then(|items| Ok((check::program(&items)?, items)));
        match checked {
            Ok((defaults, items)) => Ok(Program { sources, items, defaults }),
            Err(errors) => Err(render(&sources, None, &errors)),
        }
    }

    /// Reads, parses and checks a file.
    pub fn open(path: &Path) -> Checked<Program> {
        let text = Disk.read(path).map_err(|cause| {
            render(&[], None, &[*error(Span::default(), unreadable(path, &cause))])
        })?;
        Program::parse(&path.to_string_lossy(), &text, &mut Disk)
    }

    /// Parses and checks text that is in no file, and so can `use` none.
    pub fn from_text(text: &str) -> Checked<Program> {
        let mut nothing = |_: &Path| Err(std::io::Error::other("this text is not in a folder"));
        Program::parse("<text>", text, &mut nothing)
    }

    /// Every file that was read, indexed by [`Span::file`].
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// The instances that the kernels list, in the order written.
    pub fn default_instances(&self) -> &[Kernel] {
        &self.defaults
    }

    /// The instance that `spec` names, such as `linear<q4_k>`. Knobs, as in
    /// `linear<q4_k, split_k = 4>`, replace the file's rules with one named `custom`.
    pub fn instance(&self, spec: &str) -> Checked<Kernel> {
        self.with_spec(spec, || check::instance(&self.items, &syntax::parse_spec(spec)?))
    }

    /// Like [`instance`](Self::instance), but a parameter that `spec` leaves out takes each of its
    /// listed values, so `linear` names all of that kernel's default instances.
    pub fn instances(&self, spec: &str) -> Checked<Vec<Kernel>> {
        self.with_spec(spec, || check::instances(&self.items, &syntax::parse_spec(spec)?))
    }

    /// The format that `spec` names, such as `awq<64>`.
    pub fn format(&self, spec: &str) -> Checked<Arc<Format>> {
        self.with_spec(spec, || self.items.format(&syntax::parse_term(spec)?))
    }

    /// The names of the program's own formats.
    pub fn format_names(&self) -> impl Iterator<Item = &str> {
        self.items.all().filter(|item| item.kind() == Kind::Format).map(|item| &*item.name.text)
    }

    /// The names of the program's kernels.
    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.items.all().filter(|item| item.kind() == Kind::Kernel).map(|item| &*item.name.text)
    }

    /// Each parameter of the format called `name`, with its default if that is a number or a name.
    pub fn format_parameters(&self, name: &str) -> Vec<(&str, Option<String>)> {
        let found = self.items.find(Kind::Format, name, Span::SPEC);
        let Ok(Some(ast::Item { body: ast::Body::Format(format), .. })) = found else {
            return Vec::new();
        };
        let text = |term: &ast::Term| match term {
            ast::Term::Int(value, _) => value.to_string(),
            ast::Term::Named(name, _) => name.text.clone(),
        };
        let generics = format.generics.iter();
        generics.map(|it| (&*it.name.text, it.defaults.first().map(text))).collect()
    }

    /// What the user wrote of the instance called `name`: the tokens of that name, and of each of
    /// the program's items that it leads to. Spacing, comments, other instances and the text of
    /// standard items are left out. Tuning files store its hash, so its form must never change.
    pub fn source_of(&self, name: &str) -> String {
        let words = |text: &str| syntax::words(text).unwrap_or_default();
        let (mut pending, mut texts) = (words(name), BTreeMap::new());
        let instance = pending.join(" ");
        let kernel = pending.first().cloned();
        while let Some(word) = pending.pop() {
            let is_meant = |kind: &Kind| {
                !matches!(kind, Kind::Kernel | Kind::Schedule) || Some(&word) == kernel.as_ref()
            };
            let kinds = Kind::ALL.into_iter().filter(is_meant);
            for item in kinds.filter_map(|kind| self.items.anywhere(kind, &word)) {
                texts.entry((item.kind().keyword(), &item.name.text)).or_insert_with(|| {
                    let Span { file, start, end } = item.span;
                    let own =
                        words(&self.sources[file as usize].text[start as usize..end as usize]);
                    pending.extend(own.iter().cloned());
                    without_allow_slow(own.join(" "))
                });
            }
        }
        Vec::from_iter([instance].into_iter().chain(texts.into_values().flatten())).join("\n")
    }

    /// The names of the formats that are built in.
    pub fn standard_format_names() -> impl Iterator<Item = &'static str> {
        standard::names(Kind::Format)
    }

    /// The `///` comments of the format called `name`.
    pub fn format_doc(&self, name: &str) -> Option<&str> {
        Some(&self.items.find(Kind::Format, name, Span::SPEC).ok()??.doc)
    }

    /// An error of the compiler's, rendered like the checker's own.
    pub fn error_at(&self, span: Span, message: &str, help: Option<&str>) -> Diagnostics {
        let error = Diagnostic { help: help.map(Into::into), ..*error(span, message) };
        render(&self.sources, None, &[error])
    }

    fn with_spec<T>(&self, spec: &str, check: impl FnOnce() -> Result<T>) -> Checked<T> {
        check().map_err(|error| render(&self.sources, Some(spec), &[*error]))
    }
}

/// The setting changes no code, so adding it must not cost a kernel its tuning. It is `None` for a
/// schedule that holds nothing else.
fn without_allow_slow(item: String) -> Option<String> {
    let setting = " allow_slow = true";
    let Some((head, rest)) = item.split_once(setting).filter(|_| item.starts_with("schedule "))
    else {
        return Some(item);
    };
    let rest = rest.strip_prefix(" ;").unwrap_or(rest);
    (!head.ends_with('{') || rest != " }").then(|| format!("{head}{rest}"))
}

fn render(sources: &[Source], spec: Option<&str>, errors: &[Diagnostic]) -> Diagnostics {
    Diagnostics::new(errors, |file| match sources.get(file as usize) {
        Some(source) => Some((&source.name, &source.text)),
        None if file == Span::SPEC => Some(("<name>", spec?)),
        None => standard::source(file),
    })
}

fn unreadable(path: &Path, cause: &std::io::Error) -> String {
    format!("cannot read `{}`: {cause}", path.display())
}

/// Parses the first source and appends those that it uses, each once. Returns each file with the
/// numbers of those that it names.
fn load(
    sources: &mut Vec<Source>,
    loader: &mut impl Loader,
) -> Result<Vec<(ast::File, Vec<usize>)>> {
    let mut identities = vec![loader.identity(Path::new(&sources[0].name))];
    let mut files = Vec::new();
    while let Some(source) = sources.get(files.len()) {
        let file = syntax::parse_file(files.len() as u32, &source.text)?;
        let folder = Path::new(&source.name).parent().unwrap_or(Path::new("")).to_owned();
        let mut used = Vec::new();
        for name in &file.uses {
            let path = folder.join(&name.text);
            let identity = loader.identity(&path);
            let known = identities.iter().position(|known| *known == identity);
            used.push(known.unwrap_or(sources.len()));
            if known.is_none() {
                if sources.len() == limits::FILES {
                    return Err(over_limit(name.span, "files", limits::FILES));
                }
                let text =
                    loader.read(&path).map_err(|e| error(name.span, unreadable(&path, &e)))?;
                sources.push(Source::new(&path.to_string_lossy(), &text));
                identities.push(identity);
            }
        }
        files.push((file, used));
    }
    Ok(files)
}
