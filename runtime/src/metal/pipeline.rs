//! Making a program into a compute pipeline.

use super::{Id, LANES, has_metal_3_1};
use crate::{Error, Result, backend};
use dispatch2::DispatchData;
use gemmc_bundle::{ENTRY_POINT, Program, Step};
use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_foundation::{NSError, NSString};
use objc2_metal::{
    MTLCompileOptions, MTLComputePipelineState, MTLDevice, MTLLanguageVersion, MTLLibrary,
};

pub(super) struct Pipeline(pub Id<dyn MTLComputePipelineState>);

impl backend::Module for Pipeline {}

fn failure(call: &'static str) -> impl Fn(Retained<NSError>) -> Error {
    move |error| Error::driver(call, error.localizedDescription())
}

impl Pipeline {
    pub fn new(device: &ProtocolObject<dyn MTLDevice>, step: &Step) -> Result<Pipeline> {
        const CALL: &str = "newComputePipelineStateWithFunction";
        let name = NSString::from_str(ENTRY_POINT);
        let function = library(device, &step.program)?.newFunctionWithName(&name);
        let function = function.ok_or_else(|| Error::driver(CALL, "the library has no kernel"))?;
        let state =
            device.newComputePipelineStateWithFunction_error(&function).map_err(failure(CALL))?;
        let (lanes, threads) =
            (state.threadExecutionWidth(), state.maxTotalThreadsPerThreadgroup());
        if lanes != LANES as usize || threads < step.threads as usize {
            let wanted = format!("{} in simdgroups of {LANES}", step.threads);
            let problem =
                format!("it runs {threads} threads in simdgroups of {lanes}, not {wanted}");
            return Err(Error::driver(CALL, problem));
        }
        Ok(Pipeline(state))
    }
}

/// The prebuilt library, unless there is none or this system is too old for it.
fn library(
    device: &ProtocolObject<dyn MTLDevice>,
    program: &Program,
) -> Result<Id<dyn MTLLibrary>> {
    const CALL: &str = "newLibraryWithSource";
    if !program.native.is_empty()
        && let Ok(library) =
            device.newLibraryWithData_error(&DispatchData::from_bytes(&program.native))
    {
        return Ok(library);
    }
    let source = str::from_utf8(&program.code).map_err(|why| Error::driver(CALL, why))?;
    let options = MTLCompileOptions::new();
    options.setLanguageVersion(match has_metal_3_1() {
        true => MTLLanguageVersion::Version3_1,
        false => MTLLanguageVersion::Version3_0,
    });
    #[allow(deprecated, reason = "its replacement, `setMathMode`, needs macOS 15")]
    options.setFastMathEnabled(false);
    let source = NSString::from_str(source);
    device.newLibraryWithSource_options_error(&source, Some(&options)).map_err(failure(CALL))
}
