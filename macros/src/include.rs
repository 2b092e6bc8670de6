//! `include_bundle!`.

use crate::bindings::{self, Names};
use crate::tokens::{self, Failure, Result, cargo_folder, is};
use gemmc_bundle::Archive;
use proc_macro::TokenStream;

pub fn expand(input: TokenStream) -> Result<TokenStream> {
    let usage = || Failure::new(r#"expected a build script's `"name"`, or `path = "file.bundle"`"#);
    let path = match &tokens::flatten(input)[..] {
        [name] => {
            cargo_folder("OUT_DIR")?.join(tokens::string(name).ok_or_else(usage)? + ".bundle")
        }
        [key, equals, path] if is(key, "path") && is(equals, "=") => {
            cargo_folder("CARGO_MANIFEST_DIR")?.join(tokens::string(path).ok_or_else(usage)?)
        }
        _ => return Err(usage()),
    };
    let archive = Archive::read(&path).map_err(Failure::new)?;
    let length = path.metadata().map_err(Failure::new)?.len() as usize;
    let (mut names, mut declarations, mut methods) =
        (Names::default(), String::new(), String::new());
    for signature in archive.entries().iter().map(|entry| &entry.signature) {
        let name = names.fresh(&bindings::type_name(&signature.name));
        let doc = format!("The kernel `{}`.", signature.name);
        declarations += &format!("#[doc = {doc:?}] {}", bindings::declaration("pub struct", &name));
        methods += &bindings::methods(&name, &[(signature, 0..length)])?;
    }
    let bytes = tokens::included(&path)?;
    let bundle = bindings::BUNDLE;
    Ok(tokens::parse(&format!(
        "{declarations} const _: () = {{ static {bundle}: &[u8] = {bytes}; {methods} }};"
    )))
}
