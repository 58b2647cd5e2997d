//! Sees memory go, through `userfaultfd`, so that what is cached for it can be dropped. No allocator is hooked.
//!
//! A mapping is registered in write-protect mode but never protected, so it has no faults to handle. The kernel then
//! tells of each `munmap`, `brk`, `mremap` and discarding `madvise` in it, and holds the caller until our thread has
//! read that. The caller may have any lock, the allocator's too, so that thread takes none and never allocates.

use super::mapping::Mapping;
use super::{library_of, machine, signal};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mm::{ProtFlags, UserfaultfdFlags, userfaultfd};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use zerocopy::IntoBytes;

// From `linux/userfaultfd.h`. Each command takes a structure of 64-bit words.
const USER_MODE_ONLY: u32 = 1;
const VERSION: u64 = 0xaa;
/// The events of `mremap`, of `madvise` and of `munmap`.
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const EVENT_REMAP: u8 = 0x14;
const MODE_WRITE_PROTECT: u64 = 2;
const API: u32 = 0x3f;
const REGISTER: u32 = 0;
const WRITE_PROTECT: u32 = 6;

/// How many ranges are remembered. A reader that falls further behind drops all that it has.
const LOG: usize = 1024;
/// How often a caller makes way for another thread's unmapping, before it does without its cache.
const PATIENCE: usize = 1000;

/// There is one in a process. It is never stopped, as a forked child may keep its descriptor open.
pub struct Monitor {
    file: OwnedFd,
    /// A page of its own to ask the kernel about.
    probe: usize,
    /// Whether an event may have been read that is not in the log yet.
    is_reading: AtomicBool,
    logged: AtomicUsize,
    log: [[AtomicUsize; 2]; LOG],
}

fn control<const N: usize>(file: &OwnedFd, command: u32, mut words: [u64; N]) -> io::Result<()> {
    let request = libc::_IOWR::<[u64; N]>(VERSION as u32, command);
    // SAFETY: the request says how much may be read and written, and that much is there.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), request, words.as_mut_ptr()) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn register(file: &OwnedFd, range: &Range<usize>) -> io::Result<()> {
    control(file, REGISTER, [range.start as u64, range.len() as u64, MODE_WRITE_PROTECT, 0])
}

/// The mappings that `range` lies in, as one range, and the inaccessible one right above them, which may be empty. `Err` has
/// one of them whose pages could change unseen, as those of a file can, or which cannot be pinned for writing.
fn mappings_of(range: &Range<usize>) -> Result<[Range<usize>; 2], Range<usize>> {
    let maps = std::fs::File::open("/proc/self/maps").map_err(|_| range.clone())?;
    let mut found = range.start..range.start;
    for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let fields = Vec::from_iter(line.split_ascii_whitespace());
        let [bounds, rights, _, _, inode, ref path @ ..] = fields[..] else { break };
        let parse = |(start, end)| Some(hexadecimal(start)?..hexadecimal(end)?);
        let Some(mapping) = bounds.split_once('-').and_then(parse) else { break };
        let is_anonymous = inode == "0" || path.first() == Some(&"/anon_hugepage");
        if mapping.start > found.end {
            break;
        } else if mapping.end <= found.end {
            continue;
        } else if found.end >= range.end {
            let is_reserved = is_anonymous && rights == "---p";
            return Ok([found, if is_reserved { mapping } else { 0..0 }]);
        } else if !is_anonymous || !matches!(rights, "rw-p" | "rwxp") {
            return Err(mapping.start.min(range.start)..mapping.end.max(range.end));
        }
        found = found.start.min(mapping.start)..mapping.end;
    }
    if found.end >= range.end { Ok([found, 0..0]) } else { Err(range.clone()) }
}

fn hexadecimal(digits: &str) -> Option<usize> {
    usize::from_str_radix(digits, 16).ok()
}

