//! Reads values as people type them.

use super::{Layers, Mistake, Providers, Selection, Tune};
use crate::Nanos;
use crate::coll::Provider;
use crate::proto::{self, Picks};
use crate::text::{one_of, parse_size, scaled};
use core::net::SocketAddr;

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
    /// A whole number from the first to the second, in decimal or hexadecimal, or `auto`.
    Between(u32, u32),
    /// A log level.
    Level,
    /// A list of lanes.
    Lanes,
    /// A size above zero, or `auto`.
    Size,
    /// A list of providers of collectives.
    Providers,
    /// A list of UCC's layers.
    Layers,
    /// Scores for all providers.
    Tune,
    /// Scores for `p2p`.
    P2pTune,
    /// Scores for `mlx5`.
    Mlx5Tune,
    /// Protocols for ranges of sizes.
    Picks,
    /// Yes, no or `auto`.
    Wish,
    /// A multicast address, with a port or without, or `auto`.
    Address,
    /// Yes, no, or a log level.
    Trace,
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
    /// Of [`Kind::Count`] and [`Kind::Between`].
    Count(Option<u32>),
    /// Of [`Kind::Size`].
    Size(Option<u64>),
    /// Of [`Kind::Providers`].
    Providers(Providers<'a>),
    /// Of [`Kind::Layers`].
    Layers(Layers),
    /// Of [`Kind::Tune`], [`Kind::P2pTune`] and [`Kind::Mlx5Tune`].
    Tune(Tune<'a>),
    /// Of [`Kind::Picks`].
    Picks(Picks<'a>),
    /// Of [`Kind::Wish`]. `None` is `auto`.
    Wish(Option<bool>),
    /// Of [`Kind::Address`]. `None` is `auto`, and a port of 0 is none.
    Address(Option<SocketAddr>),
    /// Of [`Kind::Level`] and [`Kind::Trace`].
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
#[non_exhaustive]
pub enum Invalid<'a> {
    /// It is wrong as a whole.
    #[error("expected {}", .0.allowed())]
    Whole(Kind),
    /// It is not a number in this range.
    #[error("expected auto, or a number from {0} to {1}")]
    Range(u32, u32),
    /// A part of a tuning text is wrong.
    #[error("{0}")]
    Tune(Mistake<'a>),
    /// A part of a text that names protocols is.
    #[error("{0}")]
    Picks(proto::Mistake<'a>),
}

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
            Kind::Between(..) => "a number, or auto",
            Kind::Level => "off, error, warn, info, debug or trace",
            Kind::Lanes => {
                "all, or a list such as shm,tcp or ^udp, of self, shm, tcp, udp, ud_verbs, rc_verbs, ud_mlx5, rc_mlx5, dc_mlx5 and UCX's names (sm, posix, sysv, cma, ib, ud, rc, dc and others)"
            }
            Kind::Size => "a size above zero such as 8K or 1MiB, or auto",
            Kind::Providers => {
                "all, or a list such as p2p,shm or ^shm, of shm, p2p, mcast, mlx5 and UCC's names (ucp, self and others)"
            }
            Kind::Layers => "auto, or a list of basic and hier",
            Kind::Wish => "y (or try), n, or auto",
            Kind::Address => {
                "a multicast address such as 239.1.2.3, 239.1.2.3:5000 or ff15::7, or auto"
            }
            Kind::Tune | Kind::P2pTune | Kind::Mlx5Tune => {
                "entries such as allreduce:0-4k:@ring, with # between them"
            }
            Kind::Picks => "entries such as shm:16K-128K:@eager-multi, with # between them",
            Kind::Trace => "y, n, or a log level such as info or debug",
            Kind::Text => "any text",
        }
    }

    /// Reads `text`, in any letter case and with any spaces around it.
    pub fn parse(self, text: &str) -> Result<Value<'_>, Invalid<'_>> {
        let text = text.trim();
        let is_auto = one_of(text, &["auto"]);
        let switch = if one_of(text, YES) { Some(true) } else { one_of(text, NO).then_some(false) };
        let level = || LEVELS.iter().find(|level| one_of(text, level.1)).map(|level| level.0);
        let tune = |providers| Tune::parse(text, providers).map(Value::Tune).map_err(Invalid::Tune);
        let value = match self {
            Kind::Switch => switch.map(Value::Switch),
            Kind::Threshold => thresholds(text),
            Kind::Duration => duration(text).map(Value::Duration),
            Kind::Count if text.is_empty() => Some(Value::Count(None)),
            Kind::Count => text.parse().ok().map(Some).map(Value::Count),
            Kind::Between(..) if is_auto => Some(Value::Count(None)),
            Kind::Between(least, most) => {
                let number = number(text).filter(|number| (least..=most).contains(number));
                Some(Value::Count(Some(number.ok_or(Invalid::Range(least, most))?)))
            }
            Kind::Size if is_auto => Some(Value::Size(None)),
            Kind::Size => parse_size(text).filter(|&size| size > 0).map(Some).map(Value::Size),
            Kind::Providers => Providers::parse(text).map(Value::Providers),
            Kind::Layers => Layers::parse(text).map(Value::Layers),
            Kind::Wish if is_auto => Some(Value::Wish(None)),
            Kind::Wish if one_of(text, &["try"]) => Some(Value::Wish(Some(true))),
            Kind::Wish => switch.map(Some).map(Value::Wish),
            Kind::Address if is_auto => Some(Value::Address(None)),
            Kind::Address => multicast_address(text).map(Some).map(Value::Address),
            Kind::Tune => return tune(Provider::ALL),
            Kind::P2pTune => return tune(&[Provider::P2p]),
            Kind::Mlx5Tune => return tune(&[Provider::Mlx5, Provider::Mcast]),
            Kind::Picks => return Picks::parse(text).map(Value::Picks).map_err(Invalid::Picks),
            Kind::Trace if switch == Some(true) || one_of(text, &["diag"]) => {
                Some(Value::Level(Level::Info))
            }
            Kind::Trace if switch == Some(false) => Some(Value::Level(Level::Off)),
            Kind::Level | Kind::Trace => level().map(Value::Level),
            Kind::Lanes => Selection::parse(text).map(Value::Lanes),
            Kind::Text => Some(Value::Text(text)),
        };
        value.ok_or(Invalid::Whole(self))
    }
}

/// Decimal, or hexadecimal after `0x`.
fn number(text: &str) -> Option<u32> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    hexadecimal.map_or(text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()
}

fn multicast_address(text: &str) -> Option<SocketAddr> {
    let address = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 0)));
    address.ok().filter(|address| address.ip().is_multicast())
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
