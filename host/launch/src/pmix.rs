//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` serve it. The library is loaded at run time.

use crate::environment::variable;
use crate::store::{Client, KeyValueStore, launcher_failed};
use libloading::Library;
use sinew_base::{Error, Result};
use std::ffi::{CStr, CString, c_char, c_int};
use std::io::{self, ErrorKind};
use std::ptr::{null, null_mut};
use std::time::Duration;

const WILDCARD: u32 = 0xffff_fffe;
const GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const INT: u16 = 6;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;
const TIMED_OUT: c_int = -24;

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`. A number is at the start of `data`; a byte object is a pointer and a length.
#[derive(Clone, Copy)]
#[repr(C)]
struct Value {
    kind: u16,
    data: [usize; 3],
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

const _: () =
    assert!(size_of::<Process>() == 260 && size_of::<Value>() == 32 && size_of::<Info>() == 552);

impl Info {
    fn new(name: &str, kind: u16, value: &[u8]) -> Info {
        let (mut key, mut word) = ([0; 512], [0; 8]);
        key[..name.len()].copy_from_slice(name.as_bytes());
        word[..value.len()].copy_from_slice(value);
        Info { key, flags: 0, value: Value { kind, data: [usize::from_ne_bytes(word), 0, 0] } }
    }
}

/// The directives for a call that has a flag and a time-out.
fn directives(flag: &str, is_set: bool, seconds: c_int) -> [Info; 2] {
    [
        Info::new(flag, BOOL, &[is_set.into()]),
        Info::new("pmix.timeout", INT, &seconds.to_ne_bytes()),
    ]
}

type Key = *const c_char;

struct Calls {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, Key, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, Key, *const Info, usize, *mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

pub struct Pmix {
    calls: Calls,
    me: Process,
    patience: Duration,
    has_timed_out: bool,
}

/// The launcher's own copy is the one that is sure to match it, and is often not on the path.
fn load() -> Result<Calls> {
    let parent = std::os::unix::process::parent_id();
    let maps = std::fs::read_to_string(format!("/proc/{parent}/maps")).unwrap_or_default();
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let parents = paths.find(|path| path.contains("/libpmix.so"));
    let beside = variable("OMPI_LIBDIR_LOC").map(|folder| format!("{folder}/libpmix.so.2"));
    let mut reasons = Vec::new();
    for path in beside.as_deref().into_iter().chain(parents).chain(["libpmix.so.2"]) {
        // SAFETY: it is the PMIx library, whose functions have these signatures in versions 3 to 5.
        // It is never unloaded, so they stay valid.
        let calls = unsafe {
            Library::new(path).map(|library| &*Box::leak(Box::new(library))).and_then(|library| {
                Ok(Calls {
                    init: *library.get(b"PMIx_Init")?,
                    put: *library.get(b"PMIx_Put")?,
                    commit: *library.get(b"PMIx_Commit")?,
                    fence: *library.get(b"PMIx_Fence")?,
                    get: *library.get(b"PMIx_Get")?,
                    finalize: *library.get(b"PMIx_Finalize")?,
                    describe: *library.get(b"PMIx_Error_string")?,
                })
            })
        };
        match calls {
            Ok(calls) => return Ok(calls),
            Err(error) => reasons.push(error.to_string()),
        }
    }
    Err(Error::Join(format!(
        "the launcher speaks PMIx, but its library cannot be loaded ({}); put libpmix.so.2 on LD_LIBRARY_PATH",
        reasons.join("; ")
    )))
}

impl Calls {
    fn check(&self, call: &str, status: c_int) -> io::Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(io::Error::other(format!("{call}: {}", text.to_string_lossy())))
    }
}

impl Pmix {
    pub fn connect(patience: Duration) -> Result<Client<Pmix>> {
        let (calls, mut me) = (load()?, Process { namespace: [0; 256], rank: 0 });
        let failed = |error| launcher_failed("PMIx", error);
        // SAFETY: it fills in one process, and takes no directives.
        calls.check("PMIx_Init", unsafe { (calls.init)(&mut me, null(), 0) }).map_err(failed)?;
        let mut client = Pmix { calls, me, patience, has_timed_out: false };
        let size = client.get(WILDCARD, "pmix.job.size").map_err(failed)?.try_into();
        let size = size.or(Err(Error::Join("PMIx gave no job size".into())))?;
        Ok((client, (me.rank, u32::from_ne_bytes(size))))
    }
}

impl KeyValueStore for Pmix {
    fn put(&mut self, _: u32, key: &str, value: &[u8]) -> io::Result<()> {
        let (calls, key) = (&self.calls, CString::new(key)?);
        let data = [value.as_ptr().expose_provenance(), value.len(), 0];
        let value = Value { kind: BYTE_OBJECT, data };
        // SAFETY: the library copies the key and the value before it returns.
        unsafe {
            calls.check("PMIx_Put", (calls.put)(GLOBAL, key.as_ptr(), &value))?;
            calls.check("PMIx_Commit", (calls.commit)())
        }
    }

    fn fence(&mut self, get_all: bool) -> io::Result<()> {
        let everyone = Process { rank: WILDCARD, ..self.me };
        let directives =
            directives("pmix.collect", get_all, self.patience.as_secs().max(1) as c_int);
        // SAFETY: there is one process, and there are two directives.
        let status = unsafe { (self.calls.fence)(&everyone, 1, directives.as_ptr(), 2) };
        self.has_timed_out = status == TIMED_OUT;
        if self.has_timed_out {
            return Err(ErrorKind::TimedOut.into());
        }
        self.calls.check("PMIx_Fence", status)
    }

    /// The bytes of a byte object or of a 32-bit number, and none of anything else.
    fn get(&mut self, rank: u32, key: &str) -> io::Result<Vec<u8>> {
        let (process, key, mut value) =
            (Process { rank, ..self.me }, CString::new(key)?, null_mut());
        let at_once = directives("pmix.immediate", true, 1);
        let (list, count) = if self.has_timed_out { (at_once.as_ptr(), 2) } else { (null(), 0) };
        // SAFETY: on success the library hands over a value, and the bytes of a byte object, from
        // `malloc`. Both are copied and then freed.
        unsafe {
            let status = (self.calls.get)(&process, key.as_ptr(), list, count, &mut value);
            self.calls.check("PMIx_Get", status)?;
            let Some(Value { kind, data }) = value.as_ref().copied() else { return Ok(Vec::new()) };
            libc::free(value.cast());
            let object = std::ptr::with_exposed_provenance_mut::<u8>(data[0]);
            Ok(match kind {
                UINT32 => data[0].to_ne_bytes()[..4].to_vec(),
                BYTE_OBJECT if !object.is_null() => {
                    let bytes = std::slice::from_raw_parts(object, data[1]).to_vec();
                    libc::free(object.cast());
                    bytes
                }
                _ => Vec::new(),
            })
        }
    }
}

impl Drop for Pmix {
    fn drop(&mut self) {
        // SAFETY: it pairs with the one `PMIx_Init` that made this client.
        unsafe { (self.calls.finalize)(null(), 0) };
    }
}
