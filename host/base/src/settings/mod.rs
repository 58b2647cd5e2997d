//! Gives each of the core's settings its value: from code, the environment, the file or the default.

mod document;
mod file;
pub mod profile;

use crate::AddressTable;
use crate::sys::machine::digest;
use crate::{Error, Result};
use document::Document;
pub use document::decode;
use file::File;
use profile::Profile;
use sinew_core::coll::select::Tuning;
use sinew_core::config::{self, Level, Setting, Value};
use sinew_core::proto::{Picks, Thresholds};
use sinew_core::{Nanos, Peer};
use std::path::Path;

/// What gave a setting its value.
#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    Code,
    Variable(&'static str),
    /// With its path and line.
    File(String),
    Default,
}

#[derive(Clone)]
pub struct Entry {
    pub setting: &'static Setting,
    pub text: String,
    pub origin: Origin,
}

/// Every setting's value, each known to parse.
pub struct Settings {
    pub entries: Vec<Entry>,
    /// For the log, once there is one.
    pub warnings: Vec<String>,
    /// Empty until [`Settings::load_profile`].
    pub profile: Profile,
}

/// What to tell someone who wrote `name`.
fn hint(name: &str) -> String {
    let name = name.to_ascii_uppercase();
    let distance = |known: &str| {
        strsim::damerau_levenshtein(
            known.trim_start_matches("SINEW_"),
            name.trim_start_matches("SINEW_"),
        )
    };
    match config::ALL.iter().map(|setting| (distance(setting.name), setting.name)).min() {
        Some((distance, nearest)) if distance <= 3 => format!("did you mean {nearest}?"),
        Some((_, nearest)) => {
            format!("the nearest is {nearest}, and `sinew info config` lists them all")
        }
        None => String::new(),
    }
}

