//! Every rank's address, kept as the bytes that it came in. A node's ranks share one copy of a large table.

use crate::sys::sealed::{self, Sealed};
use crate::{Error, Result};
use sinew_core::Peer;
use sinew_core::wire::Address;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

const WORD: usize = size_of::<usize>();
/// A shorter table is not worth a page of its own.
const SHARED_FROM: usize = 4096;

pub struct AddressTable {
    /// The addresses, then where each starts, and then where the last ends.
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    ranks: usize,
}

impl AddressTable {
    pub fn of<'a>(addresses: impl IntoIterator<Item = &'a [u8]>) -> Result<AddressTable> {
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
        for (rank, address) in addresses.into_iter().enumerate() {
            let advice = "run the same version of Sinew on every rank";
            Address::parse(address).map_err(|_| {
                Error::Join(format!("the address of rank {rank} cannot be read; {advice}"))
            })?;
            bytes.extend(address);
            starts.push(bytes.len());
        }
        bytes.extend(starts.iter().flat_map(|start| start.to_ne_bytes()));
        Ok(AddressTable { bytes: Box::new(bytes.into_boxed_slice()), ranks: starts.len() - 1 })
    }

    pub fn parse(bytes: &[u8]) -> Result<AddressTable> {
        AddressTable::of(Address::split(bytes))
    }

    /// Moves a large table into a file, which others can [open](AddressTable::open). Without one it stays as it is.
    pub fn share(&mut self) -> Option<OwnedFd> {
        let bytes = Some(self.all()).filter(|bytes| bytes.len() >= SHARED_FROM)?;
        let file = sealed::create("sinew-addresses", bytes).ok()?;
        *self = AddressTable::open(&file).ok()?;
        Some(file)
    }

    /// The file must be from a rank of this job, which has checked the addresses in it.
    pub fn open(file: impl AsFd) -> io::Result<AddressTable> {
        let bytes = Sealed::map(file)?;
        let end = bytes.as_ref().last_chunk().map(|&word| usize::from_ne_bytes(word));
        let starts = end.and_then(|end| bytes.as_ref().get(end..)?.len().checked_sub(WORD));
        let ranks = starts.ok_or(io::ErrorKind::InvalidData)? / WORD;
        Ok(AddressTable { bytes: Box::new(bytes), ranks })
    }

    fn all(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    /// The addresses, and where each starts.
    fn parts(&self) -> (&[u8], &[[u8; WORD]]) {
        let (addresses, starts) = self.all().split_at(self.all().len() - (self.ranks + 1) * WORD);
        (addresses, starts.as_chunks().0)
    }

    /// One address after another.
    pub fn as_bytes(&self) -> &[u8] {
        self.parts().0
    }

    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    #[inline]
    pub fn len(&self) -> usize {
        self.ranks
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.len() as u32).map(Peer)
    }

    pub fn bytes_of(&self, peer: Peer) -> &[u8] {
        let (addresses, starts) = self.parts();
        let start = |rank: usize| usize::from_ne_bytes(starts[rank]);
        &addresses[start(peer.index())..start(peer.index() + 1)]
    }

    pub fn get(&self, peer: Peer) -> Address<'_> {
        Address::parse(self.bytes_of(peer)).expect("every address was checked")
    }

    /// Whether a rank listens only within its network namespace, while another is outside it.
    pub fn needs_wider_reach(&self) -> bool {
        let headers = || self.peers().map(|peer| self.get(peer).header);
        let first = headers().next().map(|header| header.network);
        headers().any(|header| Some(header.network) != first)
            && headers().any(|header| header.is_local != 0)
    }

    /// Whether a rank's processors are shared by more ranks than there are of them.
    pub fn is_oversubscribed(&self, rank: Peer) -> bool {
        let own = self.get(rank).header;
        let headers = self.peers().map(|peer| self.get(peer).header);
        let sharers =
            headers.filter(|it| (it.machine, it.first_cpu) == (own.machine, own.first_cpu));
        sharers.count() > own.cpus.get().into()
    }
}
