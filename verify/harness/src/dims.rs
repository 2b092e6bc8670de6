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
        require_no_thousands(text)?;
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

/// Refuses what reads as a thousands separator: `4,096`, and `14,336`, whose second half is an odd
/// size and whose whole is a usual one.
fn require_no_thousands(text: &str) -> Result<(), String> {
    let items = Vec::from_iter(text.split(','));
    for (at, pair) in items.windows(2).enumerate() {
        let (head, tail) = (pair[0].rsplit(['=', '|']).next().unwrap_or_default().trim(), pair[1]);
        let (Ok(whole), Ok(rest), 3) =
            (format!("{head}{tail}").parse::<u64>(), tail.parse::<u64>(), tail.len())
        else {
            continue;
        };
        let is_alone = pair[0].contains('=') && items.get(at + 2).is_none_or(|it| it.contains('='));
        if rest < 100 || is_alone && whole.is_multiple_of(256) && !rest.is_power_of_two() {
            return Err(format!(
                "`{head},{tail}` may be one size or two; write {whole}, or `{head}|{rest}` for two"
            ));
        }
    }
    Ok(())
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

#[test]
fn a_thousands_separator_is_not_taken_for_a_list() {
    for (text, whole) in [("N=4,096", "4096"), ("N=14,336,K=8", "14336"), ("M=1|11,008", "11008")] {
        assert!(text.parse::<DimList>().unwrap_err().contains(whole), "{text}");
    }
    for text in
        ["M=1,128", "M=128,640", "M=64,512,N=8", "M=8|192", "M=1,8,192", "M=8, 192", "M=1,100"]
    {
        assert!(text.parse::<DimList>().unwrap().sizes_of("M").unwrap().len() > 1, "{text}");
    }
}
