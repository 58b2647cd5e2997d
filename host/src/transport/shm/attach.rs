//! Cross-memory attach: the kernel copies between two processes' private memory.

use sinew_core::memory::{Cursor, ReceiveBuffer, Segment, SendBuffer};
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

type Call =
    unsafe extern "C" fn(i32, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

/// Fills `room` from the ranges `from` of process `pid`. The ranges are consumed.
pub fn read(pid: i32, from: &mut [Remote], room: ReceiveBuffer) -> io::Result<()> {
    transfer(libc::process_vm_readv, pid, from, room)
}

/// Copies `data` to the ranges `to` of process `pid`, which must not be this one.
pub fn write(pid: i32, to: &mut [Remote], data: SendBuffer) -> io::Result<()> {
    transfer(libc::process_vm_writev, pid, to, data)
}

/// Reads `count` ranges that process `pid` lists at `address`, at most a batch.
pub fn read_list(pid: i32, address: usize, count: usize) -> io::Result<Vec<Remote>> {
    let mut list = vec![Remote::default(); count.min(BATCH)];
    let bytes = list.as_mut_bytes();
    // SAFETY: `bytes` is borrowed until the read has returned.
    let room = unsafe { ReceiveBuffer::new(bytes.as_mut_ptr(), bytes.len()) };
    read(pid, &mut [Remote { address, length: bytes.len() }], room)?;
    Ok(list)
}

fn transfer<const WRITABLE: bool>(
    call: Call,
    pid: i32,
    mut remote: &mut [Remote],
    mut local: Cursor<WRITABLE>,
) -> io::Result<()> {
    while !local.is_empty() {
        let (mut batch, mut ours) = (local.first(MOST), heapless::Vec::<Segment, OUR_BATCH>::new());
        while !batch.is_empty() && ours.push(batch.piece(MOST)).is_ok() {}
        let theirs = remote.len().min(BATCH);
        // SAFETY: both lists are laid out as `iovec`s. Ours describes the cursor, which the kernel
        // writes to only for `read`; the kernel checks theirs.
        let moved = unsafe {
            call(
                pid,
                ours.as_ptr().cast(),
                ours.len() as u64,
                remote.as_ptr().cast(),
                theirs as u64,
                0,
            )
        };
        let mut moved = match usize::try_from(moved) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => moved,
            Err(_) => return Err(io::Error::last_os_error()),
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
