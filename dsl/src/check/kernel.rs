//! A kernel's instances and their signatures.

use super::arguments::{self, Arg, Args};
use super::{Items, digits, names, require_distinct, schedule, tensor};
use crate::cut;
use crate::diagnostic::{Result, error, listed, over_limit};
use crate::limits;
use crate::model::{DimId, DimSize, Dims, Kernel, Output, Param, Storage};
use crate::syntax::ast::{self, Body, Item, KNOBS, Kind, Name, Spec, TensorType, Term};
use gemmc_element::Elem;

const RESULT_TYPES: [Elem; 6] =
    [Elem::F32, Elem::F16, Elem::BF16, Elem::E4M3, Elem::E5M2, Elem::Int(32)];

/// What a single result with no name is called.
const UNNAMED: &str = "out";

/// What a kernel takes and gives.
pub struct Signature {
    pub dims: Dims,
    pub params: Vec<Param>,
    pub results: Vec<Output>,
}

pub fn default_instances(items: &Items, item: &Item, kernel: &ast::Kernel) -> Result<Vec<Kernel>> {
    let generics = kernel.generics.iter().map(|generic| &generic.name);
    let declared = generics.chain(kernel.params.iter().map(|param| &param.name));
    let results = kernel.results.iter().filter_map(|(name, _)| name.as_ref());
    require_distinct("parameter", declared.chain(results))?;
    if kernel.generics.iter().any(|generic| generic.defaults.is_empty()) {
        return names::kernel(items, kernel).map(|()| Vec::new());
    }
    let spec =
        Spec { name: item.name.clone(), arguments: Vec::new(), schedule: Default::default() };
    instances(items, &spec)
}

pub fn instance(items: &Items, spec: &Spec) -> Result<Kernel> {
    let mut instances = instances(items, spec)?;
    if instances.len() > 1 {
        let names = listed(instances.iter().take(8).map(|kernel| &kernel.name));
        let several = error(
            spec.name.span,
            format!("`{}` has {} instances", spec.name.text, instances.len()),
        );
        return Err(several.help(format!("name one, such as {names}")));
    }
    Ok(instances.remove(0))
}

/// At least one.
pub fn instances(items: &Items, spec: &Spec) -> Result<Vec<Kernel>> {
    let Some(item @ Item { body: Body::Kernel(kernel), .. }) =
        items.anywhere(Kind::Kernel, &spec.name.text)
    else {
        let mut unknown = items.unknown(Kind::Kernel, "kernel", &spec.name, Vec::new());
        let known = items.names(Kind::Kernel, spec.name.span.file);
        if unknown.help.is_none() && !known.is_empty() {
            unknown = unknown.help(format!("the kernels are {}", listed(known.iter().take(32))));
        }
        return Err(unknown);
    };
    let instantiate = |args: Args| {
        instantiate(items, item, kernel, &args, &spec.schedule).map_err(|error| {
            let in_kernel = error.span.file == item.name.span.file && !args.0.is_empty();
            let note = format!("in `{}`", args.kernel_name(&item.name));
            if in_kernel && !spec.arguments.is_empty() {
                error.note(spec.name.span, note)
            } else {
                error
            }
        })
    };
    combinations(items, kernel, spec)?.into_iter().map(instantiate).collect()
}

/// Every combination of the arguments given and the defaults of the rest.
fn combinations(items: &Items, kernel: &ast::Kernel, spec: &Spec) -> Result<Vec<Args>> {
    let given = arguments::assign(&spec.name, &kernel.generics, &spec.arguments, &KNOBS)?;
    let mut combinations = vec![Args::default()];
    for (generic, given) in kernel.generics.iter().zip(given) {
        let terms: Vec<&Term> =
            given.map_or_else(|| generic.defaults.iter().collect(), |term| vec![term]);
        if terms.is_empty() {
            return Err(arguments::missing(&spec.name, generic));
        }
        if combinations.len() * terms.len() > limits::INSTANCES {
            return Err(over_limit(generic.name.span, "default instances", limits::INSTANCES));
        }
        let mut extended = Vec::new();
        for earlier in &combinations {
            let mut seen = rustc_hash::FxHashSet::default();
            for term in &terms {
                let scope = if given.is_some() { &Args::default() } else { earlier };
                let arg = arguments::evaluate(items, term, scope, 0)?;
                if seen.insert(arg.to_string()) {
                    extended
                        .push(Args([&earlier.0[..], &[(generic.name.text.clone(), arg)]].concat()));
                }
            }
        }
        combinations = extended;
    }
    Ok(combinations)
}

