//! Finds and reads a TOML file, however an editor has saved it.

use super::Entry;
use crate::{Error, Result};
use sinew_core::config::Kind;
use std::io::Read;
use std::path::{Path, PathBuf};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Of both formats.
pub(super) const VERSION: u32 = 1;
const LONGEST: u64 = 1 << 20;

pub(super) type Node<'a> = Spanned<DeValue<'a>>;

pub(super) struct Document<'a> {
    path: &'a Path,
    text: String,
    line_ends: Vec<usize>,
}

/// The user's own file of this name, whether or not it exists.
pub(super) fn users(name: &str) -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
    Some(folder?.join("sinew").join(name))
}

/// The file that a setting stands for. With `auto` that is the user's or else the site's, if either exists.
pub(super) fn find(entry: &Entry, name: &str) -> Option<PathBuf> {
    let usual = [users(name), Some(Path::new("/etc/sinew").join(name))];
    match entry.text.to_ascii_lowercase().as_str() {
        "none" | "" => None,
        "auto" => usual.into_iter().flatten().find(|path| path.is_file()),
        _ => Some(entry.text.clone().into()),
    }
}

pub(super) fn read(entry: &Entry, path: &Path) -> Result<Vec<u8>> {
    let (file, mut bytes) = (std::fs::File::open(path), Vec::new());
    let problem = match file.and_then(|file| file.take(LONGEST + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= LONGEST => return Ok(bytes),
        Ok(_) => "it is over 1 MiB long".into(),
        Err(error) => error.to_string(),
    };
    let path = path.display();
    Err(entry.refuse(format!("cannot read {path}: {problem}; name another file, or none")))
}

/// The text of a file: UTF-8, or what its byte-order mark says.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// TOML has its three bare words in lower case only.
fn lower_bare_words(line: &str) -> String {
    let value = line.split('#').next().and_then(|line| line.split_once('='));
    match value.map(|pair| pair.1.trim().to_ascii_lowercase()).as_deref() {
        Some("true" | "false" | "inf") => line.to_ascii_lowercase(),
        _ => line.into(),
    }
}

/// A table's keys, in lower case, and their values, in the order of their lines.
pub(super) fn fields(table: DeTable<'_>) -> Vec<(String, Node<'_>)> {
    let fields = table.into_iter().map(|(key, node)| (key.get_ref().to_ascii_lowercase(), node));
    let mut fields = Vec::from_iter(fields);
    fields.sort_by_key(|field| field.1.span().start);
    fields
}

/// The items of a list, or else just this value.
pub(super) fn items<'a, 'b>(node: &'a Node<'b>) -> &'a [Node<'b>] {
    node.get_ref().as_array().map_or(std::slice::from_ref(node), |items| items)
}

impl<'a> Document<'a> {
    pub fn new(path: &'a Path, bytes: &[u8]) -> Document<'a> {
        let text = decode(bytes).replace("\r\n", "\n");
        let text = Vec::from_iter(text.split(['\n', '\r']).map(lower_bare_words)).join("\n");
        Document { path, line_ends: text.match_indices('\n').map(|end| end.0).collect(), text }
    }

    /// The [`fields`] of the whole file, without its version.
    pub fn parse(&self) -> Result<Vec<(String, Node<'_>)>> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            let problem =
                format!("{}. A line is name = \"value\", or a # comment", error.message());
            self.damaged(&Spanned::new(error.span().unwrap_or_default(), ()), problem)
        })?;
        let mut fields = fields(table.into_inner());
        for (key, node) in fields.extract_if(.., |field| field.0 == "version") {
            let version = self.text(&key, &node)?;
            if version.parse() != Ok(VERSION) {
                let problem = format!("its version is {version}, and this Sinew reads {VERSION}");
                return Err(self.damaged(&node, problem + "; use a later Sinew, or another file"));
            }
        }
        Ok(fields)
    }

    pub fn line<T>(&self, node: &Spanned<T>) -> usize {
        1 + self.line_ends.partition_point(|&end| end < node.span().start)
    }

    pub fn damaged<T>(&self, node: &Spanned<T>, problem: impl Into<String>) -> Error {
        Error::File { path: self.path.into(), line: self.line(node), problem: problem.into() }
    }

    /// A string, a number or a boolean.
    pub fn text(&self, key: &str, node: &Node<'_>) -> Result<String> {
        match node.get_ref() {
            DeValue::Array(_) | DeValue::Table(_) => {
                Err(self.damaged(node, format!("{key} takes a value, not a section or a list")))
            }
            DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(self.damaged(node, "this value is not in UTF-8; save the file as UTF-8"))
            }
            DeValue::String(text) => Ok(text.trim().into()),
            _ => Ok(self.text[node.span()].replace('_', "")),
        }
    }

    /// A value or a list of them, as an environment variable of this `kind` would have it.
    pub fn setting(&self, key: &str, node: &Node<'_>, kind: Kind) -> Result<String> {
        let parts = items(node).iter().map(|item| self.text(key, item));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let has_entries = matches!(kind, Kind::Scores(_) | Kind::Protocols);
        let text = parts.join(if has_entries { "#" } else { "," });
        let Some(invalid) = kind.check(&text).err().filter(|_| !text.is_empty()) else {
            return Ok(text);
        };
        let wrong = parts.iter().position(|part| kind.check(part).is_err());
        let node = wrong.map_or(node, |at| &items(node)[at]);
        // The mistake in an entry is quoted already.
        let what =
            if has_entries { String::new() } else { format!("{key} = {text:?} is not valid: ") };
        Err(self.damaged(node, format!("{what}{invalid}")))
    }
}
