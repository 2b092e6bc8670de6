//! The runtime against hand-made kernels and devices that only write down what they are asked.

mod bundle;
mod choice;
#[cfg(all(feature = "cuda-driver", target_os = "linux"))]
mod counting;
#[cfg(all(feature = "cuda-driver", target_os = "linux"))]
mod cuda;
mod fake;
mod fixture;
mod launch;

#[track_caller]
fn refused<T>(result: Result<T, impl std::fmt::Display>, message: &str) {
    let error = result.err().expect("it was accepted").to_string();
    assert!(error.contains(message), "expected `{message}` in `{error}`");
}
