//! One setting's value, and where it came from.

use crate::Error;
use sinew_core::config::Setting;

/// What gave a setting its value.
#[derive(Clone, PartialEq, Eq, derive_more::Display)]
pub enum Origin {
    #[display("code")]
    Code,
    Variable(&'static str),
    /// With its path and line.
    File(String),
    #[display("default")]
    Default,
}

#[derive(Clone)]
pub struct Entry {
    pub setting: &'static Setting,
    pub text: String,
    pub origin: Origin,
}

impl Entry {
    /// The variable's name, as the user set it.
    pub fn name(&self) -> &'static str {
        if let Origin::Variable(name) = self.origin { name } else { self.setting.name }
    }

    pub fn is_given(&self) -> bool {
        self.origin != Origin::Default
    }

    pub fn refuse(&self, problem: impl ToString) -> Error {
        Error::setting(self.name().into(), self.text.clone(), problem.to_string())
    }
}

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.name(), self.text)?;
        if let Origin::File(place) = &self.origin { write!(f, " ({place})") } else { Ok(()) }
    }
}
