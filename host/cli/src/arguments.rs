//! Parsers for the arguments that several commands take.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use sinew::Collective;
pub use sinew_sim::size;

pub fn ranks(text: &str) -> Result<u32, &'static str> {
    let count = text.trim().parse().ok().filter(|count| (1..=16_384).contains(count));
    count.ok_or("expected a number from 1 to 16384")
}

/// One of `values`, by its name in any case.
pub fn named<T: Copy + Send + Sync + 'static, Name: Into<PossibleValue>>(
    values: &[T],
    name: fn(T) -> Name,
) -> impl TypedValueParser<Value = T> + use<T, Name> {
    let all = Vec::from_iter(values.iter().map(|&value| (name(value).into(), value)));
    PossibleValuesParser::new(all.iter().map(|(name, _)| name.clone())).try_map(move |text| {
        let found = all.iter().find(|(name, _)| name.matches(&text, true));
        found.map(|&(_, value)| value).ok_or("unknown name")
    })
}

pub fn collective() -> impl TypedValueParser<Value = Collective> {
    named(Collective::ALL, Collective::name)
}

/// What a list argument names, or `all` if it was left out.
pub fn or_all<'a, T>(asked: &'a [T], all: &'a [T]) -> &'a [T] {
    if asked.is_empty() { all } else { asked }
}
