//! Collectives with a time-out.
//!
//! Their caller has its buffers back at the deadline, but a peer that is late may still read a message
//! that it was offered. So they run on copies of the buffers, and run on after the deadline.

use crate::INVALID;
use sinew::Collective::{Bcast, Scatter, Scatterv};
use sinew::raw::collectives::Call;
use sinew_cabi::ucc::*;
use sinew_core::memory::Segment;
use std::ops::Range;
use std::time::{Duration, Instant};

pub struct Timeout {
    pub limit: Duration,
    /// While the caller waits for it.
    pub deadline: Option<Instant>,
    /// The caller's, on the copies.
    pub call: Call,
    /// Whether the one buffer of a call in place is only read.
    is_source: bool,
    _copies: Vec<Vec<u8>>,
}

/// Copies the listed `blocks`, or with none listed everything. Gaps may not even be mapped.
unsafe fn copy(from: Segment, to: Segment, blocks: &[Range<usize>]) {
    let whole = blocks.is_empty().then_some(0..from.length);
    for block in blocks.iter().cloned().chain(whole) {
        from.base.add(block.start).copy_to_nonoverlapping(to.base.add(block.start), block.len());
    }
}

impl Timeout {
    /// Gives `None` for a time-out that is too long ever to pass.
    #[cold]
    pub fn new(seconds: f64, call: &Call, rank: usize) -> Result<Option<Box<Timeout>>, Status> {
        if seconds.is_nan() {
            return Err(INVALID);
        }
        if seconds > f64::from(u32::MAX) {
            return Ok(None);
        }
        let (mut call, mut copies) = (call.clone(), Vec::new());
        for buffer in call.input.iter_mut().chain([&mut call.output]) {
            let mut copy = Vec::new();
            copy.try_reserve_exact(buffer.length).map_err(|_| UCC_ERR_NO_MEMORY)?;
            buffer.base = copy.as_mut_ptr();
            copies.push(copy);
        }
        let only_sends = matches!(call.collective, Bcast | Scatter | Scatterv);
        let is_source = only_sends && call.root == rank && call.input.is_none();
        let limit = Duration::from_secs_f64(seconds.max(0.0));
        Ok(Some(Box::new(Timeout { limit, deadline: None, call, is_source, _copies: copies })))
    }

    pub unsafe fn copy_in(&self, callers: &Call) {
        // A reduction's blocks have no gaps.
        let sends = if callers.reduction.is_none() { &callers.sends[..] } else { &[] };
        match callers.input.zip(self.call.input) {
            Some((from, to)) => copy(from, to, sends),
            None if sends.is_empty() => copy(callers.output, self.call.output, &callers.receives),
            None => copy(callers.output, self.call.output, sends),
        }
    }

    pub unsafe fn copy_out(&self, callers: &Call) {
        if !self.is_source {
            copy(self.call.output, callers.output, &callers.receives);
        }
    }
}
