//! Finds the programs that Open MPI cannot run on `libucp` or `libucc`.
//!
//! It chooses its layers long before the calls that would fail, so those are looked for among the imports.

use libc::dl_phdr_info;
use sinew::raw::{is_mpi_on_one_node, notes};
use std::ffi::{CStr, c_int, c_void};
use std::sync::LazyLock;

/// How the names of Open MPI's own files start. They name every call.
const OPEN_MPI: [&str; 2] = ["libmpi", "mca_"];
/// So does mpi4py's.
const MPI4PY: &str = "MPI.";
const DT_STRTAB: usize = 5;
const DT_STRSZ: usize = 10;

/// The names of a loaded file's dynamic symbols, end to end.
///
/// # Safety
/// `file` must be from the loader, which keeps the file mapped.
unsafe fn names(file: &dl_phdr_info) -> Option<&[u8]> {
    // SAFETY: the headers and the dynamic section have the lengths that the loader and the headers give.
    unsafe {
        let headers = std::slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into());
        let section = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let start = (file.dlpi_addr + section.p_vaddr) as *const [usize; 2];
        let entries = std::slice::from_raw_parts(start, section.p_memsz as usize / 16);
        let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
        let (table, base) = (value(DT_STRTAB)?, file.dlpi_addr as usize);
        // The loader makes the address absolute only where the section is writable.
        let table = if table < base { base + table } else { table };
        Some(std::slice::from_raw_parts(table as *const u8, value(DT_STRSZ)?))
    }
}

/// Whether a loaded file that is not `skipped` has a symbol with `part` in its name.
fn is_named(part: &str, skipped: &[&str]) -> bool {
    unsafe extern "C" fn visit(file: *mut dl_phdr_info, _: usize, query: *mut c_void) -> c_int {
        // SAFETY: the loader describes a file that stays mapped during this call, and hands on our query.
        let (path, names, (part, skipped)) = unsafe {
            (CStr::from_ptr((*file).dlpi_name), names(&*file), *query.cast::<(&str, &[&str])>())
        };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let has_part = |names: &[u8]| names.windows(part.len()).any(|at| at == part.as_bytes());
        let is_skipped = skipped.iter().any(|start| name.starts_with(start.as_bytes()));
        (!is_skipped && names.is_some_and(has_part)).into()
    }
    let mut query = (part, skipped);
    // SAFETY: the query outlives the call, and has the type that `visit` reads.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut query).cast()) != 0 }
}

/// Whether the list of components in Open MPI's `variable` allows one.
fn allows(variable: &str, component: &str) -> bool {
    let list = std::env::var(variable).unwrap_or_default();
    let is_listed = list.trim_start_matches('^').split(',').any(|name| name == component);
    list.is_empty() || is_listed != list.starts_with('^')
}

/// Whether Open MPI runs `--with-ft ulfm`, so that ranks may fail and communicators may be revoked.
pub fn tolerates_faults() -> bool {
    // SAFETY: nothing is loaded, and Open MPI declares the variable as a `bool`, which it sets as it starts.
    static ANSWER: LazyLock<bool> = LazyLock::new(|| unsafe {
        let library = libc::dlopen(c"libmpi.so.40".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !library.is_null()
            && libc::dlsym(library, c"ompi_ftmpi_enabled".as_ptr()).cast::<bool>().as_ref()
                == Some(&true)
    });
    *ANSWER
}

/// The parts of names here are the same in C and in Fortran.
fn obstacle() -> Option<&'static str> {
    if !is_named("ompi_mpi_comm_world", &[]) {
        None
    } else if tolerates_faults() {
        Some("the job tolerates faults, which Open MPI can do only on its own message layer")
    } else if is_named("ompi_mpi_instance_null", &[]) {
        is_named("omm_create_from_group", &[OPEN_MPI[0], OPEN_MPI[1], MPI4PY]).then_some(
            "the program makes communicators from groups, as with MPI sessions, which Open MPI can do \
             only on its own message layer",
        )
    } else {
        let is_apart = !is_mpi_on_one_node() || !allows("OMPI_MCA_btl", "vader");
        let fetches =
            || ["etch_and_op", "et_accumulate"].iter().any(|part| is_named(part, &OPEN_MPI));
        (is_apart && allows("OMPI_MCA_osc", "pt2pt") && fetches()).then_some(
            "the program links MPI_Fetch_and_op or MPI_Get_accumulate, which Open MPI 4 ends between nodes \
             only on its own message layer; if it never calls them, set OMPI_MCA_osc=^pt2pt",
        )
    }
}

/// Whether a stand-in must refuse to start, so that Open MPI uses a layer of its own. It says why once.
pub fn rules_us_out() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let Some(why) = obstacle() else { return false };
        notes::info(why);
        notes::record(format_args!("failed {why}"));
        true
    });
    *ANSWER
}
