//! What `sinew tune` has found. One file may hold several kinds of hardware and shapes of job.

use super::Entry;
use super::document::{self, Content, Document, Item, VERSION};
use crate::sys::machine;
use crate::{Error, Result};
use sinew_core::coll::select::Layout;
use sinew_core::config::Kind;
use std::path::{Path, PathBuf};

pub(super) const NAME: &str = "profile.toml";

/// What one job has found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Measured {
    /// What its ranks ran on.
    pub hardware: String,
    /// How many there were.
    pub ranks: u32,
    /// On how many nodes.
    pub nodes: u32,
    /// Whether they outnumbered their processors.
    pub oversubscribed: bool,
    /// Whether it has measured only short all-to-all traffic.
    pub partial: bool,
    /// Entries as in `SINEW_PROTO_TUNE`, for the sizes at which the default was not the fastest.
    pub protocols: String,
    /// The same, as in `SINEW_COLL_TUNE`.
    pub collectives: String,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Profile(pub Vec<Measured>);

pub fn hardware() -> String {
    let cards = crate::sys::cards::cards().len();
    let cards = if cards > 0 { format!(", {cards} RDMA cards") } else { String::new() };
    format!("{}, {} processors{cards}", machine::processor(), machine::online())
}

impl Measured {
    fn parse(document: &Document, section: &Item) -> Result<Measured> {
        let Content::Table(items) = &section.value else {
            return Err(document.damaged(section.line, "expected [[measured]]"));
        };
        let mut measured = Measured::default();
        for item in items {
            let wrong = |expected: &str| {
                document.damaged(item.line, format!("{} must be {expected}", item.key))
            };
            let count = || {
                document
                    .text(item)?
                    .parse()
                    .ok()
                    .filter(|&count| count > 0)
                    .ok_or_else(|| wrong("a number above 0"))
            };
            let truth = || document.text(item)?.parse().map_err(|_| wrong("true or false"));
            let entries = |kind: Kind| -> Result<String> {
                let checked = item.each().iter().map(|part| {
                    let text = document.text(part)?;
                    kind.parse(text).map_err(|invalid| document.damaged(part.line, invalid))?;
                    Ok(text.to_ascii_lowercase().replace(char::is_whitespace, ""))
                });
                Ok(checked.collect::<Result<Vec<_>>>()?.join("#"))
            };
            match item.key.as_str() {
                "hardware" => measured.hardware = document.text(item)?.into(),
                "ranks" => measured.ranks = count()?,
                "nodes" => measured.nodes = count()?,
                "crowded" => measured.oversubscribed = truth()?,
                "partial" => measured.partial = truth()?,
                "protocols" => measured.protocols = entries(Kind::Picks)?,
                "collectives" => measured.collectives = entries(Kind::Tune)?,
                _ => {
                    return Err(wrong(
                        "hardware, ranks, nodes, crowded, partial, protocols or collectives",
                    ));
                }
            }
        }
        match measured.hardware.is_empty() || measured.ranks == 0 || measured.nodes == 0 {
            true => {
                Err(document
                    .damaged(section.line, "this section lacks its hardware, ranks or nodes"))
            }
            false => Ok(measured),
        }
    }

    fn is_of(&self, hardware: &str) -> bool {
        self.hardware.eq_ignore_ascii_case(hardware)
    }
}

impl Profile {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Profile> {
        let sections = Document::parse(path, bytes).and_then(|document| {
            let sections = document.items.iter().flat_map(Item::each);
            let parse = |section: &Item| match section.key == "measured" {
                true => Measured::parse(&document, section),
                false => {
                    Err(document.damaged(section.line, format!("a profile has no {}", section.key)))
                }
            };
            sections.map(parse).collect()
        });
        sections.map(Profile).map_err(|mut error| {
            if let Error::File { problem, .. } = &mut error {
                *problem +=
                    ". Mend it, or delete it and run `sinew tune`; SINEW_PROFILE=none does without";
            }
            error
        })
    }

    /// What the file has for this hardware. If it has only for other, that is added to `warnings`.
    pub(super) fn load(entry: &Entry, path: &Path, warnings: &mut Vec<String>) -> Result<Profile> {
        let (Profile(mut all), here) =
            (Profile::parse(path, &document::read(entry, path)?)?, hardware());
        let other = all.extract_if(.., |measured| !measured.is_of(&here)).last();
        warnings.extend(other.filter(|_| all.is_empty()).map(|other| {
            format!("{} is ignored, as it was measured on other hardware ({}) than this ({here}); `sinew tune` adds this to it", path.display(), other.hardware)
        }));
        Ok(Profile(all))
    }

