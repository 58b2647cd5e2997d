//! Names, sizes and ranges, as people type them.

pub(crate) fn one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Reads a number, which may have a fraction, and multiplies it by the scale of the unit after it.
pub(crate) fn scaled(text: &str, units: &[(u64, &[&str])]) -> Option<u64> {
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

/// Reads `inf`, or else what `parse` does.
pub(crate) fn unless_inf(text: &str, parse: fn(&str) -> Option<u64>) -> Option<u64> {
    if one_of(text.trim(), &["inf"]) { Some(u64::MAX) } else { parse(text.trim()) }
}

/// Reads `FIRST-LAST`. Both ends are included.
pub(crate) fn range(text: &str, parse: fn(&str) -> Option<u64>) -> Option<(u64, u64)> {
    let (first, last) = text.split_once('-')?;
    unless_inf(first, parse).zip(unless_inf(last, parse)).filter(|(first, last)| first <= last)
}

pub(crate) fn size_range(text: &str) -> Option<(u64, u64)> {
    range(text, parse_size)
}

/// An enum whose variants each have a name for reports and settings, and a line of documentation.
macro_rules! named {
    ($(#[$about:meta])* $enum:ident: $($variant:ident $name:literal $doc:expr;)*) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $enum { $(#[doc = $doc] $variant),* }

        impl $enum {
            /// All of them.
            pub const ALL: &'static [$enum] = &[$($enum::$variant),*];

            /// The name that reports and settings use. It is UCC's, where UCC has one.
            pub const fn name(self) -> &'static str {
                match self { $($enum::$variant => $name),* }
            }
        }
    };
}
pub(crate) use named;
