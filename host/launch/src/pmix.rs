//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` serve it. The library is loaded at run time.

use crate::{Meeting, Place, absent, patience, variable};
use libloading::Library;
use sinew_base::settings::Settings;
use sinew_base::{Error, Result};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};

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

#[derive(Clone, Copy)]
struct Calls {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

pub(super) struct Client {
    calls: Calls,
    me: Box<Process>,
    /// How many exchanges there have been. The library may keep the first value of a key.
    round: u32,
}

/// The launcher's own copy is the one that is sure to match it, and is often not on the path.
fn load() -> Result<Calls> {
    let maps =
        std::fs::read_to_string(format!("/proc/{}/maps", std::os::unix::process::parent_id()))
            .unwrap_or_default();
    let parents = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .find(|path| path.contains("/libpmix.so"));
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
    fn check(&self, what: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(Error::Join(format!("{what} failed: {}", text.to_string_lossy())))
    }
}

pub(super) fn place() -> Result<Place> {
    let (calls, mut me) = (load()?, Box::new(Process { namespace: [0; 256], rank: 0 }));
    // SAFETY: it fills in one process, and takes no directives.
    calls.check("PMIx_Init", unsafe { (calls.init)(&raw mut *me, null(), 0) })?;
    let client = Client { calls, me, round: 0 };
    let size = client
        .get(WILDCARD, c"pmix.job.size", &[])?
        .try_into()
        .map_err(|_| Error::Join("PMIx gave no job size".into()))?;
    Ok(Place {
        rank: client.me.rank,
        size: u32::from_ne_bytes(size),
        meeting: Meeting::Pmix(client),
    })
}

impl Client {
    /// The bytes of a byte object or of a 32-bit number, and none of anything else.
    fn get(&self, rank: u32, key: &CStr, directives: &[Info]) -> Result<Vec<u8>> {
        let (process, mut value) = (Process { rank, ..*self.me }, null_mut());
        let list = if directives.is_empty() { null() } else { directives.as_ptr() };
        // SAFETY: on success the library hands over a value, and the bytes of a byte object, from
        // `malloc`. Both are copied and then freed.
        unsafe {
            self.calls.check(
                "PMIx_Get",
                (self.calls.get)(&process, key.as_ptr(), list, directives.len(), &mut value),
            )?;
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

    pub fn exchange(&mut self, size: u32, own: &[u8], settings: &Settings) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let key = CString::new(format!("sinew.address.{}", self.round)).unwrap_or_default();
        let (calls, everyone) = (self.calls, Process { rank: WILDCARD, ..*self.me });
        let value =
            Value { kind: BYTE_OBJECT, data: [own.as_ptr().expose_provenance(), own.len(), 0] };
        let seconds = patience(settings).as_secs().max(1) as c_int;
        let directives = [
            Info::new("pmix.collect", BOOL, &[1]),
            Info::new("pmix.timeout", INT, &seconds.to_ne_bytes()),
        ];
        // SAFETY: the library copies what each call is given before it returns.
        let fenced = unsafe {
            calls.check("PMIx_Put", (calls.put)(GLOBAL, key.as_ptr(), &value))?;
            calls.check("PMIx_Commit", (calls.commit)())?;
            (calls.fence)(&everyone, 1, directives.as_ptr(), directives.len())
        };
        if fenced == TIMED_OUT {
            let at_once = [
                Info::new("pmix.immediate", BOOL, &[1]),
                Info::new("pmix.timeout", INT, &1i32.to_ne_bytes()),
            ];
            let missing: Vec<_> = (0..size)
                .filter(|&rank| self.get(rank, &key, &at_once).is_err())
                .map(|rank| rank as usize)
                .collect();
            return Err(absent(&missing, "this host's PMIx server", settings));
        }
        calls.check("PMIx_Fence", fenced)?;
        (0..size).map(|rank| self.get(rank, &key, &[])).collect()
    }
}

impl Drop for Client {
    /// From here on the launcher does not take our exit for a crash.
    fn drop(&mut self) {
        // SAFETY: it pairs with the one `PMIx_Init` that made this client.
        unsafe { (self.calls.finalize)(null(), 0) };
    }
}
