//! What stands in angle brackets: integers, element types and formats.

use super::Items;
use crate::diagnostic::{Result, counted, error, listed};
use crate::limits;
use crate::model::Format;
use crate::syntax::ast::{Argument, Body, Generic, Item, Kind, Name, Term};
use gemmc_element::Elem;
use std::fmt;
use std::sync::Arc;

/// The types worth suggesting.
pub const COMMON_TYPES: [&str; 16] = [
    "f32", "f16", "bf16", "e4m3", "e5m2", "e2m1", "e2m3", "e3m2", "e8m0", "i8", "u8", "u4", "i4",
    "u16", "i32", "u32",
];

#[derive(Clone, Debug)]
pub enum Arg {
    Int(i64),
    /// `N` or `K` of the matrix, given to a format.
    Extent(&'static str),
    Elem(Elem),
    Format(Arc<Format>),
}

impl Arg {
    pub fn describe(&self) -> &'static str {
        match self {
            Arg::Int(_) | Arg::Extent(_) => "an integer",
            Arg::Elem(_) => "an element type",
            Arg::Format(_) => "a format",
        }
    }
}

impl fmt::Display for Arg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Arg::Int(value) => value.fmt(f),
            Arg::Extent(name) => name.fmt(f),
            Arg::Elem(elem) => elem.fmt(f),
            Arg::Format(format) => format.name.fmt(f),
        }
    }
}

/// Each parameter's name and value, in the order declared.
#[derive(Clone, Debug, Default)]
pub struct Args(pub Vec<(String, Arg)>);

impl Args {
    pub fn get(&self, name: &str) -> Option<&Arg> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, arg)| arg)
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(name, _)| name.clone())
    }

    /// The element type that `name` means, itself or as a parameter.
    pub fn elem(&self, name: &Name) -> Result<Elem> {
        let Name { text, span } = name;
        match self.get(text) {
            Some(Arg::Elem(elem)) => Ok(*elem),
            Some(other) => Err(error(*span, format!("`{text}` is `{other}`, not an element type"))),
            None => Elem::from_name(text).ok_or_else(|| {
                let known = "the types are `u1`..`u32`, `i2`..`i32`, ".to_owned()
                    + &listed(&COMMON_TYPES[..9]);
                let unknown =
                    error(*span, format!("cannot find element type `{text}`")).help(known);
                let is_width = text.get(1..).is_some_and(|width| width.parse::<u32>().is_ok());
                if is_width {
                    unknown
                } else {
                    unknown.suggest(text, self.names().chain(COMMON_TYPES.map(Into::into)))
                }
            }),
        }
    }

    /// Like [`elem`](Self::elem), for a type that memory holds.
    pub fn stored_elem(&self, name: &Name) -> Result<Elem> {
        match self.elem(name)? {
            Elem::TF32 => Err(error(name.span, "`tf32` is only for casts").help("store `f32`")),
            elem => Ok(elem),
        }
    }

    /// `linear<q4_k, 32>`.
    pub fn kernel_name(&self, name: &Name) -> String {
        with_arguments(name, self.0.iter().map(|(_, arg)| arg.to_string()).collect())
    }

    /// Leaves out the defaults, and names the arguments that follow one.
    pub fn format_name(&self, items: &Items, name: &Name, generics: &[Generic]) -> String {
        let mut written = Vec::new();
        for (position, (generic, (name, arg))) in generics.iter().zip(&self.0).enumerate() {
            let default = generic.defaults.first().and_then(|term| scalar(items, term, self).ok());
            if default.is_none_or(|default| default.to_string() != arg.to_string()) {
                let in_place = written.len() == position;
                written.push(if in_place { arg.to_string() } else { format!("{name} = {arg}") });
            }
        }
        with_arguments(name, written)
    }
}

fn with_arguments(name: &Name, written: Vec<String>) -> String {
    if written.is_empty() {
        name.text.clone()
    } else {
        format!("{}<{}>", name.text, written.join(", "))
    }
}

