//! On macOS, the linker must be told that Python's symbols arrive when the module is imported.

fn main() {
    pyo3_build_config::add_extension_module_link_args();
}
