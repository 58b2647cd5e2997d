//! Reads values as people type them.

use super::Selection;
use crate::Nanos;

/// The type of a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Yes or no.
    Switch,
    /// A size, `inf` or `auto`, which may differ within and between nodes.
    Threshold,
    /// A length of time, or `inf`.
    Duration,
    /// A whole number, or nothing.
    Count,
    /// A log level.
    Level,
    /// A list of lanes.
    Lanes,
    /// Any text.
    Text,
}

/// A setting's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// Of [`Kind::Switch`].
    Switch(bool),
    /// Of [`Kind::Threshold`]. `None` is `auto`, and `u64::MAX` is `inf`.
    Threshold {
        /// Within a node.
        intra: Option<u64>,
        /// Between nodes.
        inter: Option<u64>,
    },
    /// Of [`Kind::Duration`].
    Duration(Nanos),
    /// Of [`Kind::Count`].
    Count(Option<u32>),
    /// Of [`Kind::Level`].
    Level(Level),
    /// Of [`Kind::Lanes`].
    Lanes(Selection<'a>),
    /// Of [`Kind::Text`], without the spaces around it.
    Text(&'a str),
}

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Level {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

/// The text is not a value of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {}", .0.allowed())]
pub struct Invalid(pub Kind);

const YES: &[&str] = &["y", "yes", "on", "1", "true", "used"];
const NO: &[&str] = &["n", "no", "off", "0", "false", "auto"];
const NEVER: &[&str] = &["inf", "infinity", "never"];
// UCX's own levels are here too, so that its variable is understood.
const LEVELS: &[(Level, &[&str])] = &[
    (Level::Off, &["off", "none", "fatal"]),
    (Level::Error, &["error"]),
    (Level::Warn, &["warn", "warning", "diag"]),
    (Level::Info, &["info"]),
    (Level::Debug, &["debug"]),
    (Level::Trace, &["trace", "req", "data", "async", "func", "poll"]),
];

impl Kind {
    /// What may be written, in words.
    pub const fn allowed(self) -> &'static str {
        match self {
            Kind::Switch => "y or n (also yes, no, on, off, 1, 0, true, false)",
            Kind::Threshold => {
                "a size such as 512, 8K or 1MiB, inf, auto, or intra:SIZE,inter:SIZE"
            }
            Kind::Duration => {
                "a time above zero such as 500ms, 30s or 5m (a bare number is seconds), or inf"
            }
            Kind::Count => "a whole number",
            Kind::Level => "off, error, warn, info, debug or trace",
            Kind::Lanes => {
                "all, or a list such as shm,tcp or ^udp, of self, shm, tcp, udp and UCX's names (sm, posix, sysv, cma, ud, rc, dc and others)"
            }
            Kind::Text => "any text",
        }
    }

    /// Reads `text`, in any letter case and with any spaces around it.
    pub fn parse(self, text: &str) -> Result<Value<'_>, Invalid> {
        let text = text.trim();
        let value = match self {
            Kind::Switch if one_of(text, YES) => Some(Value::Switch(true)),
            Kind::Switch => one_of(text, NO).then_some(Value::Switch(false)),
            Kind::Threshold => thresholds(text),
            Kind::Duration => duration(text).map(Value::Duration),
            Kind::Count if text.is_empty() => Some(Value::Count(None)),
            Kind::Count => text.parse().ok().map(|count| Value::Count(Some(count))),
            Kind::Level => {
                LEVELS.iter().find(|level| one_of(text, level.1)).map(|level| Value::Level(level.0))
            }
            Kind::Lanes => Selection::parse(text).map(Value::Lanes),
            Kind::Text => Some(Value::Text(text)),
        };
        value.ok_or(Invalid(self))
    }
}

pub(crate) fn one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Reads a number, which may have a fraction, and multiplies it by the scale of the unit after it.
fn scaled(text: &str, units: &[(u64, &[&str])]) -> Option<u64> {
    let text = text.trim();
    let end = text.find(|letter: char| !letter.is_ascii_digit() && letter != '.');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    let scale = u128::from(units.iter().find(|known| one_of(unit.trim(), known.1))?.0);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() && fraction.is_empty() || fraction.len() > 18 {
        return None;
    }
    let digits = |text: &str| if text.is_empty() { Some(0) } else { text.parse::<u64>().ok() };
    let part = u128::from(digits(fraction)?) * scale / 10u128.pow(fraction.len() as u32);
    (u128::from(digits(whole)?) * scale + part).try_into().ok()
}

/// Reads a size in bytes: `512`, `8k`, `8 KB`, `1.5MiB`. Every unit is a power of 1024, as in UCX.
pub fn parse_size(text: &str) -> Option<u64> {
    let units: &[(u64, &[&str])] = &[
        (1, &["", "b"]),
        (1 << 10, &["k", "kb", "kib"]),
        (1 << 20, &["m", "mb", "mib"]),
        (1 << 30, &["g", "gb", "gib"]),
        (1 << 40, &["t", "tb", "tib"]),
    ];
    scaled(text, units)
}

fn duration(text: &str) -> Option<Nanos> {
    let units: &[(u64, &[&str])] = &[
        (1, &["ns"]),
        (1_000, &["us", "µs"]),
        (1_000_000, &["ms"]),
        (1_000_000_000, &["", "s", "sec"]),
        (60_000_000_000, &["m", "min"]),
        (3_600_000_000_000, &["h"]),
    ];
    if one_of(text, NEVER) {
        return Some(Nanos::NEVER);
    }
    scaled(text, units).filter(|&nanos| nanos > 0).map(Nanos)
}

fn thresholds(text: &str) -> Option<Value<'_>> {
    let (mut both, mut intra, mut inter) = (None, None, None);
    for part in text.split(',') {
        let (slot, size) = match part.split_once(':') {
            None => (&mut both, part),
            Some((key, size)) if one_of(key.trim(), &["intra"]) => (&mut intra, size),
            Some((key, size)) if one_of(key.trim(), &["inter"]) => (&mut inter, size),
            Some(_) => return None,
        };
        let size = match size.trim() {
            size if one_of(size, &["auto"]) => None,
            size if one_of(size, NEVER) => Some(u64::MAX),
            size => Some(parse_size(size)?),
        };
        if slot.replace(size).is_some() {
            return None;
        }
    }
    Some(Value::Threshold { intra: intra.or(both).flatten(), inter: inter.or(both).flatten() })
}
