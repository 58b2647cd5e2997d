//! What Open MPI's `coll/ucc` means, but cannot say through `ucc.h`.
//!
//! - It posts each collective as it initialises it, in MPI's order. But it orders the steps of
//!   `MPI_Comm_idup`, which are non-blocking collectives, only among the non-blocking ones.
//! - Its lists are MPI's, and so signed.
//! - It names a process by its rank in its own job, even one that was spawned or connected to.
//! - If a team is refused, it stops making progress on all the others, and on that rank alone makes
//!   no more. If a collective is refused, it runs its own.

use sinew_cabi::library_of;
use sinew_cabi::ucc::{Any, ucc_oob_coll_t};
use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute_copy;
use std::ptr::null_mut;

/// The Open MPI that has made a context. Its handles are pointers.
pub struct OpenMpi {
    world: Any,
    comm_group: unsafe extern "C" fn(Any, *mut Any) -> c_int,
    group_incl: unsafe extern "C" fn(Any, c_int, *const c_int, *mut Any) -> c_int,
    translate_ranks: unsafe extern "C" fn(Any, c_int, *const c_int, Any, *mut c_int) -> c_int,
    group_free: unsafe extern "C" fn(*mut Any) -> c_int,
}

/// An `MPI_Group`.
struct Group<'a>(&'a OpenMpi, Any);

impl Drop for Group<'_> {
    fn drop(&mut self) {
        // SAFETY: Open MPI has made it, and this is its only handle.
        unsafe { (self.0.group_free)(&mut self.1) };
    }
}

impl OpenMpi {
    /// Recognises `coll/ucc` by its allgather, which is on `MPI_COMM_WORLD`.
    pub unsafe fn find(oob: &ucc_oob_coll_t) -> Option<OpenMpi> {
        let caller = library_of(oob.allgather? as *const c_void)?;
        let library = libc::dlopen(caller.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let symbol =
            |name: &CStr| Some(libc::dlsym(library, name.as_ptr())).filter(|at| !at.is_null());
        let found = || {
            let component = library_of(symbol(c"mca_coll_ucc_component")?)?;
            if component.dli_fbase != caller.dli_fbase {
                return None;
            }
            Some(OpenMpi {
                world: oob.coll_info,
                comm_group: transmute_copy(&symbol(c"PMPI_Comm_group")?),
                group_incl: transmute_copy(&symbol(c"PMPI_Group_incl")?),
                translate_ranks: transmute_copy(&symbol(c"PMPI_Group_translate_ranks")?),
                group_free: transmute_copy(&symbol(c"PMPI_Group_free")?),
            })
        };
        let found = found();
        libc::dlclose(library);
        found
    }

    unsafe fn group(&self, make: impl FnOnce(*mut Any) -> c_int) -> Option<Group<'_>> {
        let mut group = null_mut();
        (make(&raw mut group) == 0).then(|| Group(self, group))
    }

    /// Whether the processes of `communicator` are those ranks of this job, which has `size`. All of
    /// them find the same: if they are of several jobs, each sees one that is not of its own.
    pub unsafe fn is_in_job(&self, communicator: Any, members: &[u32], size: u32) -> bool {
        let group_of = |communicator| self.group(|made| (self.comm_group)(communicator, made));
        let Some((world, team)) = group_of(self.world).zip(group_of(communicator)) else {
            return false;
        };
        // Comparing whole groups takes quadratic time.
        let is_at = |member: c_int, rank: c_int| {
            let (one, mut found) =
                (self.group(|it| (self.group_incl)(world.1, 1, &member, it)), -1);
            one.is_some_and(|one| (self.translate_ranks)(team.1, 1, &rank, one.1, &mut found) == 0)
                && found == 0
        };
        members.iter().zip(0..).all(|(&member, rank)| member < size && is_at(member as c_int, rank))
    }
}