/// `depth` counts the formats whose declarations led here.
pub fn evaluate(items: &Items, term: &Term, scope: &Args, depth: usize) -> Result<Arg> {
    let Term::Named(name, arguments) = term else { return scalar(items, term, scope) };
    if scope.get(&name.text).is_some() || Elem::from_name(&name.text).is_some() {
        return plain(name, arguments, scope);
    }
    let Some(Item { name: declared, body: Body::Format(format), .. }) =
        items.find(Kind::Format, &name.text, name.span.file)?
    else {
        let others = scope.names().chain(COMMON_TYPES.map(Into::into)).collect();
        return Err(items.unknown(Kind::Format, "format or type", name, others));
    };
    if depth == limits::NESTING {
        return Err(error(name.span, format!("format `{}` is defined by itself", name.text)));
    }
    let mut args = Args::default();
    for (generic, given) in
        format.generics.iter().zip(assign(name, &format.generics, arguments, &[])?)
    {
        let default =
            generic.defaults.first().map(|term| scalar(items, term, &args)).transpose()?;
        let given =
            given.map(|term| scalar(items, term, scope).map(|arg| (arg, term))).transpose()?;
        let arg = match (given, default) {
            (Some((arg, term)), Some(default)) if arg.describe() != default.describe() => {
                let message = format!("`{}` must be {}", generic.name.text, default.describe());
                return Err(error(term.span(), message).note(generic.name.span, "declared here"));
            }
            (Some((arg, _)), _) | (None, Some(arg)) => arg,
            (None, None) => return Err(missing(name, generic)),
        };
        args.0.push((generic.name.text.clone(), arg));
    }
    items.format_instance(declared, format, &args, depth + 1).map(Arg::Format).map_err(|error| {
        let first = !arguments.is_empty() && error.notes.is_empty();
        if first {
            error.note(name.span, format!("in `{}`", args.kernel_name(name)))
        } else {
            error
        }
    })
}

/// An argument of a format.
fn scalar(items: &Items, term: &Term, scope: &Args) -> Result<Arg> {
    match term {
        Term::Int(value, _) => Ok(Arg::Int(*value)),
        Term::Named(name, arguments) => {
            if let Some(extent) = ["N", "K"].into_iter().find(|extent| *extent == name.text)
                && scope.get(extent).is_none()
            {
                return assign(name, &[], arguments, &[]).map(|_| Arg::Extent(extent));
            }
            let is_format = match scope.get(&name.text) {
                Some(arg) => matches!(arg, Arg::Format(_)),
                None => items.find(Kind::Format, &name.text, name.span.file)?.is_some(),
            };
            if is_format {
                return Err(error(
                    name.span,
                    "a format's parameters are integers or element types",
                ));
            }
            plain(name, arguments, scope)
        }
    }
}

/// A parameter or an element type.
fn plain(name: &Name, arguments: &[Argument], scope: &Args) -> Result<Arg> {
    let arg = scope.get(&name.text).cloned().map_or_else(|| scope.elem(name).map(Arg::Elem), Ok)?;
    assign(name, &[], arguments, &[])?;
    Ok(arg)
}

pub fn missing(owner: &Name, generic: &Generic) -> Box<crate::Diagnostic> {
    error(owner.span, format!("`{}` needs a value for `{}`", owner.text, generic.name.text))
}

/// The argument given for each parameter. `other_names` are suggested too.
pub fn assign<'a>(
    owner: &Name,
    generics: &[Generic],
    arguments: &'a [Argument],
    other_names: &[&str],
) -> Result<Vec<Option<&'a Term>>> {
    let mut given = vec![None; generics.len()];
    let names = || generics.iter().map(|generic| generic.name.text.as_str());
    for (position, Argument { name, value }) in arguments.iter().enumerate() {
        let index = match name {
            Some(name) => names().position(|known| known == name.text).ok_or_else(|| {
                error(name.span, format!("`{}` has no parameter `{}`", owner.text, name.text))
                    .suggest(&name.text, names().chain(other_names.iter().copied()))
            })?,
            None => position,
        };
        let Some(slot) = given.get_mut(index) else {
            let takes = counted(generics.len(), "argument", "arguments");
            return Err(error(value.span(), format!("`{}` takes {takes}", owner.text)));
        };
        if slot.replace(value).is_some() {
            return Err(error(
                value.span(),
                format!("`{}` is given twice", generics[index].name.text),
            ));
        }
    }
    Ok(given)
}
