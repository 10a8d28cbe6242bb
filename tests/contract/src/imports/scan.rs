//! Finds the paths that one source file mentions. It reads tokens, so it sees inside macros, and
//! sees no comment or string.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Delimiter, Spacing, TokenStream, TokenTree};

pub type Path = Vec<String>;

/// An inline `mod` counts as part of its file, and every path is relative to the file's module.
#[derive(Default)]
pub struct Source {
    /// The paths in `use` trees.
    pub uses: BTreeSet<Path>,
    /// Every other path, single names included.
    pub mentions: BTreeSet<Path>,
    /// What each name that a `use` brings in stands for.
    pub imported: BTreeMap<String, Path>,
    /// The modules in `use MODULE::*`.
    pub globs: Vec<Path>,
    /// The names of the file's own items.
    pub defined: BTreeSet<String>,
}

const ITEM_KEYWORDS: [&str; 8] =
    ["const", "enum", "fn", "static", "struct", "trait", "type", "union"];

enum Token {
    Word(String),
    /// `::`.
    Separator,
    Punctuation(char),
    Group(Delimiter, Vec<Token>),
    Literal,
}
use Token::*;

fn tokens(stream: TokenStream) -> Vec<Token> {
    let mut tokens = Vec::new();
    let mut trees = stream.into_iter().peekable();
    let is_colon = |tree: &TokenTree| matches!(tree, TokenTree::Punct(p) if p.as_char() == ':');
    while let Some(tree) = trees.next() {
        tokens.push(match tree {
            TokenTree::Ident(word) => Word(word.to_string()),
            TokenTree::Group(group) => Group(group.delimiter(), self::tokens(group.stream())),
            TokenTree::Literal(_) => Literal,
            TokenTree::Punct(mark) => match (mark.as_char(), mark.spacing()) {
                // `$crate` is `crate`.
                ('$', _) => continue,
                (':', Spacing::Joint) if trees.next_if(is_colon).is_some() => Separator,
                (other, _) => Punctuation(other),
            },
        });
    }
    tokens
}

impl Source {
    pub fn scan(text: &str) -> Self {
        let mut source = Self::default();
        let tokens = tokens(text.parse().unwrap());
        for pair in tokens.windows(2) {
            if let [Word(keyword), Word(name)] = pair
                && ITEM_KEYWORDS.contains(&keyword.as_str())
            {
                source.defined.insert(name.clone());
            }
        }
        source.code(&tokens, 0);
        source
    }

    /// `depth` is the number of inline modules around the tokens.
    fn code(&mut self, mut tokens: &[Token], depth: usize) {
        while let [_, after_first @ ..] = tokens {
            tokens = match tokens {
                // `pub(in crate::heap)` imports nothing, but `pub (crate::heap::Heap, u8)` does.
                [Word(word), Group(Delimiter::Parenthesis, scope), rest @ ..]
                    if word == "pub" && matches!(&scope[..], [Word(word), ..] if word == "in") =>
                {
                    rest
                }
                [Word(word), Word(_), Group(Delimiter::Brace, body), rest @ ..]
                    if word == "mod" =>
                {
                    self.code(body, depth + 1);
                    rest
                }
                [Word(word), tree @ ..] if word == "use" => self.use_tree(Vec::new(), tree, depth),
                // A field or a method.
                [Punctuation('.'), Word(_), rest @ ..] if !matches!(rest, [Separator, ..]) => rest,
                [Word(_), ..] => {
                    let (path, rest) = take_path(Vec::new(), tokens);
                    self.mentions.insert(from_file(path, depth));
                    rest
                }
                [Group(_, inner), rest @ ..] => {
                    self.code(inner, depth);
                    rest
                }
                _ => after_first,
            };
        }
    }

    /// Returns the tokens that follow the tree.
    fn use_tree<'a>(&mut self, prefix: Path, tokens: &'a [Token], depth: usize) -> &'a [Token] {
        let (mut path, rest) = take_path(prefix, tokens);
        if let [Group(Delimiter::Brace, branches), rest @ ..] = rest {
            let branches = branches.split(|token| matches!(token, Punctuation(',')));
            for branch in branches.filter(|branch| !branch.is_empty()) {
                self.use_tree(path.clone(), branch, depth);
            }
            return rest;
        }
        path.pop_if(|last| last == "self");
        let path = from_file(path, depth);
        match (rest, path.last()) {
            ([Punctuation('*'), ..], _) => self.globs.push(path.clone()),
            // `as NAME`, or else the last name in the path.
            ([Word(_), Word(name), ..], _) | (_, Some(name)) => {
                self.imported.entry(name.clone()).or_insert_with(|| path.clone());
            }
            (_, None) => {}
        }
        self.uses.insert(path);
        rest
    }
}

/// Adds the leading `a::b::c` of `tokens` to `path`, and returns what follows it.
fn take_path(mut path: Path, mut tokens: &[Token]) -> (Path, &[Token]) {
    while let [Word(name), rest @ ..] = tokens {
        path.push(name.clone());
        match rest {
            [Separator, rest @ ..] => tokens = rest,
            _ => return (path, rest),
        }
    }
    (path, tokens)
}

/// Rewrites a path from inside `depth` inline modules as the file itself would write it.
fn from_file(mut path: Path, depth: usize) -> Path {
    let inline = path.iter().take(depth).take_while(|name| *name == "super");
    let inline = inline.count();
    path[..inline].fill("self".into());
    path
}