    /// The protocols of the job that was most like this one. A partial one's lie over those of the nearest whole one.
    pub fn protocols(&self, ranks: usize, oversubscribed: bool) -> String {
        let alike = self.0.iter().filter(|measured| measured.oversubscribed == oversubscribed);
        // A job on several nodes has measured the real network.
        let distance = |measured: &&Measured| {
            (ranks.abs_diff(measured.ranks as usize), measured.partial, measured.nodes == 1)
        };
        let whole = alike.clone().filter(|measured| !measured.partial).min_by_key(distance);
        let over = alike.min_by_key(distance).filter(|measured| measured.partial);
        let texts = whole.into_iter().chain(over).map(|measured| &*measured.protocols);
        Vec::from_iter(texts.filter(|text| !text.is_empty())).join("#")
    }

    /// Which of its jobs had as many nodes as a team, and as many ranks or under twice that.
    pub fn alike(&self, layout: &Layout) -> Option<&Measured> {
        let fits = |measured: &&Measured| {
            (measured.nodes, measured.oversubscribed) == (layout.nodes, layout.oversubscribed)
                && (measured.ranks / 2 + 1..=measured.ranks).contains(&layout.ranks)
        };
        self.0.iter().filter(fits).min_by_key(|measured| (measured.partial, measured.ranks))
    }

    /// Equal for profiles that choose collectives alike.
    pub fn digest(&self) -> u64 {
        let choices = self
            .0
            .iter()
            .map(|all| (all.ranks, all.nodes, all.oversubscribed, all.partial, &all.collectives));
        machine::digest(&[format!("{:?}", Vec::from_iter(choices)).as_bytes()])
    }

    /// The file that `sinew tune` writes, and what is in it.
    pub fn to_update(entry: &Entry) -> Result<(PathBuf, Profile)> {
        let is_auto = entry.text.eq_ignore_ascii_case("auto");
        let path = if is_auto { document::users(NAME) } else { document::find(entry, NAME) };
        let path = path.ok_or_else(|| {
            entry.refuse("there is nowhere to save a profile; set it to a file's path, or set HOME")
        })?;
        let profile = if path.exists() {
            Profile::parse(&path, &document::read(entry, &path)?)?
        } else {
            Profile::default()
        };
        Ok((path, profile))
    }

    /// It takes the place of an earlier one of the same hardware and shape, unless only that one is whole.
    pub fn add(&mut self, new: Measured) {
        let shape = |measured: &Measured| (measured.nodes, measured.ranks, measured.oversubscribed);
        let is_like = |old: &Measured| old.is_of(&new.hardware) && shape(old) == shape(&new);
        if new.partial && self.0.iter().any(|old| is_like(old) && !old.partial) {
            return;
        }
        self.0.retain(|old| !is_like(old));
        self.0.push(new);
        self.0.sort_by_key(|measured| (measured.hardware.to_ascii_lowercase(), shape(measured)));
    }
}

impl std::fmt::Display for Profile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(
            f,
            "# Where `sinew tune` found something faster than the default.\nversion = {VERSION}"
        )?;
        for Measured { hardware, ranks, nodes, oversubscribed, partial, protocols, collectives } in
            &self.0
        {
            let hardware = hardware
                .replace(|letter: char| letter.is_control() || "\"\\".contains(letter), "?");
            writeln!(
                f,
                "\n[[measured]]\nhardware = \"{hardware}\"\nranks = {ranks}\nnodes = {nodes}\ncrowded = {oversubscribed}\npartial = {partial}"
            )?;
            for (key, text) in [("protocols", protocols), ("collectives", collectives)] {
                let lines: String =
                    text.split_terminator('#').map(|entry| format!("\n    {entry:?},")).collect();
                writeln!(f, "{key} = [{lines}{}]", if lines.is_empty() { "" } else { "\n" })?;
            }
        }
        Ok(())
    }
}

#[test]
fn a_partial_section_adds_to_a_whole_one_and_never_takes_its_place() {
    let mut profile = Profile::default();
    for (ranks, partial, protocols) in
        [(2, false, "two"), (8, true, "eight"), (16, false, "sixteen"), (16, true, "late")]
    {
        profile.add(Measured {
            ranks,
            nodes: 1,
            partial,
            protocols: protocols.into(),
            ..Default::default()
        });
    }
    let found = [2, 7, 10, 16].map(|ranks| profile.protocols(ranks, false));
    assert_eq!(found, ["two", "two#eight", "sixteen#eight", "sixteen"]);
}
