//! The part of LLVM's C API that is used, from a library loaded at run time. Nothing links LLVM, or
//! looks for it, when gemmc is built. Names are those of `llvm-c/*.h`, less their `LLVM`.

use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::OnceLock;

static LOADED: OnceLock<Functions> = OnceLock::new();

/// Makes `library` the one that serves every call.
pub fn bind(library: &'static Library) -> Result<(), libloading::Error> {
    let functions = Functions::find(library)?;
    initialize(
        library,
        "AMDGPU",
        &["TargetInfo", "Target", "TargetMC", "AsmPrinter", "Disassembler"],
    )?;
    // The host's target is optional, but registering it later would race with look-ups.
    let host = if cfg!(target_arch = "aarch64") { "AArch64" } else { "X86" };
    initialize(library, host, &["TargetInfo", "Target", "TargetMC", "AsmPrinter"]).ok();
    LOADED.get_or_init(|| functions);
    Ok(())
}

fn initialize(library: &Library, target: &str, parts: &[&str]) -> Result<(), libloading::Error> {
    parts.iter().try_for_each(|part| {
        let name = format!("LLVMInitialize{target}{part}");
        // SAFETY: these take and return nothing, and no other thread can reach LLVM yet.
        unsafe { library.get::<unsafe extern "C" fn()>(name.as_str()).map(|register| register()) }
    })
}

macro_rules! handles {
    ($($name:ident),*) => {$(
        /// A pointer to the object of that name, which lives for `'c`.
        #[derive(Clone, Copy, PartialEq)]
        #[repr(transparent)]
        pub struct $name<'c>(NonNull<c_void>, PhantomData<&'c ()>);
    )*};
}
handles!(
    Context, Module, Builder, Block, Ty, Val, Metadata, Attribute, Machine, DataLayout, Object,
    Text
);

impl<'c> From<&'c CStr> for Text<'c> {
    fn from(text: &'c CStr) -> Text<'c> {
        Text(NonNull::from(text).cast(), PhantomData)
    }
}

/// A string that LLVM has allocated for its caller, or null.
#[derive(Default)]
#[repr(transparent)]
pub struct Message(Option<NonNull<c_char>>);

