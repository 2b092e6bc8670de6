//! Finds the matrices in a checkpoint that does not state their format or their shapes.

use super::{Group, standard_name, stated};
use crate::{DimList, Error, Result};
use gemmc_checkpoint::TensorFile;
use gemmc_dsl::model::Format;
use gemmc_dsl::{Program, limits};
use std::collections::BTreeSet;

/// A matrix, or a stack of them.
pub struct Found {
    /// What its tensors' names start with.
    pub prefix: String,
    pub shape: Vec<u64>,
    /// The tensor that holds each buffer.
    pub buffers: Vec<String>,
}

/// Those that have a tensor for each of `format`'s buffers, and whose prefix `picks` takes. Unless
/// the file or `dims` says otherwise, N is one of the tensors' sizes, and K fills the last block.
pub fn matrices_in(
    file: &TensorFile,
    (program, format): (&Program, &Format),
    dims: &DimList,
    picks: &dyn Fn(&str) -> bool,
) -> Result<Vec<Found>> {
    dims.require_known("a matrix", &["N".into(), "K".into()])?;
    let Some(first) = format.buffers.first() else { return Ok(Vec::new()) };
    let mut all = Vec::new();
    for (name, _) in file.index.in_order() {
        let prefix = name.strip_suffix(&first.name);
        let prefix =
            prefix.and_then(|it| it.strip_suffix(['.', '_']).or(it.is_empty().then_some(it)));
        let Some(prefix) = prefix.filter(|prefix| picks(prefix)) else { continue };
        let group = Group { file, prefix };
        if group.tensors(format).is_none() {
            continue;
        }
        let refuse = |why| Err(Error::Input(format!("`{name}` as {}: {why}", format.name)));
        let stated = file.unpacked_shape(name).map(|it| Vec::from_iter(it.into_iter().map(Some)));
        let shapes = match stated {
            Some(stated) => Vec::from_iter(group.shape_in(format, &stated)),
            None => Vec::from_iter(group.shapes(format, dims)),
        };
        let shape = match &shapes[..] {
            [only] => only.clone(),
            [] => {
                return refuse(
                    "its type or shape does not fit, or needs --dims N=SIZE,K=SIZE".into(),
                );
            }
            several => {
                return refuse(format!(
                    "it may be any of {several:?}; choose with --dims N=SIZE,K=SIZE"
                ));
            }
        };
        if let (Some(_), Some(unread)) =
            (standard_name(format), group.unread(program, format, &shape))
        {
            return refuse(format!(
                "its values depend on the tensor `{unread}`, which that does not read"
            ));
        }
        all.push(Found { prefix: prefix.into(), shape, buffers: group.names(format) });
    }
    Ok(all)
}

impl Group<'_> {
    fn shapes(&self, format: &Format, dims: &DimList) -> BTreeSet<Vec<u64>> {
        let (tensors, mut all) = (self.tensors(format).unwrap_or_default(), BTreeSet::new());
        let sizes = Vec::from_iter(tensors.iter().flat_map(|stored| stored.shape.iter().copied()));
        let outer = tensors.first().map_or(&[][..], |stored| &stored.shape);
        for stack in (0..outer.len().max(1)).map(|rank| &outer[..rank]) {
            for &n in dims.sizes_of("N").unwrap_or(&sizes) {
                let shape = |k| [stack, &[n, k]].concat();
                let is_held = |k| {
                    let lengths = stated::lengths(format, &shape(k));
                    lengths.into_iter().zip(&tensors).all(|(length, stored)| length <= stored.bytes)
                };
                let longest = (0..=limits::EXTENT.ilog2())
                    .rfold(0, |k, bit| if is_held(k | 1 << bit) { k | 1 << bit } else { k });
                for &k in dims.sizes_of("K").unwrap_or(&[longest]) {
                    all.extend(
                        self.shape_in(format, &Vec::from_iter(shape(k).into_iter().map(Some))),
                    );
                }
            }
        }
        // Several readings often fit the bytes. One that keeps a tensor's rows is meant, unless
        // that is the only tensor, whose further dimensions may as well cut its rows into blocks.
        let shapes = tensors.iter().map(|stored| &stored.shape).filter(|it| it.len() >= 2);
        let plainest =
            shapes.min_by_key(|it| it.len()).filter(|it| it.len() == 2 || tensors.len() > 1);
        let rows = plainest.map(|shape| &shape[..shape.len() - 1]);
        let keeps_rows = |shape: &Vec<u64>| Some(&shape[..shape.len() - 1]) == rows;
        if all.iter().any(keeps_rows) {
            all.retain(keeps_rows);
        }
        all
    }
}
