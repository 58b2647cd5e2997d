//! What `sinew tune` has found. One file may hold several kinds of hardware and shapes of job.

use super::Entry;
use super::document::{self, Document, Node, VERSION};
use crate::sys::machine;
use crate::{Error, Report, Result};
use sinew_core::config::{self, COLL_TUNE, PROTO_TUNE, Tune};
use sinew_core::select::Layout;
use std::path::{Path, PathBuf};
use toml::de::DeValue;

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

/// Tuning entries in one spelling.
fn normalize(entries: &str) -> String {
    entries.to_ascii_lowercase().replace(char::is_whitespace, "")
}

impl Measured {
    fn parse(document: &Document<'_>, name: &str, section: &Node<'_>) -> Result<Measured> {
        let damaged = |problem| Err(document.damaged(section, problem));
        let ("measured", DeValue::Table(table)) = (name, section.get_ref()) else {
            return damaged(format!("expected [[measured]], not this {name}"));
        };
        let mut measured = Measured::default();
        let keys = "hardware, ranks, nodes, crowded, partial, protocols or collectives";
        for (key, node) in &document::fields(table.clone()) {
            let wrong = |expected| document.damaged(node, format!("{key} must be {expected}"));
            let count = || match document.text(key, node)?.parse() {
                Ok(count @ 1..) => Ok(count),
                _ => Err(wrong("a number above 0")),
            };
            let truth = || document.text(key, node)?.parse().map_err(|_| wrong("true or false"));
            let entries = |kind| document.setting(key, node, kind).map(|text| normalize(&text));
            match key.as_str() {
                "hardware" => measured.hardware = document.text(key, node)?,
                "ranks" => measured.ranks = count()?,
                "nodes" => measured.nodes = count()?,
                "crowded" => measured.oversubscribed = truth()?,
                "partial" => measured.partial = truth()?,
                "protocols" => measured.protocols = entries(PROTO_TUNE.kind)?,
                "collectives" => measured.collectives = entries(COLL_TUNE.kind)?,
                _ => return Err(wrong(keys)),
            }
        }
        if measured.hardware.is_empty() || measured.ranks == 0 || measured.nodes == 0 {
            return damaged("this section lacks its hardware, ranks or nodes".into());
        }
        Ok(measured)
    }

    fn is_of(&self, hardware: &str) -> bool {
        self.hardware.eq_ignore_ascii_case(hardware)
    }

    fn shape(&self) -> [u32; 3] {
        [self.nodes, self.ranks, self.oversubscribed.into()]
    }
}

impl Profile {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Profile> {
        let (document, mut all) = (Document::new(path, bytes), Vec::new());
        let with_advice = |mut error| {
            if let Error::File { problem, .. } = &mut error {
                *problem +=
                    ". Mend it, or delete it and run `sinew tune`; SINEW_PROFILE=none does without";
            }
            error
        };
        for (name, sections) in &document.parse().map_err(with_advice)? {
            for section in document::items(sections) {
                all.push(Measured::parse(&document, name, section).map_err(with_advice)?);
            }
        }
        Ok(Profile(all))
    }

    /// Drops the sections of other hardware. If that leaves none, it returns a warning.
    pub(super) fn keep_this_hardware(&mut self, path: &Path) -> Option<String> {
        let (here, path) = (hardware(), path.display());
        let other = self.0.extract_if(.., |measured| !measured.is_of(&here)).last()?.hardware;
        self.0.is_empty().then(|| format!(
            "{path} is ignored, as it was measured on other hardware ({other}) than this ({here}); `sinew tune` adds this to it"
        ))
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

    pub fn report(&self) -> Report {
        let mut report = Report::new(&["ranks", "nodes", "crowded", "fastest"], Vec::new());
        for Measured { ranks, nodes, oversubscribed, protocols, collectives, .. } in &self.0 {
            let entries = protocols.split_terminator('#').chain(collectives.split_terminator('#'));
            let none = (protocols.is_empty() && collectives.is_empty()).then_some("the defaults");
            for entry in entries.chain(none) {
                report.add(&[ranks, nodes, oversubscribed, &entry]);
            }
        }
        report
    }

    /// Equal for profiles that choose collectives alike.
    pub fn digest(&self) -> u64 {
        config::digest(self.0.iter().flat_map(|section| {
            let [nodes, ranks, oversubscribed] = section.shape().map(u64::from);
            let entries = Tune::measured_digest(&section.collectives);
            [nodes, ranks, oversubscribed, section.partial.into(), entries]
        }))
    }

    /// The file that `sinew tune` writes, and what is in it.
    pub fn to_update(entry: &Entry) -> Result<(PathBuf, Profile)> {
        let is_auto = entry.text.eq_ignore_ascii_case("auto");
        let path = if is_auto { document::users(NAME) } else { document::find(entry, NAME) };
        let path = path.ok_or_else(|| {
            entry.refuse("there is nowhere to save a profile; set it to a file's path, or set HOME")
        })?;
        let bytes = if path.exists() { document::read(entry, &path)? } else { Vec::new() };
        Profile::parse(&path, &bytes).map(|profile| (path, profile))
    }

    /// It takes the place of an earlier one of the same hardware and shape, unless only that one is whole.
    pub fn add(&mut self, new: Measured) {
        let is_like = |old: &Measured| old.is_of(&new.hardware) && old.shape() == new.shape();
        if new.partial && self.0.iter().any(|old| is_like(old) && !old.partial) {
            return;
        }
        self.0.retain(|old| !is_like(old));
        self.0.push(new);
        self.0.sort_by_key(|measured| (measured.hardware.to_ascii_lowercase(), measured.shape()));
    }
}

impl std::fmt::Display for Profile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "# Where `sinew tune` found something faster than the default.")?;
        writeln!(f, "version = {VERSION}")?;
        for section @ Measured { ranks, nodes, oversubscribed, partial, .. } in &self.0 {
            let needs_escape = |letter: char| letter.is_control() || "\"\\".contains(letter);
            let hardware = section.hardware.replace(needs_escape, "?");
            let [protocols, collectives] = [&section.protocols, &section.collectives]
                .map(|entries| Vec::from_iter(entries.split_terminator('#')));
            writeln!(f, "\n[[measured]]\nhardware = \"{hardware}\"\nranks = {ranks}")?;
            writeln!(f, "nodes = {nodes}\ncrowded = {oversubscribed}\npartial = {partial}")?;
            writeln!(f, "protocols = {protocols:#?}\ncollectives = {collectives:#?}")?;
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
        let protocols = protocols.into();
        profile.add(Measured { ranks, nodes: 1, partial, protocols, ..Default::default() });
    }
    let found = [2, 7, 10, 16].map(|ranks| profile.protocols(ranks, false));
    assert_eq!(found, ["two", "two#eight", "sixteen#eight", "sixteen"]);
}
