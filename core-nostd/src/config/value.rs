//! Reads values as people type them. Each function gives `None` for a text that is not of its kind.

use super::{Lanes, Layers, Mistake, Providers, Tune};
use crate::Nanos;
use crate::coll::Provider;
use crate::proto::{self, Picks};
use crate::text::{one_of, parse_size, scaled};
use crate::topology::{self, Topology};
use Kind::Plain;
pub(super) use Kind::{Between, Protocols, Scores};
use core::net::SocketAddr;

/// The values that a setting takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(unpredictable_function_pointer_comparisons, reason = "each setting is one static")]
pub enum Kind {
    /// Those that the function accepts, and the same in words.
    Plain(fn(&str) -> bool, &'static str),
    /// A [`number`] from the first to the second, or `auto`.
    Between(u32, u32),
    /// Scores for these providers.
    Scores(&'static [Provider]),
    /// Protocols for ranges of sizes.
    Protocols,
}

/// The text is not a value of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid<'a> {
    /// It is wrong as a whole, and this is allowed.
    #[error("expected {0}")]
    Whole(&'static str),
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

impl Kind {
    /// Checks `text`, in any letter case and with any spaces around it.
    pub fn check(self, text: &str) -> Result<(), Invalid<'_>> {
        let text = text.trim();
        match self {
            Plain(accepts, allowed) => accepts(text).then_some(()).ok_or(Invalid::Whole(allowed)),
            Between(least, most) => match number(text) {
                Some(number) if (least..=most).contains(&number) => Ok(()),
                _ => is_auto(text).then_some(()).ok_or(Invalid::Range(least, most)),
            },
            Scores(only) => Tune::parse(text, only).map(drop).map_err(Invalid::Tune),
            Protocols => Picks::parse(text).map(drop).map_err(Invalid::Picks),
        }
    }
}

/// Any text.
pub const TEXT: Kind = Plain(|_| true, "any text");
pub(super) const COUNT: Kind =
    Plain(|text| text.is_empty() || text.parse::<u32>().is_ok(), "a whole number");
pub(super) const SWITCH: Kind =
    Plain(|text| switch(text).is_some(), "y or n (also yes, no, on, off, 1, 0, true, false)");
pub(super) const WISH: Kind = Plain(|text| wish(text).is_some(), "y (or try), n, or auto");
pub(super) const LEVEL: Kind =
    Plain(|text| level(text).is_some(), "off, error, warn, info, debug or trace");
pub(super) const TRACE: Kind =
    Plain(|text| traces(text, 0).is_some(), "y, n, or a log level such as info or debug");
pub(super) const SIZE: Kind = Plain(
    |text| is_auto(text) || parse_size(text) > Some(0),
    "a size above zero such as 8K or 1MiB, or auto",
);
pub(super) const THRESHOLD: Kind = Plain(
    |text| thresholds(text).is_some(),
    "a size such as 512, 8K or 1MiB, inf, auto, or intra:SIZE,inter:SIZE",
);
pub(super) const DURATION: Kind = Plain(
    |text| duration(text).is_some(),
    "a time above zero such as 500ms, 30s or 5m (a bare number is seconds), or inf",
);
pub(super) const ADDRESS: Kind = Plain(
    |text| is_auto(text) || multicast_address(text).is_some(),
    "a multicast address such as 239.1.2.3, 239.1.2.3:5000 or ff15::7, or auto",
);
pub(super) const LANES: Kind = Plain(
    |text| Lanes::parse(text).is_some(),
    concat!(
        "all, or a list such as shm,tcp or ^udp, of self, ",
        crate::lane::names!(),
        "and UCX's names (sm, posix, sysv, cma, ib, ud, rc, dc and others)"
    ),
);
pub(super) const PROVIDERS: Kind = Plain(
    |text| Providers::parse(text).is_some(),
    "all, or a list such as p2p,shm or ^shm, of shm, p2p, mcast, mlx5 and UCC's names (ucp, self and others)",
);
pub(super) const REG_METHOD: Kind =
    Plain(|text| one_of(text, &["auto", "odp", "cache", "direct"]), "auto, odp, cache or direct");
pub(super) const LAYERS: Kind =
    Plain(|text| Layers::parse(text).is_some(), "auto, or a list of basic and hier");
pub(super) const SHAPE: Kind =
    Plain(|text| is_auto(text) || text.parse::<Topology>().is_ok(), topology::SHAPE);

const NEVER: &[&str] = &["inf", "infinity", "never"];

fn is_auto(text: &str) -> bool {
    one_of(text, &["auto"])
}

/// Yes or no.
pub fn switch(text: &str) -> Option<bool> {
    let is_on = one_of(text.trim(), &["y", "yes", "on", "1", "true", "used"]);
    (is_on || one_of(text.trim(), &["n", "no", "off", "0", "false", "auto"])).then_some(is_on)
}

/// Yes, no, or for `auto` neither.
pub fn wish(text: &str) -> Option<Option<bool>> {
    let wanted = switch(text).or(one_of(text, &["try"]).then_some(true))?;
    Some((!is_auto(text)).then_some(wanted))
}

/// A log level, as the `log` crate numbers them: 0 is off, and 5 is trace. UCX's levels are understood too.
pub fn level(text: &str) -> Option<usize> {
    let levels: [&[&str]; 6] = [
        &["off", "none", "fatal"],
        &["error"],
        &["warn", "warning", "diag"],
        &["info"],
        &["debug"],
        &["trace", "req", "data", "async", "func", "poll"],
    ];
    levels.iter().position(|names| one_of(text, names))
}

/// Whether this rank of a team traces its collectives: rank 0 from the level `info` on, and all above it.
pub fn traces(text: &str, rank: u32) -> Option<bool> {
    match switch(text).or(one_of(text, &["diag"]).then_some(true)) {
        Some(is_on) => Some(is_on && rank == 0),
        None => Some(level(text)? >= level(if rank == 0 { "info" } else { "debug" })?),
    }
}

/// Decimal, or hexadecimal after `0x`.
pub fn number(text: &str) -> Option<u32> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    hexadecimal.map_or(text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()
}

/// With a port, or without one and then with port 0.
pub fn multicast_address(text: &str) -> Option<SocketAddr> {
    let address = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 0)));
    address.ok().filter(|address| address.ip().is_multicast())
}

