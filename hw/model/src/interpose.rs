//! The functions of the C library that lead to the model. Whatever is not about a card goes on to the kernel.

use crate::card::Model;
use libc::{c_char, c_int, c_long, c_void, mode_t, off_t, size_t, ssize_t, syscall};
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

static MODEL: OnceLock<Mutex<Model>> = OnceLock::new();
/// The descriptors that the model has handed out. Others must get by without its lock.
static OURS: [AtomicBool; 1 << 16] = [const { AtomicBool::new(false) }; 1 << 16];

fn is_ours(file: c_int) -> bool {
    OURS.get(file as usize).is_some_and(|ours| ours.load(Relaxed))
}

pub fn claim(file: c_int) -> c_int {
    OURS[file as usize].store(true, Relaxed);
    file
}

fn model() -> MutexGuard<'static, Model> {
    let start = || {
        let model = Model::new();
        let news = model.fabric.news();
        std::thread::Builder::new()
            .name("mlx5-model".into())
            .spawn(move || run(news))
            .expect("a thread");
        Mutex::new(model)
    };
    MODEL.get_or_init(start).lock().unwrap_or_else(PoisonError::into_inner)
}

/// Nothing tells of a doorbell, so the card looks, ever more seldom while there is nothing to do.
fn run(news: c_int) {
    let mut nap = Duration::ZERO;
    loop {
        let busy = model().step();
        nap = if busy {
            Duration::from_micros(20)
        } else {
            (nap * 3 / 2).clamp(Duration::from_micros(20), Duration::from_millis(10))
        };
        let mut file = libc::pollfd { fd: news, events: libc::POLLIN, revents: 0 };
        // SAFETY: both outlive the call.
        unsafe {
            libc::ppoll(
                &mut file,
                1,
                &libc::timespec { tv_sec: 0, tv_nsec: nap.subsec_nanos().into() },
                std::ptr::null(),
            )
        };
    }
}

fn refuse(code: c_int) -> c_int {
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = code };
    -1
}

/// # Safety
/// `path` must be null or a C string.
unsafe fn card_at(path: *const c_char) -> Option<u8> {
    // SAFETY: the caller's contract.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    path.to_str().ok()?.strip_prefix("/dev/infiniband/uverbs")?.parse().ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, found: *mut libc::stat) -> c_int {
    // SAFETY: the contract of the C function, here and below.
    unsafe {
        libc::fstatat(
            libc::AT_FDCWD,
            if card_at(path).is_some() { c"/dev/null".as_ptr() } else { path },
            found,
            0,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: as in `stat`.
    let card = unsafe { card_at(path) };
    // SAFETY: as in `stat`.
    let is_manager =
        !path.is_null() && unsafe { CStr::from_ptr(path) } == c"/dev/infiniband/rdma_cm";
    if card.is_none() && !is_manager {
        // SAFETY: as in `stat`.
        return unsafe { libc::openat(libc::AT_FDCWD, path, flags, mode) };
    }
    let mut model = model();
    if model.options.denied {
        return refuse(libc::EACCES);
    }
    // SAFETY: as in `stat`.
    let file = unsafe { libc::openat(libc::AT_FDCWD, c"/dev/null".as_ptr(), flags) };
    match card {
        _ if file < 0 => {}
        Some(card) => model.open(claim(file), card),
        None => model.groups.open(claim(file)),
    }
    file
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(file: c_int, request: libc::c_ulong, argument: *mut c_void) -> c_int {
    const VERBS: libc::c_ulong = 0xc018_1b01;
    // SAFETY: as in `stat`.
    unsafe {
        match is_ours(file) && request == VERBS {
            true => model().control(file, argument.cast()).map_or_else(refuse, |()| 0),
            false => syscall(libc::SYS_ioctl, c_long::from(file), request, argument) as c_int,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(file: c_int) -> c_int {
    if is_ours(file) {
        OURS[file as usize].store(false, Relaxed);
        model().close(file);
    }
    // SAFETY: as in `stat`.
    unsafe { syscall(libc::SYS_close, c_long::from(file)) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(file: c_int, bytes: *const c_void, length: size_t) -> ssize_t {
    if !is_ours(file) {
        // SAFETY: as in `stat`.
        return unsafe { syscall(libc::SYS_write, c_long::from(file), bytes, length) } as ssize_t;
    }
    // SAFETY: as in `stat`.
    let (bytes, mut model) = (unsafe { std::slice::from_raw_parts(bytes.cast(), length) }, model());
    let outcome = if model.groups.is_manager(file) {
        model.manage(file, bytes)
    } else {
        model.command(file, bytes)
    };
    drop(model);
    outcome.map_or_else(|code| refuse(code) as ssize_t, |()| length as ssize_t)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: *mut c_void,
    length: size_t,
    rights: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> *mut c_void {
    // SAFETY: as in `stat`.
    let map = |rights: c_int, flags: c_int, file: c_int, offset: off_t| unsafe {
        syscall(
            libc::SYS_mmap,
            at,
            length,
            c_long::from(rights),
            c_long::from(flags),
            c_long::from(file),
            offset,
        ) as *mut c_void
    };
    if !is_ours(file) {
        return map(rights, flags, file, offset);
    }
    let page =
        map(libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
    // The second byte of the page's number says what is mapped, and 8 is device memory.
    let number = offset as usize / rustix::param::page_size();
    if number >> 8 & 0xff != 8 {
        model().map_registers(file, number & 0xff, page as usize);
    }
    page
}

/// The kernel's own list of cards would hide the made-up one.
#[unsafe(no_mangle)]
extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        return refuse(libc::EPROTONOSUPPORT);
    }
    // SAFETY: it takes no pointers.
    unsafe {
        syscall(libc::SYS_socket, c_long::from(family), c_long::from(kind), c_long::from(protocol))
            as c_int
    }
}

/// A thread that has time to spare lends it to the card, which has no processor of its own.
#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> c_int {
    MODEL.get().and_then(|model| model.try_lock().ok()).map(|mut model| model.step());
    // SAFETY: it takes no pointers.
    unsafe { syscall(libc::SYS_sched_yield) as c_int }
}
