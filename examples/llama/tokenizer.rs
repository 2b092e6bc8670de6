//! Text to tokens and back, by the byte-pair vocabulary in a GGUF file.

use crate::Result;
use fancy_regex::Regex;
use gemmc_checkpoint::{Metadata, Value};
use std::collections::HashMap;

/// GGUF's types of token that stand for themselves wherever they occur: control and user-defined.
const SPECIAL: [u64; 2] = [3, 4];
/// SentencePiece's space.
const SPACE: &str = "\u{2581}";

pub struct Tokenizer {
    pieces: Vec<String>,
    ids: HashMap<String, u32>,
    specials: Vec<u32>,
    start: Option<u32>,
    scheme: Scheme,
}

enum Scheme {
    /// Words are cut by each pattern in turn. Their bytes then merge by the rank of each pair.
    Bytes { patterns: Vec<Regex>, ranks: HashMap<String, usize>, takes_whole_words: bool },
    /// SentencePiece: characters merge by the score of what they make.
    Scores(Vec<f64>),
}

fn patterns(kind: &str) -> Result<Vec<Regex>> {
    let spaces = r"\s+(?!\S)|\s+";
    let first =
        format!(r"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{spaces}");
    let later = |digits: u32| {
        let words = r"'(?i:[stmd]|re|ve|ll)|[^\r\n\p{L}\p{N}]?\p{L}+";
        format!(r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{spaces}")
    };
    let patterns = match kind {
        "gpt-2" => vec![first],
        "smollm" => vec![r"\p{N}|\P{N}+".into(), first],
        "qwen2" => vec![later(1)],
        "llama-bpe" => vec![later(3)],
        _ => {
            return Err(
                format!("this engine cannot cut words as `{kind}` does; give tokens").into()
            );
        }
    };
    patterns.iter().map(|it| Ok(Regex::new(it)?)).collect()
}

/// The character that stands for a byte. Those that do not print come after the 256 that might.
fn letter(byte: u8) -> char {
    let prints = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let moved = || char::from_u32(256 + (0..byte).filter(|it| !prints(it)).count() as u32);
    if prints(&byte) { byte.into() } else { moved().unwrap_or_default() }
}

/// Joins the neighbours of the lowest rank, until none have one.
fn merged(word: &str, rank: impl Fn(&str, &str) -> Option<f64>) -> Vec<String> {
    let mut pieces = Vec::from_iter(word.chars().map(String::from));
    loop {
        let ranked =
            (1..pieces.len()).filter_map(|at| Some((rank(&pieces[at - 1], &pieces[at])?, at)));
        let Some((_, at)) = ranked.min_by(|a, b| a.0.total_cmp(&b.0)) else { return pieces };
        let second = pieces.remove(at);
        pieces[at - 1] += &second;
    }
}

impl Tokenizer {
    pub fn new(metadata: &Metadata) -> Result<Tokenizer> {
        let get = |name: &str| metadata.get(&format!("tokenizer.ggml.{name}"));
        let list = |name| match get(name) {
            Some(Value::Array(array)) => Ok(array.iter()),
            _ => Err(format!("the model has no `tokenizer.ggml.{name}`; give tokens")),
        };
        let text = |value: Value| value.text().unwrap_or_default().to_string();
        let kind = get("pre").and_then(Value::text).unwrap_or("gpt-2");
        let scheme = match get("model").and_then(Value::text) {
            Some("llama") => Scheme::Scores(list("scores")?.filter_map(|it| it.float()).collect()),
            _ => Scheme::Bytes {
                ranks: list("merges")?.map(text).zip(0..).collect(),
                patterns: patterns(kind)?,
                takes_whole_words: kind == "llama-bpe",
            },
        };
        let has_start = match get("add_bos_token") {
            Some(&Value::Bool(given)) => given,
            _ => kind == "llama-bpe" || matches!(scheme, Scheme::Scores(_)),
        };
        let pieces = Vec::from_iter(list("tokens")?.map(text));
        let kinds =
            list("token_type")?.zip(0..).zip(&pieces).filter(|(_, piece)| !piece.is_empty());
        let is_special = |kind: &Value| kind.integer().is_some_and(|it| SPECIAL.contains(&it));
        Ok(Tokenizer {
            specials: kinds.filter_map(|((kind, id), _)| is_special(&kind).then_some(id)).collect(),
            start: get("bos_token_id")
                .and_then(Value::integer)
                .filter(|_| has_start)
                .map(|id| id as u32),
            ids: pieces.iter().cloned().zip(0..).collect(),
            pieces,
            scheme,
        })
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(self.start);
        while !text.is_empty() {
            let found = self.specials.iter().filter_map(|&id| {
                let piece = &self.pieces[id as usize];
                Some((text.find(piece)?, piece.len(), id))
            });
            let special = found.min_by_key(|&(at, length, _)| (at, usize::MAX - length));
            let (at, length) = special.map_or((text.len(), 0), |it| (it.0, it.1));
            for piece in self.pieces_of(&text[..at])? {
                tokens.push(
                    *self.ids.get(&piece).ok_or(format!("the model has no token for `{piece}`"))?,
                );
            }
            tokens.extend(special.map(|it| it.2));
            text = &text[at + length..];
        }
        Ok(tokens)
    }

    fn pieces_of(&self, text: &str) -> Result<Vec<String>> {
        match &self.scheme {
            _ if text.is_empty() => Ok(Vec::new()),
            Scheme::Scores(scores) => {
                let rank = |a: &str, b: &str| {
                    Some(-scores.get(*self.ids.get(&format!("{a}{b}"))? as usize)?)
                };
                let known = |piece: String| match self.ids.contains_key(&piece) {
                    true => vec![piece],
                    false => piece.bytes().map(|byte| format!("<0x{byte:02X}>")).collect(),
                };
                Ok(merged(&format!(" {text}").replace(' ', SPACE), rank)
                    .into_iter()
                    .flat_map(known)
                    .collect())
            }
            Scheme::Bytes { patterns, ranks, takes_whole_words } => {
                let mut words = vec![text];
                for pattern in patterns {
                    let found = words.into_iter().flat_map(|word| pattern.find_iter(word));
                    words = found.map(|it| Ok(it?.as_str())).collect::<Result<_>>()?;
                }
                let rank = |a: &str, b: &str| Some(*ranks.get(&format!("{a} {b}"))? as f64);
                let pieces = |word: &str| match String::from_iter(word.bytes().map(letter)) {
                    word if *takes_whole_words && self.ids.contains_key(&word) => vec![word],
                    word => merged(&word, rank),
                };
                Ok(words.into_iter().flat_map(pieces).collect())
            }
        }
    }

    /// A token's bytes, which may be only part of a character.
    pub fn decode(&self, token: u32) -> Vec<u8> {
        let piece = self.pieces.get(token as usize).map_or("", String::as_str);
        let byte = || u8::from_str_radix(piece.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
        match self.scheme {
            _ if self.specials.contains(&token) => piece.into(),
            Scheme::Scores(_) => {
                byte().map_or_else(|| piece.replace(SPACE, " ").into(), |it| vec![it])
            }
            Scheme::Bytes { .. } => {
                piece.chars().filter_map(|it| (0..=255).find(|&byte| letter(byte) == it)).collect()
            }
        }
    }
}
