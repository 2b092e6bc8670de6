//! What a `gemm!` expands to, cached by the text that it was made from, so that an unchanged one
//! is not even parsed.

use crate::tokens::{Failure, Result};
use gemmc_build::Cache;
use std::fs::File;
use std::io::Read;

/// Past the limits on both a source and a tuning file.
const MOST_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Expansion {
    /// Every file that it depends on. Some may not exist.
    pub files: Vec<String>,
    /// The name of the kernel's type.
    pub name: String,
    pub methods: String,
    /// Of slow kernels, as they are printed.
    pub warnings: String,
    pub bundle: Vec<u8>,
}

impl Expansion {
    /// Which files matter is known only from reading them. So `make` is told those that are in the
    /// key, and may answer with nothing but a longer list, to be asked again.
    pub fn cached(
        cache: &Cache,
        request: &str,
        mut files: Vec<String>,
        make: impl Fn(&[String]) -> Result<Expansion>,
    ) -> Result<Expansion> {
        loop {
            let contents = read_all(&files);
            let key: Vec<_> = [request.as_bytes()]
                .into_iter()
                .chain(contents.iter().map(Vec::as_slice))
                .collect();
            let bytes = cache.get_or_make(&key, || match make(&files)? {
                made if read_all(&files) == contents => Ok(made.to_bytes()),
                _ => Err(Failure::new("a file changed while it was being compiled")),
            })?;
            let expansion = Expansion::from_bytes(&bytes);
            let unread: Vec<_> =
                expansion.files.iter().filter(|file| !files.contains(file)).cloned().collect();
            if unread.is_empty() {
                return Ok(expansion);
            }
            files.extend(unread);
        }
    }

    /// Each text ends with a zero, and the list of files with an empty one.
    fn to_bytes(&self) -> Vec<u8> {
        let texts = [&self.name, &self.methods, &self.warnings].into_iter().chain(&self.files);
        let texts: String = texts.flat_map(|text| [text, "\0"]).collect();
        [texts.as_bytes(), b"\0", &self.bundle].concat()
    }

    fn from_bytes(mut bytes: &[u8]) -> Expansion {
        let mut text = || {
            let text = std::ffi::CStr::from_bytes_until_nul(bytes).unwrap_or_default();
            bytes = bytes.get(text.count_bytes() + 1..).unwrap_or_default();
            text.to_string_lossy().into_owned()
        };
        let (name, methods, warnings) = (text(), text(), text());
        let files = std::iter::repeat_with(text).take_while(|file| !file.is_empty()).collect();
        Expansion { files, name, methods, warnings, bundle: bytes.to_vec() }
    }
}

/// Each file's name, whether it can be read, and its bytes.
fn read_all(files: &[String]) -> Vec<Vec<u8>> {
    let read = |path: &String| {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes));
        [path.clone().into_bytes(), vec![read.is_ok().into()], bytes]
    };
    files.iter().flat_map(read).collect()
}
