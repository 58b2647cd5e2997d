//! Gives each of the core's settings its value: from code, the environment, the file or the default.

mod document;
mod entry;
pub mod profile;

pub use document::decode;
pub use entry::{Entry, Origin};

use crate::{AddressTable, Error, Report, Result};
use document::Document;
use profile::Profile;
use sinew_core::coll::Provider;
use sinew_core::config::{self, Scope, Setting, Tune};
use sinew_core::proto::Thresholds;
use sinew_core::select::Tuning;
use sinew_core::{Nanos, Peer};
use std::path::{Path, PathBuf};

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
    let name = name.to_ascii_uppercase().replace("SINEW_", "");
    let distance = |known: &str| strsim::damerau_levenshtein(&known["SINEW_".len()..], &name);
    let distances = config::ALL.iter().map(|setting| (distance(setting.name), setting.name));
    match distances.min().unwrap_or_default() {
        (..=3, nearest) => format!("did you mean {nearest}?"),
        (_, nearest) => format!("the nearest is {nearest}, and `sinew info config` lists them all"),
    }
}

fn unknown(name: &str) -> String {
    format!("{name} is not a setting and has no effect; {}", hint(name))
}

impl Settings {
    /// Reads the file of settings, under the process's environment, under the values in `code`.
    pub fn load(code: &[(String, String)]) -> Result<Settings> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let mut settings = Settings::resolve(code, &Vec::from_iter(environment))?;
        if let Some((path, bytes)) = settings.read(&config::CONFIG_FILE, "settings.toml")? {
            settings.underlay(&path, &bytes)?;
        }
        Ok(settings)
    }

    pub fn load_profile(&mut self) -> Result<()> {
        if let Some((path, bytes)) = self.read(&config::PROFILE, profile::NAME)? {
            self.profile = Profile::parse(&path, &bytes)?;
            self.warnings.extend(self.profile.keep_this_hardware(&path));
        }
        Ok(())
    }

    /// Reads the file that `setting` leads to. Reports then show its path in place of `auto`.
    fn read(&mut self, setting: &Setting, name: &str) -> Result<Option<(PathBuf, Vec<u8>)>> {
        let entry = &mut self.entries[config::index(setting)];
        let Some(path) = document::find(entry, name) else { return Ok(None) };
        let bytes = document::read(entry, &path)?;
        entry.text = path.display().to_string();
        Ok(Some((path, bytes)))
    }

    /// Gives the file's values to the settings that have no other.
    pub fn underlay(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let (document, mut seen) = (Document::new(path, bytes), Vec::new());
        for (key, node) in document.parse()? {
            let name = key.replace('-', "_");
            let place = format!("{}, line {}", path.display(), document.line(&node));
            let setting = config::find(&name).or_else(|| config::find_alias(&name));
            let text =
                document.setting(&name, &node, setting.map_or(config::TEXT, |it| it.kind))?;
            let Some(setting) = setting else {
                self.warnings.push(format!("{place}: {}", unknown(&name)));
                continue;
            };
            let refuse = |why| Err(document.damaged(&node, format!("{} {why}", setting.name)));
            if setting.scope == Scope::Process {
                return refuse("belongs in the environment; remove this line");
            } else if seen.contains(&setting) {
                return refuse("has been set above; remove one of the two");
            } else if !text.is_empty() {
                seen.push(setting);
                let entry = &mut self.entries[config::index(setting)];
                if !entry.is_given() {
                    (entry.text, entry.origin) = (text, Origin::File(place));
                }
            }
        }
        Ok(())
    }

    pub fn resolve(code: &[(String, String)], variables: &[(String, String)]) -> Result<Settings> {
        if let Some((name, value)) = code.iter().find(|(name, _)| config::find(name).is_none()) {
            let problem = format!("there is no such setting; {}", hint(name));
            return Err(Error::setting(name.clone(), value.clone(), problem));
        }
        // An empty variable counts as unset, as `VARIABLE= command` means in a shell.
        let variable = |name: &'static str| {
            let (_, value) =
                variables.iter().find(|set| set.0 == name && !set.1.trim().is_empty())?;
            Some((value.as_str(), Origin::Variable(name)))
        };
        let mut entries = Vec::new();
        for &setting in config::ALL {
            let coded = code.iter().rfind(|(name, _)| config::find(name) == Some(setting));
            let (text, origin) = (coded.map(|(_, value)| (value.as_str(), Origin::Code)))
                .or_else(|| variable(setting.name))
                .or_else(|| setting.aliases.iter().find_map(|alias| variable(alias)))
                .unwrap_or((setting.default, Origin::Default));
            let entry = Entry { setting, text: text.trim().into(), origin };
            setting.kind.check(text).map_err(|invalid| entry.refuse(invalid))?;
            entries.push(entry);
        }
        let strays = variables.iter().map(|(name, _)| name).filter(|name| {
            name.to_ascii_uppercase().starts_with("SINEW_")
                && config::ALL.iter().all(|setting| setting.name != *name)
        });
        let warnings = strays.map(|name| unknown(name)).collect();
        Ok(Settings { entries, warnings, profile: Profile::default() })
    }

    pub fn report(&self) -> Report {
        let columns = ["name", "value", "from", "default", "alias", "help"];
        let mut report = Report::new(&columns, Vec::new());
        for entry in &self.entries {
            let Setting { name, default, aliases, help, .. } = entry.setting;
            let is_secret = entry.setting == &config::JOB_KEY && !entry.text.is_empty();
            let value = if is_secret { "(hidden)" } else { &entry.text };
            report.add(&[name, &value, &entry.origin, default, &aliases.join(", "), help]);
        }
        report
    }

    pub fn entry(&self, setting: &Setting) -> &Entry {
        &self.entries[config::index(setting)]
    }

    /// `None` if it is empty.
    pub fn text(&self, setting: &Setting) -> Option<&str> {
        Some(self.entry(setting).text.as_str()).filter(|text| !text.is_empty())
    }

    pub fn is_on(&self, setting: &Setting) -> bool {
        self.text(setting).and_then(config::switch) == Some(true)
    }

    pub fn count(&self, setting: &Setting) -> Option<u32> {
        self.text(setting).and_then(config::number)
    }

    pub fn size(&self, setting: &Setting) -> Option<u64> {
        self.text(setting).and_then(config::parse_size)
    }

    pub fn duration(&self, setting: &Setting) -> Nanos {
        self.text(setting).and_then(config::duration).unwrap_or(Nanos::NEVER)
    }

    pub fn timeout(&self) -> Nanos {
        self.duration(&config::TIMEOUT)
    }

    pub fn lanes(&self) -> config::Lanes {
        config::Lanes::parse(&self.entry(&config::TLS).text).expect("every entry was checked")
    }

    /// The names in `SINEW_TLS` that UCX has and we do not.
    pub fn skipped_lanes(&self) -> impl Iterator<Item = &str> {
        config::skipped_lanes(&self.entry(&config::TLS).text)
    }

    /// The thresholds for lanes within a node, or between nodes.
    pub fn thresholds(&self, within_node: bool) -> Thresholds {
        let read = |setting| config::thresholds(self.text(setting)?)?[usize::from(!within_node)];
        let [copy, zero_copy] = [&config::BCOPY_THRESH, &config::ZCOPY_THRESH].map(read);
        Thresholds { copy, zero_copy, rendezvous: read(&config::RNDV_THRESH) }
    }

    pub fn tuning(&self) -> Tuning<'_> {
        Tuning::read(|setting| &self.entry(setting).text)
    }

    /// Equal for ranks that choose their collectives alike, however their settings are spelt.
    pub fn shared_digest(&self) -> u64 {
        let Tuning { providers, layers, all, p2p, mlx5, mcast, radix, segment, .. } = self.tuning();
        let mut switches = vec![providers.names_offload(), self.is_on(&config::COLL_CHECK)];
        switches.extend(Provider::ALL.iter().map(|&provider| providers.allows(provider)));
        switches.extend([mcast.allowed, mcast.zero_copy].concat());
        // None of the optional counts can be set to 0.
        let counts =
            [radix.unwrap_or(0), mcast.bucket.unwrap_or(0), mcast.concurrency, mcast.depth];
        let mut numbers = vec![layers as u64, mcast.wanted.map_or(2, u64::from)];
        numbers.extend([segment.unwrap_or(0) as u64, mcast.zero_copy_from]);
        numbers.extend(counts.map(u64::from).into_iter().chain([all, p2p, mlx5].map(Tune::digest)));
        config::digest(switches.into_iter().map(u64::from).chain(numbers))
    }

    /// Ranks that chose different algorithms would wait for each other for ever.
    pub fn require_shared(&self, address_table: &AddressTable, me: Peer) -> Result<()> {
        let digest_of = |peer| address_table.get(peer).header.tuning;
        let Some(other) = address_table.peers().find(|&peer| digest_of(peer) != digest_of(me))
        else {
            return Ok(());
        };
        let shared = config::shared().map(|setting| self.entry(setting));
        let set = Vec::from_iter(shared.filter(|entry| entry.is_given()).map(Entry::to_string));
        let set = if set.is_empty() { "none set".into() } else { set.join(", ") };
        let names = Vec::from_iter(config::shared().map(|setting| setting.name)).join(", ");
        Err(Error::Mismatch(format!(
            "ranks {me} and {other} have different settings for collectives, and rank {me} has {set}. Every rank needs the same {names}, under these names or UCC's"
        )))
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