impl Settings {
    /// Reads the file of settings, under the process's environment, under the values in `code`.
    pub fn load(code: &[(String, String)]) -> Result<Settings> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment: Vec<_> =
            std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        let mut settings = Settings::resolve(code, &environment)?;
        let entry = settings.entry(&config::CONFIG_FILE);
        if let Some(path) = document::find(entry, "settings.toml") {
            settings.underlay(&path, &document::read(entry, &path)?)?;
        }
        Ok(settings)
    }

    /// Gives the file's values to the settings that have no other.
    pub fn underlay(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let File { entries, warnings } = File::parse(&Document::parse(path, bytes)?)?;
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_given()) {
            if let Some(given) = entries.iter().find(|given| given.setting == entry.setting) {
                *entry = given.clone();
            }
        }
        self.warnings.extend(warnings);
        self.note_found(&config::CONFIG_FILE, path);
        Ok(())
    }

    pub fn load_profile(&mut self) -> Result<()> {
        let entry = self.entry(&config::PROFILE).clone();
        if let Some(path) = document::find(&entry, profile::NAME) {
            self.profile = Profile::load(&entry, &path, &mut self.warnings)?;
            self.note_found(&config::PROFILE, &path);
        }
        Ok(())
    }

    /// Reports then show the file that `auto` has led to.
    fn note_found(&mut self, setting: &Setting, path: &Path) {
        let entry = self.entries.iter_mut().find(|entry| entry.setting == setting);
        entry.into_iter().for_each(|entry| entry.text = path.display().to_string());
    }

    pub fn resolve(
        code: &[(String, String)],
        environment: &[(String, String)],
    ) -> Result<Settings> {
        if let Some((name, value)) = code.iter().find(|(name, _)| config::find(name).is_none()) {
            let problem = format!("there is no such setting; {}", hint(name));
            return Err(Error::Setting { name: name.clone(), value: value.clone(), problem });
        }
        // An empty variable counts as unset, as `VARIABLE= command` means in a shell.
        let variable = |wanted: &'static str| {
            let found =
                environment.iter().find(|(name, value)| name == wanted && !value.trim().is_empty());
            found.map(|(_, value)| (value.as_str(), Origin::Variable(wanted)))
        };
        let entries = config::ALL.iter().map(|&setting| {
            let coded = code.iter().rfind(|(name, _)| config::find(name) == Some(setting));
            let (text, origin) = (coded.map(|(_, value)| (value.as_str(), Origin::Code)))
                .or_else(|| variable(setting.name))
                .or_else(|| setting.aliases.iter().find_map(|alias| variable(alias)))
                .unwrap_or((setting.default, Origin::Default));
            let entry = Entry { setting, text: text.trim().into(), origin };
            match setting.kind.parse(text) {
                Ok(_) => Ok(entry),
                Err(invalid) => Err(entry.refuse(invalid)),
            }
        });
        let unknown = environment.iter().map(|(name, _)| name).filter(|name| {
            name.to_ascii_uppercase().starts_with("SINEW_")
                && config::ALL.iter().all(|setting| setting.name != *name)
        });
        let warnings = unknown
            .map(|name| format!("{name} is not a setting and has no effect; {}", hint(name)));
        Ok(Settings {
            entries: entries.collect::<Result<_>>()?,
            warnings: warnings.collect(),
            profile: Profile::default(),
        })
    }

    pub fn entry(&self, setting: &'static Setting) -> &Entry {
        self.entries
            .iter()
            .find(|entry| std::ptr::eq(entry.setting, setting))
            .expect("every setting has an entry")
    }

    fn value(&self, setting: &'static Setting) -> Option<Value<'_>> {
        setting.kind.parse(&self.entry(setting).text).ok()
    }

    pub fn is_on(&self, setting: &'static Setting) -> bool {
        self.value(setting) == Some(Value::Switch(true))
    }

    /// `None` if it is empty.
    pub fn text(&self, setting: &'static Setting) -> Option<&str> {
        Some(self.entry(setting).text.as_str()).filter(|text| !text.is_empty())
    }

    pub fn count(&self, setting: &'static Setting) -> Option<u32> {
        if let Some(Value::Count(count)) = self.value(setting) { count } else { None }
    }

    pub fn size(&self, setting: &'static Setting) -> Option<u64> {
        if let Some(Value::Size(size)) = self.value(setting) { size } else { None }
    }

    pub fn address(&self, setting: &'static Setting) -> Option<std::net::SocketAddr> {
        if let Some(Value::Address(address)) = self.value(setting) { address } else { None }
    }

    pub fn timeout(&self) -> Nanos {
        self.duration(&config::TIMEOUT)
    }

    pub fn duration(&self, setting: &'static Setting) -> Nanos {
        if let Some(Value::Duration(time)) = self.value(setting) { time } else { Nanos::NEVER }
    }

    fn selection(&self) -> Option<config::Selection<'_>> {
        if let Some(Value::Lanes(selection)) = self.value(&config::TLS) {
            Some(selection)
        } else {
            None
        }
    }

    pub fn lanes(&self) -> config::Lanes {
        self.selection().map_or(config::Lanes::all(), |selection| selection.lanes)
    }

    /// The names in `SINEW_TLS` that UCX has and we do not.
    pub fn skipped_lanes(&self) -> impl Iterator<Item = &str> {
        self.selection().into_iter().flat_map(config::Selection::skipped)
    }

    pub fn level(&self, setting: &'static Setting) -> Level {
        if let Some(Value::Level(level)) = self.value(setting) { level } else { Level::Warn }
    }

    pub fn picks(&self) -> Picks<'_> {
        if let Some(Value::Picks(picks)) = self.value(&config::PROTO_TUNE) {
            picks
        } else {
            Picks::default()
        }
    }

    pub fn tuning(&self) -> Tuning<'_> {
        let mut tuning = Tuning::default();
        for &setting in config::SHARED {
            self.value(setting).into_iter().for_each(|value| tuning.set(setting, value));
        }
        tuning
    }

    /// Equal for ranks that choose their collectives alike. Letter case and spaces do not count.
    pub fn shared_digest(&self) -> u64 {
        let tuning = self.tuning();
        let providers = Vec::from_iter(
            sinew_core::coll::Provider::ALL
                .iter()
                .map(|&provider| tuning.providers.allows(provider)),
        );
        let all = (
            (providers, tuning.providers.names_offload()),
            tuning.mcast,
            tuning.layers,
            tuning.radix,
            tuning.segment,
            self.is_on(&config::COLL_CHECK),
        );
        let texts =
            [&config::COLL_TUNE, &config::COLL_P2P_TUNE, &config::COLL_MLX5_TUNE].map(|setting| {
                self.entry(setting).text.to_lowercase().replace(char::is_whitespace, "")
            });
        digest(&[format!("{all:?}{texts:?}").as_bytes()])
    }

    /// Ranks that chose different algorithms would wait for each other for ever.
    pub fn require_shared(&self, address_table: &AddressTable, me: Peer) -> Result<()> {
        let Some(other) = address_table.peers().find(|&peer| {
            address_table.get(peer).header.tuning != address_table.get(me).header.tuning
        }) else {
            return Ok(());
        };
        let set = config::SHARED
            .iter()
            .map(|setting| self.entry(setting))
            .filter(|entry| entry.is_given());
        let set = Some(Vec::from_iter(set.map(Entry::to_string)).join(", "))
            .filter(|set| !set.is_empty());
        let names = Vec::from_iter(config::SHARED.iter().map(|setting| setting.name)).join(", ");
        Err(Error::Mismatch(format!(
            "ranks {me} and {other} have different settings for collectives, and rank {me} has {}. Every rank needs the same {names}, under these names or UCC's",
            set.as_deref().unwrap_or("none set")
        )))
    }

    /// The thresholds for lanes within a node, or between nodes.
    pub fn thresholds(&self, within_node: bool) -> Thresholds {
        let read = |setting| match self.value(setting) {
            Some(Value::Threshold { intra, inter }) => {
                if within_node {
                    intra
                } else {
                    inter
                }
            }
            _ => None,
        };
        let mut thresholds = Thresholds::default();
        thresholds.copy = read(&config::BCOPY_THRESH);
        thresholds.zero_copy = read(&config::ZCOPY_THRESH);
        thresholds.rendezvous = read(&config::RNDV_THRESH);
        thresholds
    }
}

