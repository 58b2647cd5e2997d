//! Shared memory that nobody can change, so that it may be read as a plain slice.

use super::mapping;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW);

/// A file that has these bytes for good.
pub fn create(name: &str, bytes: &[u8]) -> io::Result<OwnedFd> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    mapping::grow(&file, bytes.len() as u64)?;
    let mut file = File::from(file);
    file.write_all(bytes)?;
    fs::fcntl_add_seals(&file, SEALS | SealFlags::SEAL)?;
    Ok(file.into())
}

/// All of such a file, mapped.
pub struct Sealed(&'static [u8]);

impl Sealed {
    pub fn map(file: impl AsFd) -> io::Result<Sealed> {
        if !fs::fcntl_get_seals(&file)?.contains(SEALS) {
            return Err(io::Error::other("the shared memory may change"));
        }
        let length = mapping::size(&file)? as usize;
        mapping::leave_room(length)?;
        // Older kernels refuse a shared mapping of such a file. One that is private and never written has the same pages.
        let (access, flags) = (ProtFlags::READ, MapFlags::PRIVATE);
        // SAFETY: the kernel picks an address that nothing else uses, and the seals keep the bytes as they are. The slice
        // is lent out only for as long as this value.
        unsafe {
            let base = mm::mmap(std::ptr::null_mut(), length, access, flags, file, 0)?;
            Ok(Sealed(std::slice::from_raw_parts(base.cast(), length)))
        }
    }
}

impl AsRef<[u8]> for Sealed {
    fn as_ref(&self) -> &[u8] {
        self.0
    }
}

impl Drop for Sealed {
    fn drop(&mut self) {
        let bytes = std::mem::take(&mut self.0);
        // SAFETY: it is our own mapping, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(bytes.as_ptr().cast_mut().cast(), bytes.len()) };
    }
}

#[test]
fn only_a_file_that_cannot_change_is_mapped() {
    let file = create("test", b"bytes").unwrap();
    assert_eq!(Sealed::map(&file).unwrap().as_ref(), b"bytes");
    assert!(rustix::io::pwrite(&file, b"x", 0).is_err());
    assert!(Sealed::map(mapping::create("test", 4096).unwrap()).is_err());
}