/// A length of time above zero, or `inf`.
pub fn duration(text: &str) -> Option<Nanos> {
    let units: &[(u64, &[&str])] = &[
        (1, &["ns"]),
        (1_000, &["us", "µs"]),
        (1_000_000, &["ms"]),
        (1_000_000_000, &["", "s", "sec"]),
        (60_000_000_000, &["m", "min"]),
        (3_600_000_000_000, &["h"]),
    ];
    if one_of(text.trim(), NEVER) {
        return Some(Nanos::NEVER);
    }
    scaled(text, units).filter(|&nanos| nanos > 0).map(Nanos)
}

/// The size within a node, and that between nodes. `None` is `auto`, and `u64::MAX` is `inf`.
pub fn thresholds(text: &str) -> Option<[Option<u64>; 2]> {
    let (mut both, mut intra, mut inter) = (None, None, None);
    for part in text.split(',') {
        let (slot, size) = match part.split_once(':') {
            None => (&mut both, part),
            Some((key, size)) if one_of(key.trim(), &["intra"]) => (&mut intra, size),
            Some((key, size)) if one_of(key.trim(), &["inter"]) => (&mut inter, size),
            Some(_) => return None,
        };
        let size = match size.trim() {
            size if is_auto(size) => None,
            size if one_of(size, NEVER) => Some(u64::MAX),
            size => Some(parse_size(size)?),
        };
        if slot.replace(size).is_some() {
            return None;
        }
    }
    Some([intra, inter].map(|size| size.or(both).flatten()))
}
