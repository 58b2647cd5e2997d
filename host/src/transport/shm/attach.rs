//! Cross-memory attach: the kernel copies between two processes' private memory.

use sinew_core::memory::{Cursor, ReceiveBuffer, Segment};
use sinew_core::ring::CLAIMS;
use std::io;
use zerocopy::{FromBytes, IntoBytes};

/// The most segments that Linux takes in one call.
const BATCH: usize = 1024;
/// The most segments of ours in one call, which are listed on the stack.
const OUR_BATCH: usize = 128;
/// Linux moves less than 2 GiB in one call.
const MOST: usize = 1 << 30;

/// A range of another process's memory, laid out as `iovec`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Remote {
    pub address: usize,
    pub length: usize,
}

/// Contiguous parts of several messages, for one system call.
#[derive(Default)]
pub struct Batch {
    ours: heapless::Vec<Segment, CLAIMS>,
    theirs: heapless::Vec<Remote, CLAIMS>,
}

impl Batch {
    /// Adds a copy between `buffer` and `address`. Returns `false` if the buffer is in pieces, or the batch is full.
    pub fn add<const WRITABLE: bool>(&mut self, buffer: &Cursor<WRITABLE>, address: usize) -> bool {
        let (Some(base), length) = (buffer.contiguous(), buffer.len()) else { return false };
        self.ours.push(Segment { base, length }).is_ok()
            && self.theirs.push(Remote { address, length }).is_ok()
    }

    pub fn is_empty(&self) -> bool {
        self.ours.is_empty()
    }

    /// # Safety
    /// The buffers that were added must still be valid, and writable if `WRITABLE`.
    pub unsafe fn copy<const WRITABLE: bool>(mut self, pid: i32) -> io::Result<()> {
        // SAFETY: the caller's contract.
        let ours = unsafe { Cursor::<WRITABLE>::vectored(&self.ours) };
        copy(pid, &mut self.theirs, ours.ok_or(io::ErrorKind::InvalidInput)?)
    }
}

/// Fills `room` from the `count` ranges that process `pid` lists `at` an address.
pub fn gather(
    pid: i32,
    mut at: usize,
    mut count: usize,
    mut room: ReceiveBuffer,
) -> io::Result<()> {
    while !room.is_empty() {
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut list = read_list(pid, at, count)?;
        (at, count) = (at.wrapping_add(size_of_val(&list[..])), count - list.len());
        let length = list.iter().fold(0usize, |sum, range| sum.saturating_add(range.length));
        copy(pid, &mut list, room.first(length))?;
        room = room.after(length);
    }
    Ok(())
}

/// Reads `count` ranges that process `pid` lists at `address`, at most a batch.
fn read_list(pid: i32, address: usize, count: usize) -> io::Result<Vec<Remote>> {
    let mut list = vec![Remote::default(); count.min(BATCH)];
    let bytes = list.as_mut_bytes();
    // SAFETY: `bytes` is borrowed until the read has returned.
    let room = unsafe { ReceiveBuffer::new(bytes.as_mut_ptr(), bytes.len()) };
    copy(pid, &mut [Remote { address, length: bytes.len() }], room)?;
    Ok(list)
}

/// Fills `local` from ranges of process `pid` if it is `WRITABLE`, and else copies it to them. The ranges
/// are consumed.
pub fn copy<const WRITABLE: bool>(
    pid: i32,
    mut remote: &mut [Remote],
    mut local: Cursor<WRITABLE>,
) -> io::Result<()> {
    let call = if WRITABLE { libc::process_vm_readv } else { libc::process_vm_writev };
    while !local.is_empty() {
        let (mut batch, mut ours) = (local.first(MOST), heapless::Vec::<Segment, OUR_BATCH>::new());
        while !batch.is_empty() && ours.push(batch.piece(MOST)).is_ok() {}
        let (ours, our_count) = (ours.as_ptr().cast(), ours.len() as u64);
        let (theirs, their_count) = (remote.as_ptr().cast(), remote.len().min(BATCH) as u64);
        // SAFETY: both lists are laid out as `iovec`s. Ours describes the cursor, which the kernel
        // writes to only if it is writable; the kernel checks theirs.
        let mut moved = match unsafe { call(pid, ours, our_count, theirs, their_count, 0) } {
            ..0 => return Err(io::Error::last_os_error()),
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            moved => moved as usize,
        };
        local = local.after(moved);
        while let Some(range) = remote.first_mut().filter(|_| moved > 0) {
            let part = range.length.min(moved);
            (range.address, range.length) = (range.address.wrapping_add(part), range.length - part);
            moved -= part;
            if range.length == 0 {
                remote = &mut remote[1..];
            }
        }
    }
    Ok(())
}

/// Whether ranks here can expect to attach to each other, and if not, why.
pub fn probe() -> Result<(), String> {
    let own = std::process::id() as i32;
    let pair = [0usize; 2];
    read_list(own, pair.as_ptr() as usize, 1)
        .map_err(|error| format!("process_vm_readv: {error}"))?;
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match scope.trim() {
        "" | "0" => Ok(()),
        "1" | "2" if rustix::process::geteuid().is_root() => Ok(()),
        scope => Err(format!("kernel.yama.ptrace_scope is {scope}")),
    }
}