impl Message {
    pub fn text(&self) -> &CStr {
        // SAFETY: LLVM ends it with NUL, and it lives until this is dropped.
        self.0.map_or(c"", |text| unsafe { CStr::from_ptr(text.as_ptr()) })
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(text) = self.0 {
            // SAFETY: it came from LLVM's allocator, and is not used again.
            unsafe { DisposeMessage(text.as_ptr()) }
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Opcode {
    Add = 8,
    FAdd = 9,
    Sub = 10,
    FSub = 11,
    Mul = 12,
    FMul = 13,
    UDiv = 14,
    FDiv = 16,
    URem = 17,
    Shl = 20,
    LShr = 21,
    AShr = 22,
    And = 23,
    Or = 24,
    Xor = 25,
    Trunc = 30,
    ZExt = 31,
    UIToFP = 35,
    SIToFP = 36,
    FPTrunc = 37,
    FPExt = 38,
    BitCast = 41,
}

/// `LLVMRealPredicate`, and from 32 on `LLVMIntPredicate`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Predicate {
    OrderedEq = 1,
    OrderedLt = 4,
    OrderedLe = 5,
    UnorderedNe = 14,
    Eq = 32,
    Ne = 33,
    UnsignedLt = 36,
    UnsignedLe = 37,
    SignedLt = 40,
    SignedLe = 41,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Ordering {
    Monotonic = 2,
    Acquire = 4,
    Release = 5,
    AcquireRelease = 6,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Linkage {
    External = 0,
    Internal = 8,
}

pub const ATOMIC_ADD: c_int = 1;
pub const FLAGS_MUST_AGREE: c_int = 0;
pub const FUNCTION_ATTRIBUTE: c_uint = !0;
pub const OBJECT_FILE: c_int = 1;
pub const POSITION_INDEPENDENT: c_int = 2;
pub const PROTECTED: c_int = 2;
pub const RETURN_STATUS: c_int = 2;
pub const VECTOR_KIND: c_int = 13;
pub const VOID_KIND: c_int = 0;

/// The first group takes only live handles and numbers. The second takes pointers to arrays, or
/// makes or destroys what handles point to.
macro_rules! functions {
    (safe { $($safe:tt)* } unsafe { $($unsafe:tt)* }) => {
        functions!(table $($safe)* $($unsafe)*);
        functions!(define [] $($safe)*);
        functions!(define [unsafe] $($unsafe)*);
    };
    (table $($name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: for<'c> unsafe extern "C" fn($($ty),*) $(-> $result)?,)*
        }

        impl Functions {
            fn find(library: &'static Library) -> Result<Functions, libloading::Error> {
                // SAFETY: these are the headers' signatures, and the library is never unloaded.
                unsafe { Ok(Functions { $($name: *library.get(concat!("LLVM", stringify!($name)))?,)* }) }
            }
        }
    };
    (define $safety:tt $($name:ident $args:tt $(-> $result:ty)?;)*) => {
        $(functions!(one $safety $name $args $($result)?);)*
    };
    (one [$($safety:tt)?] $name:ident($($arg:ident: $ty:ty),*) $($result:ty)?) => {
        #[allow(non_snake_case, clippy::extra_unused_lifetimes, clippy::too_many_arguments)]
        pub $($safety)? fn $name<'c>($($arg: $ty),*) $(-> $result)? {
            let functions = LOADED.get().expect("LLVM is loaded before its first use");
            // SAFETY: handles are live by their lifetime, and the caller vouches for any pointer.
            unsafe { (functions.$name)($($arg),*) }
        }
    };
}

functions! {
    safe {
        AddAttributeAtIndex(function: Val<'c>, index: c_uint, attribute: Attribute<'c>);
        AddFunction(module: Module<'c>, name: Text, ty: Ty<'c>) -> Val<'c>;
        AddGlobalInAddressSpace(module: Module<'c>, ty: Ty<'c>, name: Text, space: c_uint) -> Val<'c>;
        AppendBasicBlockInContext(context: Context<'c>, function: Val<'c>, name: Text) -> Block<'c>;
        ArrayType2(element: Ty<'c>, count: u64) -> Ty<'c>;
        BFloatTypeInContext(context: Context<'c>) -> Ty<'c>;
        BuildAlloca(b: Builder<'c>, ty: Ty<'c>, name: Text) -> Val<'c>;
        BuildAtomicRMW(
            b: Builder<'c>, op: c_int, address: Val<'c>, value: Val<'c>, ordering: Ordering,
            single_thread: c_int
        ) -> Val<'c>;
        BuildBinOp(b: Builder<'c>, op: Opcode, x: Val<'c>, y: Val<'c>, name: Text) -> Val<'c>;
        BuildBr(b: Builder<'c>, next: Block<'c>) -> Val<'c>;
        BuildCast(b: Builder<'c>, op: Opcode, value: Val<'c>, ty: Ty<'c>, name: Text) -> Val<'c>;
        BuildCondBr(b: Builder<'c>, condition: Val<'c>, yes: Block<'c>, no: Block<'c>) -> Val<'c>;
        BuildExtractElement(b: Builder<'c>, vector: Val<'c>, index: Val<'c>, name: Text) -> Val<'c>;
        BuildFCmp(b: Builder<'c>, how: Predicate, x: Val<'c>, y: Val<'c>, name: Text) -> Val<'c>;
        BuildFNeg(b: Builder<'c>, value: Val<'c>, name: Text) -> Val<'c>;
        BuildFence(b: Builder<'c>, ordering: Ordering, single_thread: c_int, name: Text) -> Val<'c>;
        BuildICmp(b: Builder<'c>, how: Predicate, x: Val<'c>, y: Val<'c>, name: Text) -> Val<'c>;
        BuildInsertElement(
            b: Builder<'c>, vector: Val<'c>, element: Val<'c>, index: Val<'c>, name: Text
        ) -> Val<'c>;
        BuildLoad2(b: Builder<'c>, ty: Ty<'c>, address: Val<'c>, name: Text) -> Val<'c>;
        BuildRet(b: Builder<'c>, value: Option<Val<'c>>) -> Val<'c>;
        BuildSelect(b: Builder<'c>, condition: Val<'c>, yes: Val<'c>, no: Val<'c>, name: Text) -> Val<'c>;
        BuildStore(b: Builder<'c>, value: Val<'c>, address: Val<'c>) -> Val<'c>;
        ConstInt(ty: Ty<'c>, bits: u64, sign_extend: c_int) -> Val<'c>;
        ConstIntGetZExtValue(constant: Val) -> u64;
        ConstNull(ty: Ty<'c>) -> Val<'c>;
        CountParams(function: Val) -> c_uint;
        FloatTypeInContext(context: Context<'c>) -> Ty<'c>;
        GetDefaultTargetTriple() -> Message;
        GetFirstFunction(module: Module<'c>) -> Option<Val<'c>>;
        GetHostCPUFeatures() -> Message;
        GetHostCPUName() -> Message;
        GetModuleDataLayout(module: Module<'c>) -> DataLayout<'c>;
        GetNamedFunction(module: Module<'c>, name: Text) -> Option<Val<'c>>;
        GetNamedGlobal(module: Module<'c>, name: Text) -> Option<Val<'c>>;
        GetNextFunction(function: Val<'c>) -> Option<Val<'c>>;
        GetParam(function: Val<'c>, index: c_uint) -> Val<'c>;
        GetPoison(ty: Ty<'c>) -> Val<'c>;
        GetReturnType(function: Ty<'c>) -> Ty<'c>;
        GetTargetFromTriple(triple: Text, target: &mut Option<Object<'static>>, why: &mut Message) -> c_int;
        GetTypeKind(ty: Ty) -> c_int;
        GetVectorSize(vector: Ty) -> c_uint;
        GlobalGetValueType(global: Val<'c>) -> Ty<'c>;
        HalfTypeInContext(context: Context<'c>) -> Ty<'c>;
        IntTypeInContext(context: Context<'c>, bits: c_uint) -> Ty<'c>;
        IsAConstantInt(value: Val<'c>) -> Option<Val<'c>>;
        MetadataAsValue(context: Context<'c>, metadata: Metadata<'c>) -> Val<'c>;
        PointerTypeInContext(context: Context<'c>, space: c_uint) -> Ty<'c>;
        PositionBuilderAtEnd(b: Builder<'c>, block: Block<'c>);
        ReplaceAllUsesWith(old: Val<'c>, new: Val<'c>);
        SetAlignment(value: Val, bytes: c_uint);
        SetAtomicSyncScopeID(atomic: Val, scope: c_uint);
        SetFunctionCallConv(function: Val, convention: c_uint);
        SetGlobalConstant(global: Val, is_constant: c_int);
        SetInitializer(global: Val<'c>, value: Val<'c>);
        SetLinkage(global: Val, linkage: Linkage);
        SetMetadata(instruction: Val<'c>, kind: c_uint, node: Val<'c>);
        SetModuleDataLayout(module: Module, layout: DataLayout);
        SetOrdering(access: Val, ordering: Ordering);
        SetTarget(module: Module, triple: Text);
        SetVisibility(global: Val, visibility: c_int);
        StoreSizeOfType(layout: DataLayout, ty: Ty) -> u64;
        TypeOf(value: Val<'c>) -> Ty<'c>;
        ValueAsMetadata(value: Val<'c>) -> Metadata<'c>;
        VectorType(element: Ty<'c>, count: c_uint) -> Ty<'c>;
        VerifyModule(module: Module, action: c_int, why: &mut Message) -> c_int;
        VoidTypeInContext(context: Context<'c>) -> Ty<'c>;
    }
    unsafe {
        AddModuleFlag(module: Module<'c>, merging: c_int, key: *const u8, length: usize, value: Metadata<'c>);
        BuildCall2(
            b: Builder<'c>, ty: Ty<'c>, callee: Val<'c>, args: *const Val<'c>, count: c_uint, name: Text
        ) -> Val<'c>;
        BuildGEP2(
            b: Builder<'c>, ty: Ty<'c>, base: Val<'c>, indices: *const Val<'c>, count: c_uint, name: Text
        ) -> Val<'c>;
        ConstArray2(element: Ty<'c>, values: *const Val<'c>, count: u64) -> Val<'c>;
        ContextCreate() -> Context<'static>;
        ContextDispose(context: Context);
        CreateBuilderInContext(context: Context<'c>) -> Builder<'c>;
        CreateDisasmCPU(
            triple: Text, cpu: Text, info: *mut c_void, tag: c_int, operands: *const c_void,
            symbols: *const c_void
        ) -> Option<Object<'static>>;
        CreatePassBuilderOptions() -> Object<'static>;
        CreateStringAttribute(
            context: Context<'c>, key: *const u8, key_length: c_uint, value: *const u8, length: c_uint
        ) -> Attribute<'c>;
        CreateTargetDataLayout(machine: Machine) -> DataLayout<'static>;
        CreateTargetMachine(
            target: Object, triple: Text, cpu: Text, features: Text, level: c_int, relocation: c_int,
            code_model: c_int
        ) -> Option<Machine<'static>>;
        DisasmDispose(decoder: Object);
        DisasmInstruction(
            decoder: Object, code: *const u8, bytes: u64, address: u64, text: *mut u8, room: usize
        ) -> usize;
        DisposeBuilder(b: Builder);
        DisposeErrorMessage(text: *mut c_char);
        DisposeMemoryBuffer(buffer: Object);
        DisposeMessage(text: *mut c_char);
        DisposePassBuilderOptions(options: Object);
        DisposeTargetData(layout: DataLayout);
        DisposeTargetMachine(machine: Machine);
        FunctionType(result: Ty<'c>, params: *const Ty<'c>, count: c_uint, variadic: c_int) -> Ty<'c>;
        GetBufferSize(buffer: Object) -> usize;
        GetBufferStart(buffer: Object) -> *const u8;
        GetErrorMessage(error: Object) -> *mut c_char;
        GetMDKindIDInContext(context: Context, name: *const u8, length: c_uint) -> c_uint;
        GetSyncScopeID(context: Context, name: *const u8, length: usize) -> c_uint;
        GetValueName2(value: Val, length: &mut usize) -> *const u8;
        MDNodeInContext2(context: Context<'c>, operands: *const Metadata<'c>, count: usize) -> Metadata<'c>;
        MDStringInContext2(context: Context<'c>, text: *const u8, length: usize) -> Metadata<'c>;
        ModuleCreateWithNameInContext(name: Text, context: Context<'c>) -> Module<'c>;
        RunPasses(module: Module, passes: Text, machine: Machine, options: Object) -> Option<Object<'static>>;
        TargetMachineEmitToMemoryBuffer(
            machine: Machine, module: Module, kind: c_int, why: &mut Message,
            buffer: &mut Option<Object<'static>>
        ) -> c_int;
    }
}
