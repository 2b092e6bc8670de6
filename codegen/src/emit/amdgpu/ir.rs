//! Shorthand for building LLVM's IR. The verifier checks its types before anything is compiled.

use super::llvm::{self, Block, Builder, Context, Metadata, Module, Opcode, Text, Ty, Val};
use std::ffi::{CStr, CString};

#[derive(Clone, Copy)]
pub(super) struct Ir<'c> {
    pub context: Context<'c>,
    pub module: Module<'c>,
    pub builder: Builder<'c>,
}

pub(super) fn unnamed() -> Text<'static> {
    c"".into()
}

pub(super) fn c_string(name: &str) -> CString {
    CString::new(name).expect("the compiler's own names have no NUL")
}

impl<'c> Ty<'c> {
    /// `count` of it: a vector, unless there is only one.
    pub fn vector(self, count: usize) -> Ty<'c> {
        if count > 1 { llvm::VectorType(self, count as u32) } else { self }
    }

    pub fn constant(self, bits: u64) -> Val<'c> {
        llvm::ConstInt(self, bits, 0)
    }

    /// A function that gives it.
    pub fn function(self, params: &[Ty<'c>]) -> Ty<'c> {
        // SAFETY: the count is the slice's.
        unsafe { llvm::FunctionType(self, params.as_ptr(), params.len() as u32, 0) }
    }
}

impl<'c> Val<'c> {
    pub fn ty(self) -> Ty<'c> {
        llvm::TypeOf(self)
    }

    pub fn as_integer(self) -> Option<u64> {
        llvm::IsAConstantInt(self).map(llvm::ConstIntGetZExtValue)
    }

    /// Those of a function.
    pub fn params(self) -> Vec<Val<'c>> {
        (0..llvm::CountParams(self)).map(|index| llvm::GetParam(self, index)).collect()
    }

    pub fn name(self) -> String {
        let mut length = 0;
        // SAFETY: LLVM gives the length of the name, which is copied at once.
        let name =
            unsafe { std::slice::from_raw_parts(llvm::GetValueName2(self, &mut length), length) };
        String::from_utf8_lossy(name).into_owned()
    }
}

