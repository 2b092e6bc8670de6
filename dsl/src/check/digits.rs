//! A kernel's dimensions: those that its types name, and the digits of its splits.

use super::Items;
use super::arguments::Args;
use super::body::constant;
use crate::diagnostic::{Result, error, listed, over_limit};
use crate::limits;
use crate::model::{DimId, DimSize, Dims, Split};
use crate::syntax::ast::{self, Name};

pub fn dims(items: &Items, kernel: &ast::Kernel, args: &Args) -> Result<Dims> {
    let digits = kernel.splits().flat_map(|split| split.digits.iter().enumerate());
    if let Some((_, (name, _))) = digits.clone().nth(limits::DIGITS) {
        return Err(over_limit(name.span, "digits in one kernel", limits::DIGITS));
    }
    let is_derived = |name: &&Name| {
        digits.clone().any(|(at, (it, size))| it.text == name.text && (at == 0 || size.is_some()))
    };
    let is_split = |name: &&Name| kernel.splits().any(|split| split.axis.text == name.text);
    let given = kernel.params.iter().flat_map(|param| &param.ty.dims);
    let joined = kernel.results.iter().flat_map(|(_, ty)| &ty.dims).filter(is_split);
    for name in given.clone().chain(joined.clone()).chain(digits.clone().map(|(_, it)| &it.0)) {
        if args.get(&name.text).is_some()
            || kernel.params.iter().any(|it| it.name.text == name.text)
        {
            let message = format!("`{}` is both a dimension and a parameter", name.text);
            return Err(error(name.span, message));
        }
    }
    let mut dims = Dims::default();
    for name in given.chain(joined).filter(|name| !is_derived(name)) {
        if !dims.names.contains(&name.text) {
            add(&mut dims, name, DimSize::Launch);
        }
        if dims.names.len() > limits::DIMENSIONS {
            return Err(over_limit(name.span, "dimensions in one kernel", limits::DIMENSIONS));
        }
    }
    for split in kernel.splits() {
        let known = dims.names.clone();
        add_split(&mut dims, split, &|size| constant(items, args, &known, size, 1))?;
    }
    Ok(dims)
}

pub fn find(dims: &Dims, Name { text, span }: &Name) -> Result<DimId> {
    dims.names.iter().position(|dim| dim == text).ok_or_else(|| {
        error(*span, format!("no parameter has the dimension `{text}`"))
            .help(format!("they have {}", listed(&dims.names)))
            .suggest(text, &dims.names)
    })
}

fn add(dims: &mut Dims, name: &Name, size: DimSize) -> DimId {
    dims.names.push(name.text.clone());
    dims.sizes.push(size);
    dims.names.len() - 1
}

fn add_split(
    dims: &mut Dims,
    ast::Split { axis, digits: written }: &ast::Split,
    constant: &dyn Fn(&ast::Expr) -> Result<u32>,
) -> Result<()> {
    let (whole, mut digits) = (find(dims, axis)?, Vec::new());
    if dims.split_of(whole).is_some() {
        let twice = error(axis.span, format!("`{}` is split twice", axis.text));
        return Err(twice.help("split one of its digits instead"));
    }
    if written.len() < 2 {
        return Err(
            error(axis.span, "a split has two digits or more").help("such as `[G, J: 128]`")
        );
    }
    let mut shares_first = false;
    for (name, size) in written {
        let size = size.as_ref().map(constant).transpose()?.map(DimSize::Const);
        let text = &name.text;
        let digit = match (dims.names.iter().position(|known| known == text), size) {
            (Some(known), Some(size)) if dims.sizes[known] != size => {
                return Err(error(name.span, format!("`{text}` already has another size"))
                    .help("two splits may share a digit of one size"));
            }
            (Some(known), _) if dims.contains(known, whole) => {
                return Err(error(name.span, format!("`{text}` would be a digit of itself")));
            }
            (Some(known), _) => {
                shares_first |= digits.is_empty();
                known
            }
            (None, Some(size)) => add(dims, name, size),
            (None, None) if digits.is_empty() => add(dims, name, DimSize::First(dims.splits.len())),
            (None, None) => {
                return Err(error(name.span, format!("`{text}` needs a size")).help(format!(
                    "write `{text}: 64`, or give a parameter that dimension; only a first digit takes what is left"
                )));
            }
        };
        digits.push(digit);
    }
    // A digit that starts two splits says nothing of which one's end a value has.
    let first = digits[0];
    dims.splits.iter_mut().filter(|it| it.digits[0] == first).for_each(|it| it.is_exact = true);
    let sizes = |digits: &[DimId]| {
        let each = digits.iter().map(|&digit| constant_size(dims, digit));
        each.flatten().fold(1, u64::saturating_mul)
    };
    if sizes(&digits) > limits::EXTENT {
        return Err(error(axis.span, format!("these digits cover more than {}", limits::EXTENT)));
    }
    let (covered, size) = (sizes(&digits), constant_size(dims, whole));
    let is_fixed = |digits: &[DimId]| digits.iter().all(|&it| constant_size(dims, it).is_some());
    let rounds_up = dims.sizes[first] == DimSize::First(dims.splits.len());
    let is_exact = match size {
        Some(size) if rounds_up && is_fixed(&digits[1..]) => size.is_multiple_of(covered),
        Some(size) if is_fixed(&digits) && (size > covered || shares_first && size < covered) => {
            let message =
                format!("`{}` has size {size}, but these digits cover {covered}", axis.text);
            return Err(error(axis.span, message));
        }
        _ => shares_first || is_fixed(&digits) && size == Some(covered),
    };
    dims.splits.push(Split { whole, digits, is_exact });
    for split in &dims.splits {
        let count = split.digits.iter().map(|&digit| dims.finest(digit).count_ones()).sum::<u32>();
        if count != dims.finest(split.whole).count_ones() {
            let whole = &dims.names[split.whole];
            return Err(error(axis.span, format!("this gives `{whole}` one digit twice")));
        }
    }
    Ok(())
}

fn constant_size(dims: &Dims, dim: DimId) -> Option<u64> {
    match dims.sizes[dim] {
        DimSize::Launch => None,
        DimSize::Const(size) => Some(size.into()),
        DimSize::First(split) => {
            let Split { whole, digits, .. } = dims.splits.get(split)?;
            let rest = digits[1..].iter().map(|&digit| constant_size(dims, digit));
            Some(constant_size(dims, *whole)?.div_ceil(rest.product::<Option<u64>>()?))
        }
    }
}