impl Monitor {
    /// This process's monitor, which is started on first use; or why there can be none.
    pub fn get() -> Result<&'static Monitor, String> {
        // A forked child has its parent's, but neither its thread nor its registrations.
        static STARTED: Mutex<(u32, Result<&Monitor, String>)> =
            Mutex::new((0, Err(String::new())));
        let (mut started, process) = (STARTED.lock(), std::process::id());
        if started.0 != process {
            let refusal = |error| format!("userfaultfd cannot be used: {error}");
            *started = match machine::kernel_version() >= [5, 15] {
                true => (process, Monitor::start().map_err(refusal)),
                false => (process, Err("before Linux 5.15 an unmapping could go unseen".into())),
            };
        }
        started.1.clone()
    }

    fn start() -> io::Result<&'static Monitor> {
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: no fault is ever handled through it, so it changes no memory.
        let file = unsafe { userfaultfd(flags) }?;
        control(&file, API, [VERSION, FEATURES, 0])?;
        let size = rustix::param::page_size();
        let page = Mapping::private(size, ProtFlags::READ | ProtFlags::WRITE)?;
        let (probe, log) =
            (page.base().addr(), [const { [const { AtomicUsize::new(0) }; 2] }; LOG]);
        register(&file, &(probe..probe + size))?;
        // From here on, unmapping it would wait for the thread.
        std::mem::forget(page);
        let monitor = Monitor { file, probe, is_reading: false.into(), logged: 0.into(), log };
        let monitor: &'static Monitor = Box::leak(Box::new(monitor));
        keep_loaded();
        // The thread's own start may allocate, so nothing is watched until it is past that.
        let has_started = std::sync::Arc::new(std::sync::Barrier::new(2));
        let theirs = has_started.clone();
        signal::spawn("sinew-unmap", move || {
            theirs.wait();
            monitor.run();
        })?;
        has_started.wait();
        Ok(monitor)
    }

    fn run(&self) {
        let mut outcome = Err(Errno::AGAIN);
        while matches!(outcome, Ok(_) | Err(Errno::AGAIN | Errno::INTR)) {
            let _ = poll(&mut [PollFd::new(&self.file, PollFlags::IN)], None);
            self.is_reading.store(true, SeqCst);
            let mut message = [0u64; 4];
            outcome = rustix::io::read(&self.file, message.as_mut_bytes());
            if outcome.is_ok() {
                let [_, start, end, length] = message.map(|word| word as usize);
                let end = if message.as_bytes()[0] == EVENT_REMAP { start + length } else { end };
                let [first, last] = &self.log[self.logged.load(SeqCst) % LOG];
                first.store(start, SeqCst);
                last.store(end, SeqCst);
                self.logged.fetch_add(1, SeqCst);
            }
            self.is_reading.store(false, SeqCst);
        }
    }

    /// Whether the log has all the memory that has gone. The kernel tells of an unmapping only after it, when another
    /// thread may already have mapped the same addresses. But until that has been read, it refuses to change protections.
    pub fn is_current(&self) -> bool {
        let unprotect = [self.probe as u64, rustix::param::page_size() as u64, 0];
        for _ in 0..PATIENCE {
            match control(&self.file, WRITE_PROTECT, unprotect) {
                Ok(()) if !self.is_reading.load(SeqCst) => return true,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => break,
                _ => std::thread::yield_now(),
            }
        }
        false
    }

    /// How many ranges have been logged.
    #[inline]
    pub fn logged(&self) -> usize {
        self.logged.load(SeqCst)
    }

    /// Gives `each` the ranges that have gone since the first `seen`, or else all memory, and brings `seen` up to date.
    pub fn catch_up(&self, seen: &mut usize, mut each: impl FnMut(Range<usize>)) {
        let first = std::mem::replace(seen, self.logged());
        for [start, end] in (first..*seen).take(LOG).map(|number| &self.log[number % LOG]) {
            each(start.load(SeqCst)..end.load(SeqCst));
        }
        if self.logged() - first >= LOG {
            each(0..usize::MAX);
        }
    }

    /// Has the going of `range` logged from now on, and returns all for which that holds. `Err` has memory around it that
    /// cannot be watched.
    ///
    /// `mremap` fails on a range of several mappings, and the kernel never merges one that is registered with one that
    /// is not. So whole mappings are registered, and with them the reserve that `mprotect` would grow them into.
    pub fn watch(&self, range: &Range<usize>) -> Result<Range<usize>, Range<usize>> {
        let [mappings, reserve] = mappings_of(range)?;
        register(&self.file, &mappings).map_err(|_| mappings)?;
        if !reserve.is_empty() {
            let _ = register(&self.file, &reserve);
        }
        // Another thread may have unmapped a part of them meanwhile. What is now one mapping with `range` is registered.
        mappings_of(range).map(|[mappings, _]| mappings)
    }
}

/// The thread's code must outlast a `dlclose` of the library that has it.
fn keep_loaded() {
    if let Some(library) = library_of(keep_loaded as *const _) {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the file that is named is loaded already.
        unsafe { libc::dlopen(library.dli_fname, flags) };
    }
}
