//! What is posted to a send queue.

use crate::abi::*;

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

impl Slice {
    /// In a [`ReceiveRing`](crate::mlx5::ReceiveRing), it ends a receive's buffers. So alone it makes one that has none.
    pub const END: Slice = Slice { address: 0, length: 0, key: MLX5_INVALID_LKEY };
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
    /// The same, and then completes the peer's next receive with this number. That receive's buffer is not used.
    WriteWithImmediate(Remote, u32),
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

/// Where a UD queue pair or a DC initiator sends to. An address handle of `verbs` makes one.
#[derive(Clone)]
pub struct Destination {
    /// As an mlx5 card reads it.
    pub(crate) vector: mlx5_wqe_av,
    /// As `libibverbs` does.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code))]
    pub(crate) datagram: Ud,
    #[cfg(feature = "verbs")]
    pub(crate) _handle: Option<alloc::sync::Arc<dyn Send + Sync>>,
}

// SAFETY: its pointer is to an address handle, which any thread may use.
unsafe impl Send for Destination {}
// SAFETY: as above.
unsafe impl Sync for Destination {}

impl Destination {
    /// For a [`SendRing`](crate::mlx5::SendRing) only: the queue pair `qp` at the end of `path`, with its
    /// DC key, or with its UD key in the upper half of `key`.
    pub fn new(path: mlx5_wqe_av, qp: u32, key: u64) -> Destination {
        let (remote_qpn, remote_qkey) = (qp & 0xff_ffff, (key >> 32) as u32);
        let dqp_dct = (remote_qpn | MLX5_EXTENDED_UD_AV).into();
        Destination {
            vector: mlx5_wqe_av { key: key.into(), dqp_dct, ..path },
            datagram: Ud { ah: core::ptr::null_mut(), remote_qpn, remote_qkey },
            #[cfg(feature = "verbs")]
            _handle: None,
        }
    }

    /// The same with the compact address vector, which saves 32 bytes in each entry, if the path has no global header.
    pub fn compact(mut self) -> Destination {
        if self.vector.rgid == [0; 16] {
            self.vector.dqp_dct &= !MLX5_EXTENDED_UD_AV;
        }
        self
    }

    #[inline(always)]
    pub(crate) fn is_extended(&self) -> bool {
        self.vector.dqp_dct.get() & MLX5_EXTENDED_UD_AV != 0
    }
}

/// Which earlier entries of its queue pair a work entry waits for. Each is a fence mode of an mlx5 card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Order {
    /// None. Under adaptive routing it may take effect before a write that was posted earlier.
    Relaxed = 0,
    /// The reads and atomics.
    Fence = MLX5_WQE_CTRL_FENCE,
    /// The writes. Only a [`SendRing`](crate::mlx5::SendRing) can ask for it. `mlx5dv.h` does not name
    /// this mode, but UCX's `ib_mlx5.h` does.
    Strong = 3 << 5,
    /// The [jobs](crate::mlx5::Job). Only a ring can ask for this too.
    Jobs = MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE,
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
