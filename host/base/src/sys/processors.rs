//! Sets of processors, written as the kernel writes them: `0-3,8`.

use rustix::thread::{CpuSet, sched_getaffinity};
use std::collections::BTreeSet;
use std::fmt;

/// A set of processors, by the kernel's numbers. A core with SMT has several.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Processors(pub BTreeSet<u16>);

impl Processors {
    /// Those that this thread may run on, or none if the kernel does not say.
    pub fn allowed() -> Processors {
        let set = sched_getaffinity(None).unwrap_or_default();
        (0..CpuSet::MAX_CPU as u16).filter(|&cpu| set.is_set(cpu.into())).collect()
    }

    /// Reads a list, and leaves out any part that is not a number or a range.
    pub fn parse(list: &str) -> Processors {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        };
        list.trim().split(',').filter_map(range).flatten().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        self.0.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those that are also in `other`.
    pub fn within(&self, other: &Processors) -> Processors {
        Processors(&self.0 & &other.0)
    }

    pub fn overlaps(&self, other: &Processors) -> bool {
        !self.0.is_disjoint(&other.0)
    }
}

impl FromIterator<u16> for Processors {
    fn from_iter<I: IntoIterator<Item = u16>>(numbers: I) -> Processors {
        Processors(numbers.into_iter().collect())
    }
}

impl fmt::Display for Processors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = Vec::from_iter(self.iter());
        for (index, run) in numbers.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[test]
fn lists_are_read_and_written_as_the_kernel_does() {
    for list in ["", "7", "0-1", "0-3,8,10-11,65535"] {
        assert_eq!(Processors::parse(&format!("{list}\n")).to_string(), list);
    }
    assert_eq!(Processors::parse("x,3-1,2,0-99999999999").to_string(), "2");
}
