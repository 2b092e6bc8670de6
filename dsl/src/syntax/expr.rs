//! Expressions: `syn` parses Rust's, and this keeps the part that the language has.

use super::ast::{Expr, ExprKind, Let, Name};
use super::cursor::{Cursor, is_punct, locate};
use crate::diagnostic::{Diagnostic, Result, error, over_limit};
use crate::limits;
use crate::model::{Binary, Span, Unary};
use gemmc_element::Elem;
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use syn::parse::{ParseStream, Parser};
use syn::spanned::Spanned;

/// Parses an expression that runs to the first token that `stops`.
pub fn until(cursor: &mut Cursor, stops: impl Fn(&TokenTree) -> bool) -> Result<Expr> {
    let (file, start) = (cursor.file(), cursor.span());
    let tokens = cursor.until(stops).to_vec();
    let Some(last) = tokens.last().map(|token| locate(file, token.span())) else {
        return Err(cursor.expected("an expression"));
    };
    screen(file, &tokens, 0, &mut 0)?;
    let parser = |input: ParseStream| {
        let expr: syn::Expr = input.parse()?;
        if input.is_empty() { Ok(expr) } else { Err(input.error("expected an operator or `;`")) }
    };
    let parsed = parser.parse2(TokenStream::from_iter(tokens)).map_err(|cause| {
        let span = locate(file, cause.span());
        let message = cause.to_string();
        // syn lists every token that can start a Rust expression.
        let message = if message.contains("one of") { "expected an expression" } else { &message };
        error(if span.end <= start.start { last } else { span }, message)
    })?;
    Reader { file, depth: 0 }.expr(&parsed)
}

pub fn in_list(cursor: &mut Cursor) -> Result<Expr> {
    until(cursor, |token| is_punct(token, ','))
}

pub fn statement(cursor: &mut Cursor) -> Result<Expr> {
    let value = until(cursor, |token| is_punct(token, ';'))?;
    cursor.end_statement()?;
    Ok(value)
}

/// Parses what follows `let`.
pub fn binding(cursor: &mut Cursor) -> Result<Let> {
    let name = cursor.name("a name")?;
    if cursor.punct_at(0, ':') {
        return Err(error(cursor.span(), "`let` takes no type").help("types are inferred"));
    }
    cursor.expect('=')?;
    Ok(Let { name, value: statement(cursor)? })
}

/// Parses the braces of a function.
pub fn body(cursor: &mut Cursor) -> Result<Expr> {
    cursor.group(Delimiter::Brace, "a body in `{ }`", |inner| {
        let mut lets = Vec::new();
        while inner.eat_word("let") {
            lets.push(binding(inner)?);
        }
        let result = until(inner, |token| is_punct(token, ';'))?;
        if !inner.is_empty() {
            return Err(no_result(inner.span()));
        }
        Ok(Expr { span: result.span, kind: ExprKind::Block(lets, Box::new(result)) })
    })
}

pub fn no_result(span: Span) -> Box<Diagnostic> {
    error(span, "a block is any number of `let`s and then its value").help("the value takes no `;`")
}

/// Bounds what `syn` will recurse over, and catches the slips for which its messages are poor.
fn screen(file: u32, tokens: &[TokenTree], depth: usize, count: &mut usize) -> Result<()> {
    for (index, token) in tokens.iter().enumerate() {
        let span = || locate(file, token.span());
        *count += 1;
        if *count > limits::EXPRESSION_TOKENS {
            let excess = over_limit(span(), "tokens in one expression", limits::EXPRESSION_TOKENS);
            return Err(excess.help("name its parts with `let`"));
        }
        let TokenTree::Group(group) = token else { continue };
        if depth == limits::NESTING {
            let open = locate(file, group.span_open());
            return Err(over_limit(open, "nested brackets", limits::NESTING));
        }
        let inner: Vec<_> = group.stream().into_iter().collect();
        let is_index = index > 0 && !matches!(tokens[index - 1], TokenTree::Punct(_));
        let has_comma = inner.iter().any(|token| is_punct(token, ','));
        if group.delimiter() == Delimiter::Bracket && is_index && has_comma {
            let slip = error(span(), "each index takes its own brackets");
            return Err(slip.help("write `[i][j]`"));
        }
        screen(file, &inner, depth + 1, count)?;
    }
    Ok(())
}

/// A literal's value. Table entries keep all of `f64`'s precision.
pub enum Number {
    Int(i64),
    Float(f64),
}

pub fn number(literal: &syn::Lit, span: Span) -> Result<Number> {
    let (digits, suffix, is_float) = match literal {
        syn::Lit::Int(int) => (int.base10_digits(), int.suffix(), false),
        syn::Lit::Float(float) => (float.base10_digits(), float.suffix(), true),
        _ => return Err(error(span, "expected a number")),
    };
    let is_float = match Elem::from_name(suffix) {
        _ if suffix.is_empty() => is_float,
        Some(Elem::F32) => true,
        Some(Elem::Int(32) | Elem::UInt(32)) if !is_float => false,
        _ => return Err(error(span, format!("a number cannot end in `{suffix}`"))),
    };
    let parsed = match is_float {
        true => digits.parse().ok().filter(|x: &f64| (*x as f32).is_finite()).map(Number::Float),
        false => digits.parse().ok().map(Number::Int),
    };
    parsed.ok_or_else(|| error(span, "this number is too large"))
}

