//! Finds and reads a TOML file, however an editor has saved it.

use super::Entry;
use crate::{Error, Result};
use std::io::Read;
use std::path::{Path, PathBuf};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Of both formats.
pub(super) const VERSION: u32 = 1;
const LONGEST: u64 = 1 << 20;

pub(super) struct Item {
    /// In lower case.
    pub key: String,
    pub line: usize,
    pub value: Content,
}

pub(super) enum Content {
    /// A string, a number or a boolean.
    Text(String),
    /// An array. Its items have its key.
    List(Vec<Item>),
    Table(Vec<Item>),
}

pub(super) struct Document {
    pub path: PathBuf,
    /// In the order of their lines, without the version.
    pub items: Vec<Item>,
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
    match entry.text.to_ascii_lowercase().as_str() {
        "none" | "" => None,
        "auto" => users(name)
            .into_iter()
            .chain([Path::new("/etc/sinew").join(name)])
            .find(|path| path.is_file()),
        _ => Some(entry.text.clone().into()),
    }
}

pub(super) fn read(entry: &Entry, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(LONGEST + 1).read_to_end(&mut bytes));
    let problem = match read {
        Ok(length) if length as u64 <= LONGEST => return Ok(bytes),
        Ok(_) => "it is over 1 MiB long".into(),
        Err(error) => error.to_string(),
    };
    Err(entry
        .refuse(format!("cannot read {}: {problem}; name another file, or none", path.display())))
}

/// The text of a file. Windows may save UTF-16, or put a mark in front.
pub fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit)))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// TOML has its three bare words in lower case only.
fn with_plain_words(line: &str) -> String {
    let value =
        line.split('#').next().and_then(|line| line.split_once('=')).map(|pair| pair.1.trim());
    match value.is_some_and(|value| {
        ["true", "false", "inf"].iter().any(|word| word.eq_ignore_ascii_case(value))
    }) {
        true => line.to_ascii_lowercase(),
        false => line.into(),
    }
}

/// The offsets at which lines end.
struct Lines(Vec<usize>);

impl Lines {
    fn at(&self, offset: usize) -> usize {
        1 + self.0.partition_point(|&end| end < offset)
    }

    fn table(&self, table: &DeTable<'_>) -> Vec<Item> {
        let item = |(key, value): (&Spanned<std::borrow::Cow<'_, str>>, _)| Item {
            line: self.at(key.span().start),
            ..self.item(&key.get_ref().to_ascii_lowercase(), value)
        };
        let mut items = Vec::from_iter(table.iter().map(item));
        items.sort_by_key(|item| item.line);
        items
    }

    fn item(&self, key: &str, value: &Spanned<DeValue<'_>>) -> Item {
        let content = match value.get_ref() {
            DeValue::String(text) => Content::Text(text.trim().into()),
            DeValue::Integer(number) => Content::Text(number.to_string()),
            DeValue::Float(number) => Content::Text(number.to_string()),
            DeValue::Boolean(truth) => Content::Text(truth.to_string()),
            DeValue::Datetime(time) => Content::Text(time.to_string()),
            DeValue::Array(values) => {
                Content::List(values.iter().map(|value| self.item(key, value)).collect())
            }
            DeValue::Table(table) => Content::Table(self.table(table)),
        };
        Item { key: key.into(), line: self.at(value.span().start), value: content }
    }
}

impl Document {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Document> {
        let text = decode(bytes).replace("\r\n", "\n");
        let text = Vec::from_iter(text.split(['\n', '\r']).map(with_plain_words)).join("\n");
        let lines = Lines(text.match_indices('\n').map(|found| found.0).collect());
        let mut document = Document { path: path.into(), items: Vec::new() };
        let table = DeTable::parse(&text).map_err(|error| {
            let line = lines.at(error.span().map_or(0, |span| span.start));
            document.damaged(
                line,
                format!("{}. A line is name = \"value\", or a # comment", error.message()),
            )
        })?;
        document.items = lines.table(table.get_ref());
        for item in Vec::from_iter(document.items.extract_if(.., |item| item.key == "version")) {
            let version = document.text(&item)?;
            if version.parse() != Ok(VERSION) {
                let problem = format!(
                    "its version is {version}, and this Sinew reads {VERSION}; use a later Sinew, or another file"
                );
                return Err(document.damaged(item.line, problem));
            }
        }
        Ok(document)
    }

    pub fn damaged(&self, line: usize, problem: impl ToString) -> Error {
        Error::File { path: self.path.clone(), line, problem: problem.to_string() }
    }

    pub fn text<'a>(&self, item: &'a Item) -> Result<&'a str> {
        let Content::Text(text) = &item.value else {
            return Err(self.damaged(
                item.line,
                format!("{} takes a value, not a section or a list", item.key),
            ));
        };
        match text.contains(char::REPLACEMENT_CHARACTER) {
            true => {
                Err(self.damaged(item.line, "this value is not in UTF-8; save the file as UTF-8"))
            }
            false => Ok(text),
        }
    }
}

impl Item {
    /// The items of a list, or else just this one.
    pub fn each(&self) -> &[Item] {
        if let Content::List(items) = &self.value { items } else { std::slice::from_ref(self) }
    }
}