impl<'c> Ir<'c> {
    pub fn void(&self) -> Ty<'c> {
        llvm::VoidTypeInContext(self.context)
    }

    pub fn int(&self, bits: u32) -> Ty<'c> {
        llvm::IntTypeInContext(self.context, bits)
    }

    pub fn i32(&self) -> Ty<'c> {
        self.int(32)
    }

    pub fn f16(&self) -> Ty<'c> {
        llvm::HalfTypeInContext(self.context)
    }

    pub fn f32(&self) -> Ty<'c> {
        llvm::FloatTypeInContext(self.context)
    }

    pub fn pointer(&self, space: u32) -> Ty<'c> {
        llvm::PointerTypeInContext(self.context, space)
    }

    pub fn word(&self, value: u32) -> Val<'c> {
        self.i32().constant(value.into())
    }

    pub fn flag(&self, value: bool) -> Val<'c> {
        self.int(1).constant(value.into())
    }

    pub fn words(&self, words: &[u32]) -> Val<'c> {
        let words = Vec::from_iter(words.iter().map(|&word| self.word(word)));
        // SAFETY: the count is the vector's.
        unsafe { llvm::ConstArray2(self.i32(), words.as_ptr(), words.len() as u64) }
    }

    pub fn global(&self, name: &CStr, space: u32, initial: Val<'c>) -> Val<'c> {
        let global = llvm::AddGlobalInAddressSpace(self.module, initial.ty(), name.into(), space);
        llvm::SetInitializer(global, initial);
        global
    }

    pub fn add_function(&self, name: &str, ty: Ty<'c>) -> Val<'c> {
        llvm::AddFunction(self.module, c_string(name).as_c_str().into(), ty)
    }

    pub fn find_function(&self, name: &str) -> Option<Val<'c>> {
        llvm::GetNamedFunction(self.module, c_string(name).as_c_str().into())
    }

    pub fn add_block(&self, function: Val<'c>) -> Block<'c> {
        llvm::AppendBasicBlockInContext(self.context, function, unnamed())
    }

    /// Instructions go to the end of `block` from now on.
    pub fn enter(&self, block: Block<'c>) {
        llvm::PositionBuilderAtEnd(self.builder, block);
    }

    pub fn binary(&self, opcode: Opcode, a: Val<'c>, b: Val<'c>) -> Val<'c> {
        llvm::BuildBinOp(self.builder, opcode, a, b, unnamed())
    }

    pub fn cast(&self, how: Opcode, value: Val<'c>, ty: Ty<'c>) -> Val<'c> {
        llvm::BuildCast(self.builder, how, value, ty, unnamed())
    }

    pub fn bitcast(&self, value: Val<'c>, ty: Ty<'c>) -> Val<'c> {
        self.cast(Opcode::BitCast, value, ty)
    }

    /// The bits of `parts`, lowest first, as one `ty`.
    pub fn join(&self, parts: &[Val<'c>], ty: Ty<'c>) -> Val<'c> {
        if let [only] = parts {
            return self.bitcast(*only, ty);
        }
        let insert = |vector, (&part, index)| {
            llvm::BuildInsertElement(self.builder, vector, part, self.word(index), unnamed())
        };
        let blank = llvm::GetPoison(parts[0].ty().vector(parts.len()));
        self.bitcast(parts.iter().zip(0..).fold(blank, insert), ty)
    }

    /// The elements of a vector, or a scalar alone.
    pub fn split(&self, value: Val<'c>) -> Vec<Val<'c>> {
        if llvm::GetTypeKind(value.ty()) != llvm::VECTOR_KIND {
            return vec![value];
        }
        let element = |i| llvm::BuildExtractElement(self.builder, value, self.word(i), unnamed());
        (0..llvm::GetVectorSize(value.ty())).map(element).collect()
    }

    pub fn offset(&self, base: Val<'c>, bytes: Val<'c>) -> Val<'c> {
        // SAFETY: there is one index.
        unsafe { llvm::BuildGEP2(self.builder, self.int(8), base, &bytes, 1, unnamed()) }
    }

    pub fn local(&self, ty: Ty<'c>) -> Val<'c> {
        llvm::BuildAlloca(self.builder, ty, unnamed())
    }

    pub fn load(&self, ty: Ty<'c>, address: Val<'c>) -> Val<'c> {
        llvm::BuildLoad2(self.builder, ty, address, unnamed())
    }

    pub fn store(&self, address: Val<'c>, value: Val<'c>) -> Val<'c> {
        llvm::BuildStore(self.builder, value, address)
    }

    /// Calls an intrinsic, declaring it from its arguments.
    pub fn call(&self, name: &str, result: Ty<'c>, args: &[Val<'c>]) -> Val<'c> {
        let ty = result.function(&Vec::from_iter(args.iter().map(|arg| arg.ty())));
        let callee = self.find_function(name).unwrap_or_else(|| self.add_function(name, ty));
        self.call_pointer(callee, ty, args)
    }

    pub fn call_pointer(&self, callee: Val<'c>, ty: Ty<'c>, args: &[Val<'c>]) -> Val<'c> {
        // SAFETY: the count is the slice's.
        unsafe {
            llvm::BuildCall2(self.builder, ty, callee, args.as_ptr(), args.len() as u32, unnamed())
        }
    }

    pub fn add_flag(&self, key: &str, value: u32) {
        let value = llvm::ValueAsMetadata(self.word(value));
        // SAFETY: the length is the key's.
        unsafe {
            llvm::AddModuleFlag(self.module, llvm::FLAGS_MUST_AGREE, key.as_ptr(), key.len(), value)
        }
    }

    pub fn add_attribute(&self, function: Val<'c>, key: &str, value: &str) {
        let [key_length, length] = [key, value].map(|text| text.len() as u32);
        // SAFETY: the lengths are the strings'.
        let attribute = unsafe {
            llvm::CreateStringAttribute(
                self.context,
                key.as_ptr(),
                key_length,
                value.as_ptr(),
                length,
            )
        };
        llvm::AddAttributeAtIndex(function, llvm::FUNCTION_ATTRIBUTE, attribute);
    }

    pub fn text(&self, text: &str) -> Metadata<'c> {
        // SAFETY: the length is the string's.
        unsafe { llvm::MDStringInContext2(self.context, text.as_ptr(), text.len()) }
    }

    pub fn annotate(&self, instruction: Val<'c>, kind: &str, operands: &[Metadata<'c>]) {
        // SAFETY: each length is that of its string or slice.
        let (kind, node) = unsafe {
            let kind = llvm::GetMDKindIDInContext(self.context, kind.as_ptr(), kind.len() as u32);
            (kind, llvm::MDNodeInContext2(self.context, operands.as_ptr(), operands.len()))
        };
        llvm::SetMetadata(instruction, kind, llvm::MetadataAsValue(self.context, node));
    }

    pub fn set_scope(&self, atomic: Val<'c>, scope: &str) {
        // SAFETY: the length is the name's.
        let scope = unsafe { llvm::GetSyncScopeID(self.context, scope.as_ptr(), scope.len()) };
        llvm::SetAtomicSyncScopeID(atomic, scope);
    }
}
