//! Functions as bytes: a version, and then a [`Stored`] in MessagePack.
//!
//! Operations and fields are stored by name, so they may be added, removed and reordered. A new
//! field needs `#[serde(default)]`, and a renamed one `#[serde(alias)]`. Blocks are stored flat, so
//! that reading them never recurses.

mod v1;

use crate::{Block, Function, Inst, Invalid, MAX_NESTING, Op, Stmt, Type, Value, verify};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

const VERSION: u8 = 2;

/// A value up to this far from the newest is stored as that distance, and any other as its number.
/// Both then repeat from one step of an unrolled loop to the next, and so compress.
const NEAR: u32 = 48;

/// Why bytes are not a function.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the IR has version {0}, and this release reads versions 1 to {VERSION}")]
    Version(u8),
    #[error("the IR is damaged, or from a later release: {0}")]
    Damaged(String),
    #[error(transparent)]
    Invalid(#[from] Invalid),
}

#[derive(Serialize, Deserialize)]
struct Stored<'f> {
    /// All but the body and the types of its values.
    head: Cow<'f, Function>,
    values: u32,
    /// Each distinct one, once.
    tokens: Vec<Token<'f>>,
    /// Variable-length numbers: for each statement, its token's index and then its values.
    #[serde(with = "serde_bytes")]
    body: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Token<'f> {
    /// With the number of its arguments, and the types of its results.
    Inst(Cow<'f, Op>, u32, Vec<Type>),
    /// Its condition and two blocks follow.
    If,
    /// Its header, condition and body follow.
    Loop,
    /// Closes a block.
    End,
}

impl Function {
    pub fn to_bytes(&self) -> Vec<u8> {
        let (head, values) = (Cow::Borrowed(self), self.values.len() as u32);
        let stored = Stored { head, values, tokens: Vec::new(), body: Vec::new() };
        let mut writer = Writer { function: self, stored, numbers: Default::default(), next: 0 };
        writer.block(&self.body);
        let mut bytes = vec![VERSION];
        rmp_serde::encode::write_named(&mut bytes, &writer.stored)
            .expect("a vector takes any bytes");
        bytes
    }

    /// Reads what [`Function::to_bytes`] of this or an earlier release wrote, and verifies it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Function, ReadError> {
        let function = match bytes.split_first().ok_or_else(|| damaged("it is empty"))? {
            (1, rest) => v1::read(rest)?,
            (&VERSION, rest) => read(rest)?,
            (&version, _) => return Err(ReadError::Version(version)),
        };
        verify(&function)?;
        Ok(function)
    }
}

fn damaged(why: impl ToString) -> ReadError {
    ReadError::Damaged(why.to_string())
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ReadError> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(32);
    T::deserialize(&mut reader).map_err(damaged)
}

fn require_shallow(depth: usize) -> Result<(), ReadError> {
    match depth {
        ..=MAX_NESTING => Ok(()),
        _ => Err(damaged(format_args!("its blocks nest more than {MAX_NESTING} deep"))),
    }
}

struct Writer<'f> {
    function: &'f Function,
    stored: Stored<'f>,
    numbers: FxHashMap<Token<'f>, usize>,
    /// One past the latest result.
    next: u32,
}

impl<'f> Writer<'f> {
    fn number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.stored.body.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.stored.body.push(number as u8);
    }

    /// A token's first use is stored as 0, and a later one as its index plus 1.
    fn token(&mut self, token: Token<'f>) {
        let known = self.numbers.get(&token).map_or(0, |index| index + 1);
        self.number(known as u64);
        if known == 0 {
            self.numbers.insert(token.clone(), self.stored.tokens.len());
            self.stored.tokens.push(token);
        }
    }

    fn value(&mut self, Value(value): Value) {
        let distance = self.next.checked_sub(value).filter(|&distance| distance < NEAR);
        self.number(distance.map_or(u64::from(value) + u64::from(NEAR), u64::from));
    }

    fn block(&mut self, block: &'f [Stmt]) {
        for stmt in block {
            match stmt {
                Stmt::Inst(Inst { op, args, results }) => {
                    let types = results.iter().map(|&it| self.function.type_of(it)).collect();
                    self.token(Token::Inst(Cow::Borrowed(op), args.len() as u32, types));
                    args.iter().for_each(|&arg| self.value(arg));
                    for &result in results {
                        self.value(result);
                        self.next = result.0 + 1;
                    }
                }
                Stmt::If { condition, then, otherwise } => {
                    self.token(Token::If);
                    self.value(*condition);
                    self.block(then);
                    self.block(otherwise);
                }
                Stmt::Loop { header, condition, body } => {
                    self.token(Token::Loop);
                    self.block(header);
                    self.value(*condition);
                    self.block(body);
                }
            }
        }
        self.token(Token::End);
    }
}

fn read(bytes: &[u8]) -> Result<Function, ReadError> {
    let Stored { head, values, tokens, body } = decode(bytes)?;
    if values as usize > bytes.len() {
        return Err(damaged("it has more values than bytes"));
    }
    let values = vec![Type::Word; values as usize];
    let mut reader = Reader { rest: &body, tokens: &tokens, used: 0, next: 0, values };
    let block = reader.block(0)?;
    if !reader.rest.is_empty() {
        return Err(damaged("something follows its end"));
    }
    Ok(Function { values: reader.values, body: block, ..head.into_owned() })
}

struct Reader<'s> {
    rest: &'s [u8],
    tokens: &'s [Token<'s>],
    /// How many of the tokens have had their first use.
    used: usize,
    next: u32,
    values: Vec<Type>,
}

impl<'s> Reader<'s> {
    fn number(&mut self) -> Result<u32, ReadError> {
        let number;
        (number, self.rest) = match self.rest {
            [byte @ ..0x80, rest @ ..] => (*byte as u32, rest),
            longer => postcard::take_from_bytes(longer).map_err(damaged)?,
        };
        Ok(number)
    }

    fn token(&mut self) -> Result<&'s Token<'s>, ReadError> {
        let known = self.number()? as usize;
        self.used += usize::from(known == 0);
        let index = if known == 0 { self.used } else { known } - 1;
        self.tokens.get(index).ok_or_else(|| damaged("a statement is of no known kind"))
    }

    fn value(&mut self) -> Result<Value, ReadError> {
        let number = self.number()?;
        Ok(Value(number.checked_sub(NEAR).unwrap_or(self.next.wrapping_sub(number))))
    }

    fn result(&mut self, ty: Type) -> Result<Value, ReadError> {
        let value = self.value()?;
        *self.values.get_mut(value.0 as usize).ok_or_else(|| damaged("a value has no type"))? = ty;
        self.next = value.0 + 1;
        Ok(value)
    }

    fn block(&mut self, depth: usize) -> Result<Block, ReadError> {
        require_shallow(depth)?;
        let (mut block, inner) = (Block::new(), depth + 1);
        loop {
            block.push(match self.token()? {
                Token::Inst(op, count, types) => {
                    let (mut args, mut results) = (Vec::new(), Vec::new());
                    for _ in 0..*count {
                        args.push(self.value()?);
                    }
                    for &ty in types {
                        results.push(self.result(ty)?);
                    }
                    Stmt::Inst(Inst { op: Op::clone(op), args, results })
                }
                Token::If => {
                    let condition = self.value()?;
                    Stmt::If { condition, then: self.block(inner)?, otherwise: self.block(inner)? }
                }
                Token::Loop => {
                    let header = self.block(inner)?;
                    Stmt::Loop { header, condition: self.value()?, body: self.block(inner)? }
                }
                Token::End => return Ok(block),
            });
        }
    }
}
