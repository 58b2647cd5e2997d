//! Finds the definitions that ours hide.

use libc::dl_phdr_info;
use sinew_cabi::library_of;
use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

pub type Symbol = NonNull<c_void>;

/// What would have been called in place of one of our functions.
#[derive(Clone, Copy)]
pub struct Hidden {
    /// Another library's `MPI_` function, which may call our `PMPI_` one.
    pub tool: Option<Symbol>,
    /// The MPI's own.
    pub own: Option<Symbol>,
}

// SAFETY: they are the addresses of functions.
unsafe impl Send for Hidden {}
// SAFETY: as above.
unsafe impl Sync for Hidden {}

impl Hidden {
    /// `profiled` is a name that starts with `PMPI_`.
    #[cold]
    pub fn find(profiled: &str) -> Hidden {
        let own = next(profiled);
        let global = symbol(libc::RTLD_NEXT, &profiled[1..]);
        let plain = if own.is_some() { global } else { next(&profiled[1..]) };
        Hidden { tool: plain.filter(|&it| own.map(file_of) != Some(file_of(it))), own }
    }
}

/// Names the loaded file that holds a symbol.
pub fn file_of(symbol: Symbol) -> Option<*mut c_void> {
    library_of(symbol.as_ptr()).map(|file| file.dli_fbase)
}

pub fn symbol(library: *mut c_void, name: &str) -> Option<Symbol> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name ends in a zero, and the library is open or stands for a scope.
    NonNull::new(unsafe { libc::dlsym(library, name.as_ptr()) })
}

/// A file that is loaded already. It stays so from now on.
pub fn open(path: &CStr) -> Option<*mut c_void> {
    // SAFETY: nothing is loaded, so no code runs.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!library.is_null()).then_some(library)
}

/// The first definition after ours. Python loads its MPI outside the global scope, so every file is asked.
pub fn next(name: &str) -> Option<Symbol> {
    let ours = library_of(next as *const c_void).map(|file| file.dli_fbase);
    symbol(libc::RTLD_NEXT, name).or_else(|| {
        loaded().iter().filter(|path| !path.is_empty()).find_map(|path| {
            let library = open(path)?;
            let found = symbol(library, name).filter(|&found| file_of(found) != ours);
            if found.is_none() {
                // SAFETY: it has just been opened.
                unsafe { libc::dlclose(library) };
            }
            found
        })
    })
}

/// The paths of the files that this process has loaded.
pub fn loaded() -> Vec<CString> {
    unsafe extern "C" fn visit(file: *mut dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        (*all.cast::<Vec<CString>>()).push(CStr::from_ptr((*file).dlpi_name).into());
        0
    }
    let mut all = Vec::new();
    // SAFETY: the list outlives the call, and has the type that `visit` writes.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut all).cast()) };
    all
}
