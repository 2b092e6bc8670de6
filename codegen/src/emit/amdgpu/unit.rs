//! One module, in a context of its own, and the machine that compiles it.

use super::internal;
use super::ir::Ir;
use super::llvm::{self, Builder, Context, Machine, Message, Module};
use crate::Error;
use std::ffi::CStr;

/// `LLVMCodeGenOptLevel`.
#[derive(Clone, Copy)]
pub(super) enum Effort {
    None = 0,
    Default = 2,
}

/// Its handles are lent only for as long as it is borrowed.
pub(super) struct Unit {
    context: Context<'static>,
    module: Module<'static>,
    builder: Builder<'static>,
    machine: Machine<'static>,
}

fn failure(why: &CStr) -> Error {
    internal(why.to_string_lossy())
}

fn machine([triple, cpu, features]: [&CStr; 3], effort: Effort) -> Result<Machine<'static>, Error> {
    let (mut target, mut why) = (None, Message::default());
    llvm::GetTargetFromTriple(triple.into(), &mut target, &mut why);
    let target = target.ok_or_else(|| failure(why.text()))?;
    let (level, relocation) = (effort as i32, llvm::POSITION_INDEPENDENT);
    // SAFETY: the target is a registered one, and a `Unit` disposes of the machine.
    let machine = unsafe {
        llvm::CreateTargetMachine(
            target,
            triple.into(),
            cpu.into(),
            features.into(),
            level,
            relocation,
            0,
        )
    };
    machine.ok_or_else(|| internal(format!("LLVM has no machine for {cpu:?}")))
}

impl Unit {
    /// An empty module for a triple, an SM and its features.
    pub fn new(names: [&CStr; 3], effort: Effort) -> Result<Unit, Error> {
        let machine = machine(names, effort)?;
        // SAFETY: dropping the unit disposes of these.
        let unit = unsafe {
            let context = llvm::ContextCreate();
            let module = llvm::ModuleCreateWithNameInContext(c"gemmc".into(), context);
            Unit { context, module, builder: llvm::CreateBuilderInContext(context), machine }
        };
        unit.describe_target(names[0]);
        Ok(unit)
    }

    /// Makes it compile for another machine.
    pub fn retarget(&mut self, names: [&CStr; 3], effort: Effort) -> Result<(), Error> {
        let old = std::mem::replace(&mut self.machine, machine(names, effort)?);
        // SAFETY: nothing else holds the old machine.
        unsafe { llvm::DisposeTargetMachine(old) };
        self.describe_target(names[0]);
        Ok(())
    }

    fn describe_target(&self, triple: &CStr) {
        llvm::SetTarget(self.module, triple.into());
        // SAFETY: the module copies the layout before it is disposed of.
        unsafe {
            let layout = llvm::CreateTargetDataLayout(self.machine);
            llvm::SetModuleDataLayout(self.module, layout);
            llvm::DisposeTargetData(layout);
        }
    }

    pub fn ir(&self) -> Ir<'_> {
        Ir { context: self.context, module: self.module, builder: self.builder }
    }

    /// LLVM aborts the process on a module that it cannot compile, so this comes before all else.
    fn verify(&self) -> Result<(), Error> {
        let mut why = Message::default();
        match llvm::VerifyModule(self.module, llvm::RETURN_STATUS, &mut why) {
            0 => Ok(()),
            _ => Err(failure(why.text())),
        }
    }

    pub fn run_passes(&mut self, passes: &CStr) -> Result<(), Error> {
        self.verify()?;
        // SAFETY: no handle that a pass may delete is on loan, and each object is disposed of once.
        unsafe {
            let options = llvm::CreatePassBuilderOptions();
            let error = llvm::RunPasses(self.module, passes.into(), self.machine, options);
            llvm::DisposePassBuilderOptions(options);
            let Some(text) = error.map(|error| llvm::GetErrorMessage(error)) else { return Ok(()) };
            let error = failure(CStr::from_ptr(text));
            llvm::DisposeErrorMessage(text);
            Err(error)
        }
    }

    pub fn into_object_file(self) -> Result<Vec<u8>, Error> {
        self.verify()?;
        let (mut why, mut buffer, kind) = (Message::default(), None, llvm::OBJECT_FILE);
        // SAFETY: no handle is on loan, and the buffer is copied before it is disposed of.
        unsafe {
            let status = llvm::TargetMachineEmitToMemoryBuffer(
                self.machine,
                self.module,
                kind,
                &mut why,
                &mut buffer,
            );
            let buffer = buffer.filter(|_| status == 0).ok_or_else(|| failure(why.text()))?;
            let file = std::slice::from_raw_parts(
                llvm::GetBufferStart(buffer),
                llvm::GetBufferSize(buffer),
            );
            let file = file.to_vec();
            llvm::DisposeMemoryBuffer(buffer);
            Ok(file)
        }
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: nothing is on loan. A context disposes of its modules.
        unsafe {
            llvm::DisposeBuilder(self.builder);
            llvm::ContextDispose(self.context);
            llvm::DisposeTargetMachine(self.machine);
        }
    }
}
