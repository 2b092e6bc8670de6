//! A checkpoint's keys and values, and their encoding in GGUF.

use std::iter;

const MAX_ARRAY_NESTING: u32 = 8;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Keys and values, in the file's order. Those of safetensors are all strings, and sorted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub Vec<(String, Value)>);

impl Metadata {
    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(known, _)| known == key).map(|(_, value)| value)
    }

    /// Gives `key` a value, in its old place or else last.
    pub fn set(&mut self, key: &str, value: Value) {
        match self.0.iter_mut().find(|(known, _)| known == key) {
            Some(pair) => pair.1 = value,
            None => self.0.push((key.into(), value)),
        }
    }

    /// See [`Value::integer`].
    pub fn integer(&self, key: &str) -> Option<u64> {
        self.get(key)?.integer()
    }

    /// See [`Value::float`].
    pub fn float(&self, key: &str) -> Option<f64> {
        self.get(key)?.float()
    }

    /// See [`Value::text`].
    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.text()
    }
}

/// Defines [`Value`] and its encoding from GGUF's numbers for the numeric types.
macro_rules! values {
    ($($number:literal $variant:ident $ty:ty),*) => {
        /// A value, in the type that the file gives it.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs, reason = "each variant is named after its type")]
        pub enum Value {
            $($variant($ty),)*
            Bool(bool),
            /// As bytes, since some vocabularies are not UTF-8.
            String(Vec<u8>),
            Array(Array),
        }

        impl Value {
            pub(crate) fn type_number(&self) -> u32 {
                match self {
                    $(Value::$variant(_) => $number,)*
                    Value::Bool(_) => BOOL,
                    Value::String(_) => STRING,
                    Value::Array(_) => ARRAY,
                }
            }

            pub(crate) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Value::$variant(value) => out.extend(value.to_le_bytes()),)*
                    Value::Bool(value) => out.push((*value).into()),
                    Value::String(bytes) => encode_string(bytes, out),
                    Value::Array(array) => {
                        out.extend(array.item_type.to_le_bytes());
                        out.extend(array.count.to_le_bytes());
                        out.extend(&array.encoded);
                    }
                }
            }
        }

        impl Reader<'_> {
            pub fn value(&mut self, ty: u32, depth: u32) -> Result<Value, String> {
                Ok(match ty {
                    $($number => Value::$variant(<$ty>::from_le_bytes(self.bytes()?)),)*
                    BOOL => Value::Bool(self.bytes()? != [0]),
                    STRING => Value::String(self.string()?.into()),
                    ARRAY => Value::Array(self.array(depth)?),
                    _ => return Err(format!("its metadata have the unknown type {ty}")),
                })
            }
        }
    };
}

values!(
    0 U8 u8, 1 I8 i8, 2 U16 u16, 3 I16 i16, 4 U32 u32, 5 I32 i32, 6 F32 f32,
    10 U64 u64, 11 I64 i64, 12 F64 f64
);

impl Value {
    /// An integer of any type, unless it is negative.
    pub fn integer(&self) -> Option<u64> {
        match *self {
            Value::U8(value) => Some(value.into()),
            Value::U16(value) => Some(value.into()),
            Value::U32(value) => Some(value.into()),
            Value::U64(value) => Some(value),
            Value::I8(value) => value.try_into().ok(),
            Value::I16(value) => value.try_into().ok(),
            Value::I32(value) => value.try_into().ok(),
            Value::I64(value) => value.try_into().ok(),
            _ => None,
        }
    }

    /// A float of either type.
    pub fn float(&self) -> Option<f64> {
        match *self {
            Value::F32(value) => Some(value.into()),
            Value::F64(value) => Some(value),
            _ => None,
        }
    }

    /// A string that is UTF-8.
    pub fn text(&self) -> Option<&str> {
        let Value::String(bytes) = self else { return None };
        str::from_utf8(bytes).ok()
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::String(text.into())
    }
}

/// Values of one type. They stay encoded, so that they take no more memory than in the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    item_type: u32,
    count: u64,
    encoded: Vec<u8>,
}

impl Array {
    /// `None` unless there are items, and all have one type.
    pub fn new(items: &[Value]) -> Option<Array> {
        let (item_type, mut encoded) = (items.first()?.type_number(), Vec::new());
        items.iter().for_each(|item| item.encode(&mut encoded));
        let array = Array { item_type, count: items.len() as u64, encoded };
        items.iter().all(|item| item.type_number() == item_type).then_some(array)
    }

    /// The items, in order.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        let mut reader = Reader { rest: &self.encoded };
        iter::from_fn(move || reader.value(self.item_type, 0).ok())
    }
}

pub(crate) fn encode_string(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u64).to_le_bytes());
    out.extend(bytes);
}

/// What is left of a GGUF header.
pub(crate) struct Reader<'f> {
    pub rest: &'f [u8],
}

impl<'f> Reader<'f> {
    fn take(&mut self, bytes: u64) -> Result<&'f [u8], String> {
        let taken = usize::try_from(bytes).ok().and_then(|bytes| self.rest.split_off(..bytes));
        taken.ok_or_else(|| "the file ends inside its header".into())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let taken = self.take(N as u64)?;
        Ok(std::array::from_fn(|at| taken[at]))
    }

    pub fn u32(&mut self) -> Result<u32, String> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, String> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<&'f [u8], String> {
        let length = self.u64()?;
        self.take(length)
    }

    pub fn name(&mut self) -> Result<String, String> {
        Ok(String::from_utf8_lossy(self.string()?).into_owned())
    }

    fn array(&mut self, depth: u32) -> Result<Array, String> {
        if depth == MAX_ARRAY_NESTING {
            return Err(format!("its metadata nest more than {MAX_ARRAY_NESTING} deep"));
        }
        let (item_type, count, start) = (self.u32()?, self.u64()?, self.rest);
        (0..count).try_for_each(|_| self.value(item_type, depth + 1).map(drop))?;
        Ok(Array { item_type, count, encoded: start[..start.len() - self.rest.len()].into() })
    }
}