struct Reader {
    file: u32,
    depth: usize,
}

impl Reader {
    fn span(&self, syntax: &impl Spanned) -> Span {
        locate(self.file, syntax.span())
    }

    fn name(&self, ident: &syn::Ident) -> Name {
        Name { text: ident.to_string(), span: locate(self.file, ident.span()) }
    }

    fn unsupported(&self, syntax: &impl Spanned, what: &str) -> Box<Diagnostic> {
        error(self.span(syntax), format!("the language has no {what}"))
    }

    fn expr(&mut self, expr: &syn::Expr) -> Result<Expr> {
        if self.depth == limits::EXPRESSION_DEPTH {
            let excess = over_limit(self.span(expr), "chained operators", limits::EXPRESSION_DEPTH);
            return Err(excess.help("name its parts with `let`"));
        }
        self.depth += 1;
        let read = self.read(expr);
        self.depth -= 1;
        read
    }

    fn read(&mut self, expr: &syn::Expr) -> Result<Expr> {
        match expr {
            syn::Expr::Lit(literal) => self.literal(&literal.lit),
            syn::Expr::Path(path) if path.path.segments.len() == 2 => self.constant(&path.path),
            syn::Expr::Path(_) => {
                let name = self.plain_name(expr)?;
                Ok(Expr { span: name.span, kind: ExprKind::Name(name.text) })
            }
            syn::Expr::Paren(paren) => {
                let span = locate(self.file, paren.paren_token.span.join());
                Ok(Expr { span, ..self.expr(&paren.expr)? })
            }
            syn::Expr::Unary(unary) => self.unary(unary),
            syn::Expr::Binary(binary) => self.binary(binary),
            syn::Expr::Cast(cast) => self.cast(cast),
            syn::Expr::Call(call) => self.call(call),
            syn::Expr::MethodCall(call) => {
                let arguments = [&*call.receiver].into_iter().chain(&call.args);
                let arguments: Vec<_> = arguments.map(|a| self.expr(a)).collect::<Result<_>>()?;
                let span = arguments[0].span.to(locate(self.file, call.paren_token.span.close()));
                Ok(Expr { span, kind: ExprKind::Call(self.name(&call.method), arguments) })
            }
            syn::Expr::Index(index) => self.index(index),
            syn::Expr::If(choice) => self.choice(choice),
            syn::Expr::Block(block) => self.block(&block.block),
            syn::Expr::Field(_) => Err(self
                .unsupported(expr, "`.` for fields")
                .help("a field goes by its own name, whatever record holds it")),
            syn::Expr::Assign(_) => {
                Err(self.unsupported(expr, "assignment").help("`let` names a value, `==` compares"))
            }
            syn::Expr::Tuple(_) => {
                Err(error(self.span(expr), "only a kernel's results form a tuple")
                    .help("name them in its type, as in `-> (a: f16[M, N], b: f32[M])`"))
            }
            syn::Expr::Match(_) => {
                Err(self.unsupported(expr, "`match`").help("use `if` or a table"))
            }
            _ => Err(self.unsupported(expr, "expression of this kind")),
        }
    }

    fn plain_name(&self, expr: &syn::Expr) -> Result<Name> {
        let ident = if let syn::Expr::Path(path) = expr { path.path.get_ident() } else { None };
        ident.map(|ident| self.name(ident)).ok_or_else(|| error(self.span(expr), "expected a name"))
    }

    fn constant(&self, path: &syn::Path) -> Result<Expr> {
        let [ty, name] = [0, 1].map(|at| path.segments[at].ident.to_string());
        let span = self.span(path);
        match (&*ty, &*name) {
            ("f32", "INFINITY") => Ok(f32::INFINITY),
            ("f32", "NEG_INFINITY") => Ok(f32::NEG_INFINITY),
            _ => Err(error(span, "the constants are `f32::INFINITY` and `f32::NEG_INFINITY`")),
        }
        .map(|value| Expr { kind: ExprKind::Float(value), span })
    }

    fn literal(&self, literal: &syn::Lit) -> Result<Expr> {
        let span = locate(self.file, literal.span());
        let kind = match literal {
            syn::Lit::Bool(truth) => ExprKind::Bool(truth.value),
            _ => match number(literal, span)? {
                Number::Int(value) => ExprKind::Int(value),
                Number::Float(value) => ExprKind::Float(value as f32),
            },
        };
        Ok(Expr { kind, span })
    }

    fn unary(&mut self, unary: &syn::ExprUnary) -> Result<Expr> {
        let op = match unary.op {
            syn::UnOp::Neg(_) => Unary::Neg,
            syn::UnOp::Not(_) => Unary::Not,
            _ => return Err(self.unsupported(&unary.op, "pointers")),
        };
        let operand = self.expr(&unary.expr)?;
        let span = self.span(&unary.op).to(operand.span);
        Ok(Expr { span, kind: ExprKind::Unary(op, Box::new(operand)) })
    }