fn instantiate(
    items: &Items,
    item: &Item,
    kernel: &ast::Kernel,
    args: &Args,
    custom: &ast::Schedule,
) -> Result<Kernel> {
    let signature = signature(items, kernel, args)?;
    let tensor::Body { nodes, over, writes, names, too_deep } =
        tensor::body(items, args, &signature, kernel)?;
    let Signature { dims: all_dims, params, results } = signature;
    let passed = all_dims.sizes.iter().take_while(|&&size| size == DimSize::Launch).count();
    let dims = all_dims.names[..passed].to_vec();
    let declared = match items.anywhere(Kind::Schedule, &item.name.text) {
        Some(Item { body: Body::Schedule(declared), .. }) => declared,
        _ => &ast::Schedule::default(),
    };
    let schedule = schedule::check(items, args, &dims, declared, custom)?;
    let (name, doc) = (args.kernel_name(&item.name), item.doc.clone());
    let (parts, temporaries) = Default::default();
    let mut checked = Kernel {
        name,
        doc,
        dims,
        all_dims,
        params,
        results,
        nodes,
        over,
        writes,
        schedule,
        parts,
        temporaries,
    };
    cut::into_parts(&mut checked, &names);
    if checked.parts.len() > limits::PARTS {
        return Err(over_limit(item.name.span, "parts in one kernel", limits::PARTS));
    }
    match too_deep.filter(|_| checked.product().is_none()) {
        Some(span) => Err(over_limit(span, "operations in one chain", limits::EXPRESSION_DEPTH)),
        None => Ok(checked),
    }
}

fn signature(items: &Items, kernel: &ast::Kernel, args: &Args) -> Result<Signature> {
    let dims = digits::dims(items, kernel, args)?;
    let mut params = Vec::new();
    for &ast::Param { ref name, is_const, is_mut, ref ty } in &kernel.params {
        if is_mut {
            written_type(items, ty, args, "`mut` parameter")?;
            if ty.dims.is_empty() {
                return Err(error(
                    name.span,
                    "a `mut` parameter is a tensor, whose rows are stored",
                ));
            }
        }
        let (storage, dims) = (storage(items, ty, args)?, dimensions(&dims, &ty.dims)?);
        params.push(Param { name: name.text.clone(), storage, dims, is_const, is_mut });
    }
    let mut results = Vec::new();
    for (name, ty) in &kernel.results {
        let namesake = kernel.params.iter().find(|it| it.is_mut && it.name.text == UNNAMED);
        if let (None, Some(param)) = (name, namesake) {
            let message = format!("a result with no name is called `{UNNAMED}` too");
            return Err(error(param.name.span, message).help("rename this, or name the result"));
        }
        results.push(Output {
            name: name.as_ref().map_or(UNNAMED, |name| &name.text).into(),
            elem: written_type(items, ty, args, "result")?,
            dims: dimensions(&dims, &ty.dims)?,
        });
    }
    Ok(Signature { dims, params, results })
}

fn written_type(items: &Items, ty: &TensorType, args: &Args, what: &str) -> Result<Elem> {
    match arguments::evaluate(items, &ty.storage, args, 0)? {
        Arg::Elem(elem) if RESULT_TYPES.contains(&elem) && ty.repacked.is_none() => Ok(elem),
        other => {
            let repacked = if ty.repacked.is_some() { "repacked " } else { "" };
            let wrong = error(ty.storage.span(), format!("a {what} cannot be `{repacked}{other}`"));
            Err(wrong.help(format!("it is one of {}", listed(RESULT_TYPES))))
        }
    }
}

fn dimensions(known: &Dims, names: &[Name]) -> Result<Vec<DimId>> {
    let mut dims = Vec::new();
    for name in names {
        let dim = digits::find(known, name)?;
        if let [twice, ..] = known.names_of(known.set_of(&dims) & known.finest(dim))[..] {
            return Err(error(name.span, format!("this tensor has the dimension `{twice}` twice"))
                .help("dimensions are matched by name, so give each its own; their sizes may be equal"));
        }
        dims.push(dim);
    }
    Ok(dims)
}

fn storage(items: &Items, ty: &TensorType, args: &Args) -> Result<Storage> {
    let span = ty.storage.span();
    match arguments::evaluate(items, &ty.storage, args, 0)? {
        Arg::Format(_) if ty.dims.len() < 2 => Err(error(span, "a format stores a matrix")
            .help("give it two dimensions or more, as in `[N, K]`")),
        Arg::Format(format) => Ok(Storage::Packed { format, repacked: ty.repacked.is_some() }),
        value @ (Arg::Int(_) | Arg::Extent(_)) => {
            Err(error(span, format!("expected a type or a format, found {value}")))
        }
        Arg::Elem(Elem::TF32) => {
            Err(error(span, "`tf32` is only for casts").help("take `f32`, and write `x as tf32`"))
        }
        Arg::Elem(elem) if ![8, 16, 32].contains(&elem.bits()) => Err(error(
            span,
            format!(
                "a dense tensor's elements have 8, 16 or 32 bits, and `{elem}` has {}",
                elem.bits()
            ),
        )
        .help(format!("declare `format packed {{ q[n, k]: {elem}; value = q; }}`"))),
        // Dense tensors are read in place, so that one `repacked W` serves formats and plain types.
        Arg::Elem(elem) => match (ty.repacked, &ty.storage) {
            (Some(keyword), Term::Named(name, _)) if args.get(&name.text).is_none() => Err(error(
                keyword,
                format!("only a format can be `repacked`, and `{elem}` is an element type"),
            )),
            _ => Ok(Storage::Dense(elem)),
        },
    }
}
