//! Anonymous shared memory. It has no name in any file system, so nothing outlives its users.

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use sinew_core::wire::Locality;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

/// A file of `size` zero bytes that can grow and never shrink.
pub fn create(name: &str, size: u64) -> io::Result<OwnedFd> {
    let file = unfinished(name, size)?;
    fs::fcntl_add_seals(&file, SealFlags::SEAL)?;
    Ok(file)
}

/// Such a file and its mapping, which is the only way to write to it. A kernel that cannot
/// promise that gives no file.
pub fn publish(name: &str, size: usize) -> io::Result<(Mapping, Option<OwnedFd>)> {
    let file = unfinished(name, size as u64)?;
    let memory = Mapping::new(&file, 0, size)?;
    let sealed = fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE | SealFlags::SEAL);
    Ok((memory, sealed.is_ok().then_some(file)))
}

fn unfinished(name: &str, size: u64) -> io::Result<OwnedFd> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    grow(&file, size)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// Opens such a file of another process of this user's, which takes no help from it. The kernel refuses
/// that unless we may inspect the process. Whatever else the descriptor stands for is left unopened.
pub fn open_in(process: i32, descriptor: u16) -> io::Result<OwnedFd> {
    open_named(format!("/proc/{process}/fd/{descriptor}").into(), "sinew-")
}

/// The same, for the file that was created with this `name`.
pub fn find_in(process: i32, name: &str) -> io::Result<OwnedFd> {
    let mut paths = std::fs::read_dir(format!("/proc/{process}/fd"))?.flatten().map(|it| it.path());
    let found = paths.find(|path| has_name(path, name).unwrap_or(false));
    open_named(found.ok_or(io::ErrorKind::NotFound)?, name)
}

fn has_name(link: impl AsRef<Path>, start: &str) -> io::Result<bool> {
    let target = fs::readlink(link.as_ref(), [])?;
    Ok(target
        .as_bytes()
        .strip_prefix(b"/memfd:")
        .is_some_and(|it| it.starts_with(start.as_bytes())))
}