    fn binary(&mut self, binary: &syn::ExprBinary) -> Result<Expr> {
        use syn::BinOp;
        let op = match binary.op {
            BinOp::Add(_) => Binary::Add,
            BinOp::Sub(_) => Binary::Sub,
            BinOp::Mul(_) => Binary::Mul,
            BinOp::Div(_) => Binary::Div,
            BinOp::Rem(_) => Binary::Rem,
            BinOp::Shl(_) => Binary::Shl,
            BinOp::Shr(_) => Binary::Shr,
            BinOp::BitAnd(_) | BinOp::And(_) => Binary::And,
            BinOp::BitOr(_) | BinOp::Or(_) => Binary::Or,
            BinOp::BitXor(_) => Binary::Xor,
            BinOp::Eq(_) => Binary::Eq,
            BinOp::Ne(_) => Binary::Ne,
            BinOp::Lt(_) => Binary::Lt,
            BinOp::Le(_) => Binary::Le,
            BinOp::Gt(_) => Binary::Gt,
            BinOp::Ge(_) => Binary::Ge,
            _ => return Err(self.unsupported(&binary.op, "assignment")),
        };
        let operands = Box::new([self.expr(&binary.left)?, self.expr(&binary.right)?]);
        let span = operands[0].span.to(operands[1].span);
        let kind = match binary.op {
            BinOp::And(_) | BinOp::Or(_) => ExprKind::Logical(op, operands),
            _ => ExprKind::Binary(op, operands),
        };
        Ok(Expr { kind, span })
    }

    fn cast(&mut self, cast: &syn::ExprCast) -> Result<Expr> {
        let ident = if let syn::Type::Path(ty) = &*cast.ty { ty.path.get_ident() } else { None };
        let ty = self.name(ident.ok_or_else(|| error(self.span(&cast.ty), "expected a type"))?);
        let operand = self.expr(&cast.expr)?;
        Ok(Expr { span: operand.span.to(ty.span), kind: ExprKind::Cast(Box::new(operand), ty) })
    }

    fn call(&mut self, call: &syn::ExprCall) -> Result<Expr> {
        let span = self.span(&call.func).to(locate(self.file, call.paren_token.span.close()));
        let mut arguments: Vec<_> =
            call.args.iter().map(|a| self.expr(a)).collect::<Result<_>>()?;
        let kind = match &*call.func {
            syn::Expr::Path(path) if path.path.segments.len() == 2 => {
                let segments = &path.path.segments;
                if segments[1].ident != "from_bits" || arguments.len() != 1 {
                    return Err(error(span, "a type's only function is `from_bits(x)`"));
                }
                ExprKind::FromBits(self.name(&segments[0].ident), Box::new(arguments.remove(0)))
            }
            function => ExprKind::Call(self.plain_name(function)?, arguments),
        };
        Ok(Expr { kind, span })
    }

    fn index(&mut self, index: &syn::ExprIndex) -> Result<Expr> {
        let (axis, value) = match &*index.index {
            syn::Expr::Assign(assign) => (Some(self.plain_name(&assign.left)?), &*assign.right),
            value => (None, value),
        };
        let operands = Box::new([self.expr(&index.expr)?, self.expr(value)?]);
        let span = operands[0].span.to(locate(self.file, index.bracket_token.span.close()));
        Ok(Expr { span, kind: ExprKind::Index(operands, axis) })
    }

    fn choice(&mut self, choice: &syn::ExprIf) -> Result<Expr> {
        let keyword = locate(self.file, choice.if_token.span);
        let Some((_, otherwise)) = &choice.else_branch else {
            return Err(error(keyword, "this `if` has no `else`").help("both cases need a value"));
        };
        let parts =
            [self.expr(&choice.cond)?, self.block(&choice.then_branch)?, self.expr(otherwise)?];
        Ok(Expr { span: keyword.to(parts[2].span), kind: ExprKind::If(Box::new(parts)) })
    }

    fn block(&mut self, block: &syn::Block) -> Result<Expr> {
        let span = locate(self.file, block.brace_token.span.join());
        let Some((syn::Stmt::Expr(result, None), statements)) = block.stmts.split_last() else {
            return Err(no_result(span));
        };
        let mut lets = Vec::new();
        for statement in statements {
            let syn::Stmt::Local(local) = statement else {
                return Err(no_result(self.span(statement)));
            };
            match (&local.pat, &local.init) {
                (syn::Pat::Ident(name), Some(init)) if init.diverge.is_none() => {
                    lets.push(Let { name: self.name(&name.ident), value: self.expr(&init.expr)? });
                }
                _ => return Err(error(self.span(local), "expected `let name = value;`")),
            }
        }
        Ok(Expr { span, kind: ExprKind::Block(lets, Box::new(self.expr(result)?)) })
    }
}
