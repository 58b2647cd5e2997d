//! The file of settings.

use super::document::Document;
use super::{Entry, Origin, hint};
use crate::Result;
use sinew_core::config::{self, Kind, Setting};

/// These differ from one process to the next, or lead to the file.
static NOT_IN_FILE: [&Setting; 5] =
    [&config::CONFIG_FILE, &config::RANK, &config::SIZE, &config::ROOT, &config::EXEC_REPORT];

#[derive(Default)]
pub(super) struct File {
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
}

impl File {
    pub fn parse(document: &Document) -> Result<File> {
        let mut file = File::default();
        for item in &document.items {
            let (name, mut line) = (item.key.replace('-', "_"), item.line);
            let place = format!("{}, line {line}", document.path.display());
            let parts =
                item.each().iter().map(|part| document.text(part)).collect::<Result<Vec<_>>>()?;
            let is_alias = |setting: &&Setting| {
                setting.aliases.iter().any(|alias| alias.eq_ignore_ascii_case(&name))
            };
            let Some(setting) =
                config::find(&name).or_else(|| config::ALL.iter().copied().find(is_alias))
            else {
                file.warnings.push(format!(
                    "{place}: {name} is not a setting and has no effect; {}",
                    hint(&name)
                ));
                continue;
            };
            let has_entries =
                matches!(setting.kind, Kind::Tune | Kind::P2pTune | Kind::Mlx5Tune | Kind::Picks);
            let text = parts.join(if has_entries { "#" } else { "," });
            let problem = match setting.kind.parse(&text) {
                _ if NOT_IN_FILE.contains(&setting) => {
                    format!("{} belongs in the environment; remove this line", setting.name)
                }
                _ if file.entries.iter().any(|known| known.setting == setting) => {
                    format!("{} has been set above; remove one of the two", setting.name)
                }
                _ if text.is_empty() => continue,
                Err(invalid) => {
                    let mut each = item.each().iter().zip(&parts);
                    let wrong = each.find(|part| setting.kind.parse(part.1).is_err());
                    line = wrong.map_or(line, |part| part.0.line);
                    format!("{name} = {text:?} is not valid: {invalid}")
                }
                Ok(_) => {
                    file.entries.push(Entry { setting, text, origin: Origin::File(place) });
                    continue;
                }
            };
            return Err(document.damaged(line, problem));
        }
        Ok(file)
    }
}
