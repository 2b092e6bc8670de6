//! Sizes as the user writes them: `M=1,8,N=4096,K=4096`.

use crate::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

/// The most combinations that one list may stand for.
const MAX_COMBINATIONS: usize = 10_000;

/// For some dimensions, one or more sizes each. After a name, `,` or `|` adds another size.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DimList(Vec<(String, Vec<u64>)>);

impl FromStr for DimList {
    type Err = String;

    fn from_str(text: &str) -> Result<DimList, String> {
        let mut list: Vec<(String, Vec<u64>)> = Vec::new();
        for item in text.split([',', '|']).map(str::trim).filter(|item| !item.is_empty()) {
            let (name, size) =
                item.split_once('=').map_or((None, item), |(name, size)| (Some(name.trim()), size));
            if let Some(name) = name {
                if list.iter().any(|(known, _)| known == name) {
                    return Err(format!(
                        "`{name}` is given twice; write several sizes as {name}=1,8"
                    ));
                }
                list.push((name.into(), Vec::new()));
            }
            let (name, sizes) =
                list.last_mut().ok_or(format!("`{item}` is not of the form NAME=SIZE"))?;
            let parsed = size.trim().parse().ok().filter(|&size| size < 1 << 31);
            sizes.push(parsed.ok_or(format!(
                "the size of `{name}` must be a whole number below 2^31, not `{size}`"
            ))?);
        }
        match list.iter().try_fold(1usize, |count, (_, sizes)| count.checked_mul(sizes.len())) {
            Some(..=MAX_COMBINATIONS) => Ok(DimList(list)),
            _ => Err(format!("it stands for more than {MAX_COMBINATIONS} combinations")),
        }
    }
}

impl DimList {
    pub fn sizes_of(&self, name: &str) -> Option<&[u64]> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, sizes)| &sizes[..])
    }

    /// Refuses a name that is none of `dims`, the dimensions of `owner`.
    pub fn require_known(&self, owner: &str, dims: &[String]) -> Result<()> {
        match self.0.iter().find(|(name, _)| !dims.contains(name)) {
            Some((name, _)) => Err(Error::Input(format!(
                "{owner} has no dimension `{name}`; it has {}",
                dims.join(", ")
            ))),
            None => Ok(()),
        }
    }

    /// Every combination of sizes for `dims`, the dimensions of `kernel`. The first varies fastest.
    pub fn combinations(&self, kernel: &str, dims: &[String]) -> Result<Vec<Vec<u64>>> {
        self.require_known(&format!("`{kernel}`"), dims)?;
        let mut all = vec![Vec::new()];
        for name in dims {
            let missing = || {
                Error::Input(format!(
                    "--dims must give the size of `{name}`, a dimension of `{kernel}`"
                ))
            };
            let sizes = self.sizes_of(name).ok_or_else(missing)?;
            all = sizes
                .iter()
                .flat_map(|&size| all.iter().map(move |known| [known, &[size][..]].concat()))
                .collect();
        }
        Ok(all)
    }
}

/// One size for each of some dimensions. It prints as `--dims` takes it, and is a JSON object.
#[derive(Clone, Debug, PartialEq)]
pub struct Sizes(pub Vec<(String, u64)>);

impl Sizes {
    pub fn new(names: &[String], sizes: &[u64]) -> Sizes {
        Sizes(names.iter().cloned().zip(sizes.iter().copied()).collect())
    }

    pub(crate) fn product(&self) -> u64 {
        self.0.iter().fold(1, |all, (_, size)| all.saturating_mul(*size))
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pairs: Vec<_> = self.0.iter().collect();
        pairs.sort_by_key(|(name, _)| ["M", "N", "K"].iter().position(|usual| usual == name));
        let pairs: Vec<String> =
            pairs.iter().map(|(name, size)| format!("{name}={size}")).collect();
        f.pad(&pairs.join(","))
    }
}

impl Serialize for Sizes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, size)| (name, size)))
    }
}

impl<'de> Deserialize<'de> for Sizes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Sizes, D::Error> {
        Ok(Sizes(BTreeMap::deserialize(deserializer)?.into_iter().collect()))
    }
}
