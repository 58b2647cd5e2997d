//! What is posted to a send queue.

use crate::abi::{ibv_ah, mlx5_wqe_av};
use crate::verbs::AddressHandle;
use alloc::sync::Arc;

/// Registered memory of our own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slice {
    /// Its first byte.
    pub address: u64,
    /// Its length, under 2 GiB.
    pub length: u32,
    /// The local key of its registration.
    pub key: u32,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Its first byte.
    pub address: u64,
    /// The remote key of its registration.
    pub key: u32,
}

/// What a work entry does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Fills the peer's next receive.
    Send,
    /// Writes to the peer's memory.
    Write(Remote),
    /// Reads from it.
    Read(Remote),
    /// Adds to a 64-bit word, and reads its earlier value.
    FetchAdd(Remote, u64),
    /// Replaces a 64-bit word by the second number if it is the first, and reads its earlier value.
    CompareSwap(Remote, u64, u64),
}

/// The local side of a work entry.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    /// Up to three pieces, which are copied into the entry.
    Inline(&'a [&'a [u8]]),
    /// Memory that the card uses until the entry has completed.
    Registered(Slice),
    /// Two such pieces, of which neither is empty.
    Gathered(&'a [Slice; 2]),
}

/// Where a UD queue pair or a DC initiator sends to. [`AddressHandle::to_datagram`] and [`AddressHandle::to_target`] make one.
#[derive(Clone)]
pub struct Destination {
    pub(crate) way: Arc<AddressHandle>,
    pub(crate) qp: u32,
    pub(crate) qkey: u32,
    /// All of the above as an mlx5 card reads it.
    pub(crate) vector: mlx5_wqe_av,
}

impl Destination {
    pub(crate) fn handle(&self) -> *mut ibv_ah {
        self.way.raw
    }
}

/// Which earlier entries of its queue pair a work entry waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// None. Under adaptive routing it may take effect before a write that was posted earlier.
    Relaxed,
    /// The reads and atomics.
    Fence,
    /// The writes. Only [`Mode::Direct`](crate::verbs::Mode::Direct) can ask for it.
    Strong,
}

/// One work entry.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    /// What it does.
    pub operation: Operation,
    /// With what.
    pub data: Data<'a>,
    /// To whom, unless the queue pair is connected.
    pub to: Option<&'a Destination>,
    /// Whether it has a completion even if it succeeds.
    pub signal: bool,
    /// What it waits for.
    pub order: Order,
}

impl<'a> Work<'a> {
    /// For a connected queue pair, with no signal and relaxed order.
    #[inline(always)]
    pub fn new(operation: Operation, data: Data<'a>) -> Work<'a> {
        Work { operation, data, to: None, signal: false, order: Order::Relaxed }
    }
}
