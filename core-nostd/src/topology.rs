//! The shape of a pretend node.

use crate::wire::Locality;
use core::fmt;
use core::str::FromStr;

/// A node whose sockets have equally many last-level caches, and whose caches have equally many cores.
///
/// ```
/// let node: sinew_core::topology::Topology = "2x3x2".parse()?;
/// assert_eq!(node.cores(), 12);
/// assert_eq!((node.locality(7).socket, node.locality(7).cache), (2, 4));
/// # Ok::<(), sinew_core::topology::BadShape>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    sockets: u8,
    caches_per_socket: u8,
    cores_per_cache: u16,
}

/// A text is not the shape of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {SHAPE}")]
pub struct BadShape;

pub(crate) const SHAPE: &str = "SOCKETSxCACHESxCORES such as 2x8x8: sockets, caches in each socket and cores in each \
    cache, each above zero, with at most 255 caches in all and 65535 cores in each";

impl Topology {
    /// How many sockets it has.
    pub fn sockets(self) -> u32 {
        self.sockets.into()
    }

    /// How many last-level caches it has in all.
    pub fn caches(self) -> u32 {
        self.sockets() * u32::from(self.caches_per_socket)
    }

    /// How many cores it has in all.
    pub fn cores(self) -> u32 {
        self.caches() * u32::from(self.cores_per_cache)
    }

    /// Where a node's rank of this index runs. Ranks fill the cores in order, and start again at the first if they
    /// outnumber them. The NUMA domain is 0, as a pretend node has no memory.
    pub fn locality(self, local_rank: u32) -> Locality {
        let cache = (local_rank % self.cores() / u32::from(self.cores_per_cache)) as u8;
        Locality { socket: cache / self.caches_per_socket + 1, domain: 0, cache: cache + 1 }
    }
}

impl FromStr for Topology {
    type Err = BadShape;

    fn from_str(text: &str) -> Result<Topology, BadShape> {
        let mut parts = text.split(['x', 'X', '×']);
        let mut next = || parts.next()?.trim().parse::<u16>().ok().filter(|&count| count > 0);
        match (next(), next(), next(), parts.next()) {
            (Some(sockets), Some(caches), Some(cores_per_cache), None)
                if sockets.saturating_mul(caches) <= u8::MAX.into() =>
            {
                let (sockets, caches_per_socket) = (sockets as u8, caches as u8);
                Ok(Topology { sockets, caches_per_socket, cores_per_cache })
            }
            _ => Err(BadShape),
        }
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.sockets, self.caches_per_socket, self.cores_per_cache)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use super::*;
    use std::string::ToString;

    fn place(shape: &str, rank: u32) -> (u8, u8) {
        let found = shape.parse::<Topology>().unwrap().locality(rank);
        (found.socket, found.cache)
    }

    #[test]
    fn ranks_fill_the_cores_in_order_and_wrap_around() {
        let places = [0, 1, 2, 5, 6, 11, 12, 14].map(|rank| place("2x3x2", rank));
        assert_eq!(places, [(1, 1), (1, 1), (1, 2), (1, 3), (2, 4), (2, 6), (1, 1), (1, 2)]);
        assert_eq!(place("255x1x1", 254), (255, 255));
        assert_eq!(place("1x255x65535", 255 * 65535 - 1), (1, 255));
    }

    #[test]
    fn a_shape_is_three_counts_that_an_address_can_number() {
        assert_eq!(" 2 X 12×8 ".parse::<Topology>().unwrap().to_string(), "2x12x8");
        for bad in
            ["", "2x8", "2x8x8x", "2x8x8x2", "0x1x1", "1x1x0", "2x128x1", "256x256x1", "axbxc"]
        {
            assert_eq!(bad.parse::<Topology>(), Err(BadShape), "{bad}");
        }
    }
}
