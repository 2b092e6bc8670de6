//! Functions as bytes. Blocks are stored flat, so that reading them never recurses.

use crate::{Block, Function, Inst, Invalid, MAX_NESTING, Stmt, Value, verify};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// The first byte of a stored function.
const VERSION: u8 = 1;

/// Why bytes are not a function.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the IR has version {0}, and this release reads version {VERSION}")]
    Version(u8),
    #[error("the IR is damaged: {0}")]
    Damaged(String),
    #[error(transparent)]
    Invalid(#[from] Invalid),
}

/// `If` and `Loop` are followed by their two blocks, and every block is closed by `End`.
#[derive(Serialize, Deserialize)]
enum Token<'f> {
    Inst(Cow<'f, Inst>),
    If(Value),
    Loop(Value),
    End,
}

impl Function {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut head = self.clone();
        let body = std::mem::take(&mut head.body);
        let mut tokens = Vec::new();
        flatten(&body, &mut tokens);
        postcard::to_extend(&(head, tokens), vec![VERSION]).expect("a vector takes any bytes")
    }

    /// Reads what [`Function::to_bytes`] wrote, and verifies it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Function, ReadError> {
        let (&version, bytes) = bytes.split_first().ok_or_else(|| damaged("it is empty"))?;
        if version != VERSION {
            return Err(ReadError::Version(version));
        }
        let ((mut function, tokens), rest): ((Function, Vec<Token>), _) =
            postcard::take_from_bytes(bytes).map_err(damaged)?;
        let mut tokens = tokens.into_iter();
        function.body = nest(&mut tokens, 0)?;
        if !rest.is_empty() || tokens.next().is_some() {
            return Err(damaged("something follows its end"));
        }
        verify(&function)?;
        Ok(function)
    }
}

fn damaged(why: impl ToString) -> ReadError {
    ReadError::Damaged(why.to_string())
}

fn flatten<'f>(block: &'f [Stmt], tokens: &mut Vec<Token<'f>>) {
    for stmt in block {
        let (token, blocks) = match stmt {
            Stmt::Inst(inst) => (Token::Inst(Cow::Borrowed(inst)), None),
            Stmt::If { condition, then, otherwise } => {
                (Token::If(*condition), Some([then, otherwise]))
            }
            Stmt::Loop { header, condition, body } => {
                (Token::Loop(*condition), Some([header, body]))
            }
        };
        tokens.push(token);
        blocks.into_iter().flatten().for_each(|block| flatten(block, tokens));
    }
    tokens.push(Token::End);
}

fn nest(tokens: &mut std::vec::IntoIter<Token>, depth: usize) -> Result<Block, ReadError> {
    if depth > MAX_NESTING {
        return Err(damaged(format_args!("its blocks nest more than {MAX_NESTING} deep")));
    }
    let mut block = Block::new();
    loop {
        let token = tokens.next().ok_or_else(|| damaged("a block has no end"))?;
        let mut inner = || nest(tokens, depth + 1);
        block.push(match token {
            Token::Inst(inst) => Stmt::Inst(inst.into_owned()),
            Token::If(condition) => Stmt::If { condition, then: inner()?, otherwise: inner()? },
            Token::Loop(condition) => Stmt::Loop { header: inner()?, condition, body: inner()? },
            Token::End => return Ok(block),
        });
    }
}