fn open_named(theirs: PathBuf, start: &str) -> io::Result<OwnedFd> {
    let handle = fs::open(theirs, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let ours = format!("/proc/thread-self/fd/{}", handle.as_raw_fd());
    if !has_name(&ours, start)? {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(fs::open(ours, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
}

/// Past the limit on file sizes the kernel would not refuse, but kill us.
pub fn grow(file: impl AsFd, size: u64) -> io::Result<()> {
    match rustix::process::getrlimit(rustix::process::Resource::Fsize).current {
        Some(limit) if size > limit => Err(rustix::io::Errno::FBIG.into()),
        _ => Ok(fs::ftruncate(file, size)?),
    }
}

/// A file takes its pages only when they are touched, so a size that could never be backed would
/// end in the process being killed.
pub fn afford(size: usize) -> io::Result<()> {
    let system = rustix::system::sysinfo();
    let fits = size as u64 <= (system.totalram + system.totalswap) * u64::from(system.mem_unit);
    if fits { Ok(()) } else { Err(rustix::io::Errno::NOMEM.into()) }
}

/// Refuses `size` more bytes of addresses if `ulimit -v` would then leave the heap none, as a small allocation
/// that fails ends the process.
pub fn leave_room(size: usize) -> io::Result<()> {
    // What glibc maps at a time, once it cannot move the break.
    const HEAP: usize = 1 << 20;
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
        Mapping::private(size.saturating_add(HEAP), ProtFlags::empty())?;
    }
    Ok(())
}

/// The size of a file.
pub fn size(file: impl AsFd) -> io::Result<u64> {
    Ok(fs::fstat(file)?.st_size as u64)
}

/// Part of such a file, mapped.
pub struct Mapping {
    base: *mut u8,
    length: usize,
}

// SAFETY: it is plain memory, owned by this value.
unsafe impl Send for Mapping {}

impl Mapping {
    /// For reading and writing.
    pub fn new(file: impl AsFd, offset: u64, length: usize) -> io::Result<Mapping> {
        // SAFETY: the kernel picks an address that nothing else uses.
        unsafe { Mapping::at(None, file, offset, length, true) }
    }

    /// Pages of no file, for this process alone.
    pub fn private(length: usize, access: ProtFlags) -> rustix::io::Result<Mapping> {
        // SAFETY: the kernel picks an address that nothing else uses.
        let base = unsafe { mm::mmap_anonymous(null_mut(), length, access, MapFlags::PRIVATE)? };
        Ok(Mapping { base: base.cast(), length })
    }

    /// Maps it at `place`, if that is given. Refuses a file that is too short or could be made so, as
    /// touching it would raise `SIGBUS`.
    ///
    /// # Safety
    /// Whatever is mapped at `place` is replaced.
    pub unsafe fn at(
        place: Option<*mut u8>,
        file: impl AsFd,
        offset: u64,
        length: usize,
        writable: bool,
    ) -> io::Result<Mapping> {
        let sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || size(&file)?.saturating_sub(offset) < length as u64 {
            return Err(io::Error::other("the shared memory is too short, or may shrink"));
        }
        if place.is_none() {
            leave_room(length)?;
        }
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let flags =
            if place.is_some() { MapFlags::SHARED | MapFlags::FIXED } else { MapFlags::SHARED };
        // SAFETY: the caller's contract.
        let base = unsafe {
            mm::mmap(place.unwrap_or_default().cast(), length, access, flags, file, offset)?
        };
        Ok(Mapping { base: base.cast(), length })
    }

    /// Has the file's pages here taken from a worker's NUMA domain, if it has one, whoever touches them first. It is
    /// only a wish: a full domain, or a kernel that refuses, changes nothing else.
    pub fn prefer(&self, locality: Locality) {
        const MPOL_PREFERRED: libc::c_long = 1;
        const BITS: usize = libc::c_ulong::BITS as usize;
        let Some(domain) = usize::from(locality.domain).checked_sub(1) else { return };
        let mut domains = [0 as libc::c_ulong; 256 / BITS];
        domains[domain / BITS] = 1 << (domain % BITS);
        let (domains, bits, flags) = (domains.as_ptr(), 256usize, 0usize);
        // SAFETY: it reads at most so many bits, and changes no byte of the mapping.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                self.base,
                self.length,
                MPOL_PREFERRED,
                domains,
                bits,
                flags,
            )
        };
    }

    /// A dump would give memory to every page that has not been touched.
    pub fn leave_out_of_core_dumps(&self) {
        // SAFETY: it changes no byte.
        let _ = unsafe { mm::madvise(self.base.cast(), self.length, mm::Advice::LinuxDontDump) };
    }

    /// The first byte, which is aligned to a page.
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.length
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is our own mapping, and whoever kept its address is dropped with it.
        let _ = unsafe { mm::munmap(self.base.cast(), self.length) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a kernel with NUMA, and `mbind`, which a container or an emulator may refuse"]
    fn a_domain_that_is_preferred_holds_for_every_mapping_of_the_file() {
        let file = create("preferred", 4096).unwrap();
        Mapping::new(&file, 0, 4096).unwrap().prefer(Locality { domain: 1, ..Locality::default() });
        let _other = Mapping::new(&file, 0, 4096).unwrap();
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        let line = maps.lines().find(|line| line.contains("memfd:preferred")).unwrap();
        assert!(line.contains("prefer:0"), "{line}");
    }

    #[test]
    fn a_published_file_can_only_be_read() {
        let file = publish("test", 4096).unwrap().1.unwrap();
        assert!(Mapping::new(&file, 0, 4096).is_err() && rustix::io::write(&file, b"x").is_err());
        // SAFETY: no place is given.
        assert!(unsafe { Mapping::at(None, &file, 0, 4096, false) }.is_ok());
    }
}
