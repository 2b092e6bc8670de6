//! Warnings for kernels that miss the fast paths.

use crate::compiler::guarded;
use crate::{Arch, Result, architectures};
use gemmc_codegen::slowness::{Reason, missed};
use gemmc_dsl::model::Kernel;
use rayon::prelude::*;
use std::fmt;

/// A kernel that gets no tensor core or no fast variant. It displays as a warning.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Slow {
    /// The instance's name.
    pub kernel: String,
    /// What it misses, and why.
    pub message: String,
    /// What to change.
    pub help: Option<String>,
}

/// Judges each of the `targets` that the user named by itself, as far as `archs` has it. With
/// none, a kernel is slow only if it is so on all of `archs`: nearly every kernel is on some.
pub fn slow_kernels(
    kernels: &[Kernel],
    archs: &[&'static Arch],
    targets: &[impl AsRef<str>],
) -> Result<Vec<Slow>> {
    let mut groups = Vec::from_iter(targets.is_empty().then(|| ("", archs.to_vec())));
    for name in targets.iter().map(AsRef::as_ref) {
        let mut named = architectures(&[name])?;
        named.retain(|arch| archs.contains(arch));
        groups.push((name, named));
    }
    Ok(kernels.par_iter().flat_map_iter(|kernel| judge(kernel, &groups)).collect())
}

fn judge(kernel: &Kernel, groups: &[(&str, Vec<&Arch>)]) -> Vec<Slow> {
    let mut found: Vec<((&str, Reason), Vec<&str>)> = Vec::new();
    for (name, archs) in groups {
        // Building a kernel reports what keeps it from being planned.
        for miss in
            kernel.products().flat_map(|it| guarded(|| missed(it, archs)).unwrap_or_default())
        {
            match found.iter_mut().find(|(known, _)| *known == miss) {
                Some((_, names)) if names.contains(name) => {}
                Some((_, names)) => names.push(name),
                None => found.push((miss, vec![name])),
            }
        }
    }
    let slow = |((what, Reason { why, help }), names): ((&str, Reason), Vec<&str>)| {
        let place = if names == [""] { String::new() } else { format!(" on {}", names.join(", ")) };
        let message = format!("`{}` gets no {what}{place}: {why}", kernel.name);
        Slow { kernel: kernel.name.clone(), message, help }
    };
    found.into_iter().map(slow).collect()
}

impl fmt::Display for Slow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.message)?;
        self.help.iter().try_for_each(|help| writeln!(f, "  = help: {help}"))?;
        let name = self.kernel.split('<').next().unwrap_or_default();
        write!(f, "  = help: if it is meant, say `schedule {name} {{ allow_slow = true; }}`")
    }
}