impl Entry {
    /// The variable's name, as the user set it.
    pub fn name(&self) -> &'static str {
        if let Origin::Variable(name) = self.origin { name } else { self.setting.name }
    }

    pub fn is_given(&self) -> bool {
        self.origin != Origin::Default
    }

    pub fn origin(&self) -> &str {
        match &self.origin {
            Origin::Code => "code",
            Origin::Variable(name) => name,
            Origin::File(place) => place,
            Origin::Default => "default",
        }
    }

    pub fn refuse(&self, problem: impl ToString) -> Error {
        Error::Setting {
            name: self.name().into(),
            value: self.text.clone(),
            problem: problem.to_string(),
        }
    }
}

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.name(), self.text)?;
        if let Origin::File(place) = &self.origin { write!(f, " ({place})") } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(code: &[(&str, &str)], environment: &[(&str, &str)]) -> Result<Settings> {
        let own = |pairs: &[(&str, &str)]| -> Vec<_> {
            pairs.iter().map(|&(a, b)| (a.to_owned(), b.to_owned())).collect()
        };
        Settings::resolve(&own(code), &own(environment))
    }

    #[test]
    fn code_beats_our_variable_which_beats_the_alias() {
        let rendezvous =
            |code, environment| resolve(code, environment).unwrap().thresholds(true).rendezvous;
        let both = [("UCX_RNDV_THRESH", "1k"), ("SINEW_RNDV_THRESH", "2k")];
        assert_eq!(rendezvous(&[], &[]), None);
        assert_eq!(rendezvous(&[], &both[..1]), Some(1024));
        assert_eq!(rendezvous(&[], &both), Some(2048));
        assert_eq!(rendezvous(&[("rndv_thresh", "3k")], &both), Some(3072));
        assert_eq!(
            rendezvous(&[], &[("UCX_RNDV_THRESH", "1k"), ("SINEW_RNDV_THRESH", " ")]),
            Some(1024)
        );
    }

    #[test]
    fn a_bad_value_names_the_variable_that_was_set() {
        let error = resolve(&[], &[("UCX_ZCOPY_THRESH", "lots")]).err().unwrap().to_string();
        assert!(
            error.starts_with("UCX_ZCOPY_THRESH=\"lots\" is not valid: expected a size"),
            "{error}"
        );
    }

    #[test]
    fn an_unknown_name_gets_the_nearest_real_one() {
        let warnings = resolve(&[], &[("SINEW_RNDV_TRESH", "1")]).unwrap().warnings;
        assert!(warnings[0].ends_with("did you mean SINEW_RNDV_THRESH?"), "{warnings:?}");
        let error = resolve(&[("LOGLEVEL", "info")], &[]).err().unwrap().to_string();
        assert!(error.contains("did you mean SINEW_LOG_LEVEL?"), "{error}");
    }
}
