//! Checks what Apple's compiler would refuse, or a GPU get wrong, but clang's C++ lets through.

use gemmc_bundle::ENTRY_POINT;

const MAX_BINDING: usize = 30;

/// Each attribute that a kernel's input may have, with its type.
const BUILTINS: [(&str, &str); 6] = [
    ("threadgroup_position_in_grid", "uint3"),
    ("threadgroups_per_grid", "uint3"),
    ("thread_index_in_threadgroup", "uint"),
    ("thread_index_in_simdgroup", "uint"),
    ("simdgroup_index_in_threadgroup", "uint"),
    ("threads_per_simdgroup", "uint"),
];

/// C++ that Metal lacks, and the names by which a kernel could reach past the shim.
const FORBIDDEN_WORDS: [&str; 12] = [
    "double", "long", "goto", "new", "delete", "throw", "try", "virtual", "register", "fast",
    "std", "host",
];

const ADDRESS_SPACES: [&str; 3] = ["device", "threadgroup", "constant"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Binding<'a> {
    Buffer(usize),
    Threadgroup(usize),
    Builtin(&'a str),
}

pub(super) struct Parameter<'a> {
    pub ty: &'a str,
    pub name: &'a str,
    pub binding: Binding<'a>,
}

pub(super) struct Entry<'a> {
    pub threads: u32,
    pub parameters: Vec<Parameter<'a>>,
}

/// Refuses unknown attributes, bindings used twice, types that Metal lacks, casts between address
/// spaces, barriers that order no threadgroup memory, and arithmetic open to contraction.
pub fn lint(source: &str) -> Result<(), String> {
    let Entry { parameters, .. } = entry(source)?;
    for (index, parameter) in parameters.iter().enumerate() {
        if parameters[..index].iter().any(|earlier| earlier.binding == parameter.binding) {
            return Err(format!(
                "`{}` repeats the binding {:?}",
                parameter.name, parameter.binding
            ));
        }
    }
    if source.matches("[[").count() != parameters.len() + 1 {
        return Err("there is an attribute outside the kernel's signature".to_owned());
    } else if !source.contains("\n#pragma METAL fp contract(off)\n") {
        return Err("contraction is not turned off".to_owned());
    }
    source.lines().zip(1..).try_for_each(|(line, number)| {
        let code = line.split("//").next().unwrap_or_default();
        check_line(code, &parameters).map_err(|problem| format!("line {number}: {problem}"))
    })
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

fn address_space(ty: &str) -> Option<&str> {
    words(ty).find(|word| ADDRESS_SPACES.contains(word))
}

fn check_line(code: &str, parameters: &[Parameter<'_>]) -> Result<(), String> {
    if let Some(word) = words(code).find(|word| FORBIDDEN_WORDS.contains(word)) {
        return Err(format!("`{word}` is not allowed"));
    } else if code.contains("_barrier(") && !code.contains("mem_flags::mem_threadgroup") {
        return Err("the barrier does not order threadgroup memory".to_owned());
    }
    for (at, _) in code.match_indices("*)") {
        let cast = code[..at].rsplit('(').next().unwrap_or_default();
        let space = match words(&code[at..]).next().unwrap_or_default() {
            "shared" => Some("threadgroup"),
            "tables" | "constant" => Some("constant"),
            base => parameters.iter().find(|p| p.name == base).and_then(|p| address_space(p.ty)),
        };
        if space.is_none() || address_space(cast) != space {
            return Err(format!("the cast to `{cast}*` changes the address space"));
        }
    }
    Ok(())
}

pub(super) fn entry(source: &str) -> Result<Entry<'_>, String> {
    let between = |start: &str, end: &str| Some(source.split_once(start)?.1.split_once(end)?.0);
    let threads = between("[[max_total_threads_per_threadgroup(", ")]]");
    let threads =
        threads.and_then(|number| number.parse().ok()).ok_or("no thread limit is given")?;
    let list =
        between(&format!("kernel void {ENTRY_POINT}("), ") {").ok_or("there is no kernel")?;
    let parse = |text: &'_ str| format!("`{}` is not a valid kernel parameter", text.trim());
    let parameters = list.split(',').map(|text| parameter(text).ok_or_else(|| parse(text)));
    Ok(Entry { threads, parameters: parameters.collect::<Result<_, _>>()? })
}

fn parameter(text: &str) -> Option<Parameter<'_>> {
    let (declaration, attribute) = text.trim().strip_suffix("]]")?.split_once(" [[")?;
    let (ty, name) = declaration.rsplit_once(' ')?;
    let binding = match attribute.strip_suffix(')').and_then(|call| call.split_once('(')) {
        None => BUILTINS.contains(&(attribute, ty)).then_some(Binding::Builtin(attribute))?,
        Some((kind, index)) => {
            let index = index.parse().ok().filter(|&index| index <= MAX_BINDING)?;
            match (kind, address_space(ty)?) {
                ("buffer", "device" | "constant") => Binding::Buffer(index),
                ("threadgroup", "threadgroup") => Binding::Threadgroup(index),
                _ => return None,
            }
        }
    };
    Some(Parameter { ty, name, binding })
}
