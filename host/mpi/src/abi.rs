//! The MPI in this process: which binary interface it has, its constants, and the functions that we call.

use crate::datatype::Predefined;
use crate::loader::{self, file_of, symbol};
use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute_copy;
use std::sync::OnceLock;

/// Open MPI's handles are pointers. MPICH's are `int`s, and come with any bits above those.
pub type Handle = usize;
pub type Any = *mut c_void;
pub type Query = unsafe extern "C" fn(Any, Any) -> c_int;
pub type Free = unsafe extern "C" fn(Any) -> c_int;
pub type Cancel = unsafe extern "C" fn(Any, c_int) -> c_int;
pub type Wait = unsafe extern "C" fn(c_int, *mut Any, f64, Any) -> c_int;
pub type Delete = unsafe extern "C" fn(Handle, c_int, Any, Any) -> c_int;
pub type Duplicate = unsafe extern "C" fn(Handle, c_int, Any, Any, Any, *mut c_int) -> c_int;

pub const SUCCESS: c_int = 0;
pub const THREAD_MULTIPLE: c_int = 3;
pub const UNDEFINED: c_int = -32766;

macro_rules! functions {
    ($(#[$about:meta])* $table:ident { $($field:ident $name:literal ($($argument:ty),*);)* }) => {
        $(#[$about])*
        pub struct $table { $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int),* }

        impl $table {
            unsafe fn find(library: Any) -> Option<$table> {
                Some($table { $($field: transmute_copy(&symbol(library, $name)?)),* })
            }
        }
    };
}

functions! {
    /// What every MPI has.
    Functions {
        finalized "PMPI_Finalized" (*mut c_int);
        query_thread "PMPI_Query_thread" (*mut c_int);
        comm_rank "PMPI_Comm_rank" (Handle, *mut c_int);
        comm_size "PMPI_Comm_size" (Handle, *mut c_int);
        comm_remote_size "PMPI_Comm_remote_size" (Handle, *mut c_int);
        comm_test_inter "PMPI_Comm_test_inter" (Handle, *mut c_int);
        comm_group "PMPI_Comm_group" (Handle, *mut Handle);
        comm_dup "PMPI_Comm_dup" (Handle, *mut Handle);
        comm_free "PMPI_Comm_free" (*mut Handle);
        comm_create_keyval "PMPI_Comm_create_keyval" (Duplicate, Delete, *mut c_int, Any);
        comm_set_attr "PMPI_Comm_set_attr" (Handle, c_int, Any);
        comm_call_errhandler "PMPI_Comm_call_errhandler" (Handle, c_int);
        group_translate_ranks "PMPI_Group_translate_ranks" (Handle, c_int, *const c_int, Handle, *mut c_int);
        group_free "PMPI_Group_free" (*mut Handle);
        allgather "PMPI_Allgather" (*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
        allreduce "PMPI_Allreduce" (*const u8, *mut u8, c_int, Handle, Handle, Handle);
        sendrecv "PMPI_Sendrecv" (*const u8, c_int, Handle, c_int, c_int, *mut u8, c_int, Handle, c_int, c_int, Handle, Any);
        type_size "PMPI_Type_size_x" (Handle, *mut i64);
        type_get_extent "PMPI_Type_get_extent" (Handle, *mut isize, *mut isize);
        type_get_envelope "PMPI_Type_get_envelope" (Handle, *mut c_int, *mut c_int, *mut c_int, *mut c_int);
        type_get_contents "PMPI_Type_get_contents" (Handle, c_int, c_int, c_int, *mut c_int, *mut isize, *mut Handle);
        type_contiguous "PMPI_Type_contiguous" (c_int, Handle, *mut Handle);
        type_create_hindexed "PMPI_Type_create_hindexed" (c_int, *const c_int, *const isize, Handle, *mut Handle);
        type_commit "PMPI_Type_commit" (*mut Handle);
        type_free "PMPI_Type_free" (*mut Handle);
        pack "PMPI_Pack" (*const u8, c_int, Handle, *mut u8, c_int, *mut c_int, Handle);
        unpack "PMPI_Unpack" (*const u8, c_int, *mut c_int, *mut u8, c_int, Handle, Handle);
        grequest_start "PMPI_Grequest_start" (Query, Free, Cancel, Any, *mut Handle);
        grequest_complete "PMPI_Grequest_complete" (Handle);
        status_set_elements "PMPI_Status_set_elements" (Any, Handle, c_int);
        status_set_cancelled "PMPI_Status_set_cancelled" (Any, c_int);
        test "PMPI_Test" (*mut Handle, *mut c_int, Any);
    }
}

functions! {
    /// MPI 4 has types that only these describe.
    LargeCounts {
        type_get_envelope "PMPI_Type_get_envelope_c" (Handle, *mut i64, *mut i64, *mut i64, *mut i64, *mut c_int);
        type_get_contents "PMPI_Type_get_contents_c" (Handle, i64, i64, i64, i64, *mut c_int, *mut isize, *mut i64, *mut Handle);
    }
}

functions! {
    /// Open MPI calls whatever is registered whenever it makes progress.
    OpenMpi {
        progress_register "opal_progress_register" (unsafe extern "C" fn() -> c_int);
    }
}

functions! {
    /// MPICH polls such a request while it is waited for or tested.
    Mpich {
        grequest_start "PMPIX_Grequest_start" (Query, Free, Cancel, Query, Wait, Any, *mut Handle);
        iprobe "PMPI_Iprobe" (c_int, c_int, Handle, *mut c_int, Any);
    }
}

pub enum Family {
    OpenMpi(OpenMpi),
    Mpich(Mpich),
}

pub struct Mpi {
    pub call: Functions,
    pub large_counts: Option<LargeCounts>,
    pub family: Family,
    /// The bits of a word that make a handle.
    pub mask: Handle,
    pub in_place: usize,
    pub status_ignore: usize,
    pub world: Handle,
    pub alone: Handle,
    pub no_communicator: Handle,
    pub no_datatype: Handle,
    pub byte: Handle,
    pub bit_or: Handle,
    /// `MPI_COMBINER_NAMED`. Those of a duplicate and of a contiguous type are the next two.
    pub named: c_int,
    /// `MPI_ERR_TRUNCATE`. `MPI_ERR_OTHER` is the next.
    pub truncated: c_int,
    pub predefined: Predefined,
}

impl Mpi {
    /// `None` if it has neither interface.
    #[inline]
    pub fn get() -> Option<&'static Mpi> {
        static FOUND: OnceLock<Option<Mpi>> = OnceLock::new();
        // SAFETY: each function is given the type that the MPI standard has for it.
        FOUND.get_or_init(|| unsafe { Mpi::find() }).as_ref()
    }

    #[cold]
    unsafe fn find() -> Option<Mpi> {
        let own = loader::next("PMPI_Allgather")?;
        let path = CStr::from_ptr(sinew_cabi::library_of(own.as_ptr())?.dli_fname);
        let library = loader::open(path)?;
        let has = |name| symbol(library, name).is_some_and(|it| file_of(it) == file_of(own));
        // A program that names a predefined object has its own copy, which is the one in use.
        let object = |name: &str| {
            symbol(libc::RTLD_DEFAULT, name).or(symbol(library, name)).map(|it| it.addr().get())
        };
        let (call, large_counts) = (Functions::find(library)?, LargeCounts::find(library));
        // The standard's own interface has the same functions, and other constants.
        let name = path.to_string_lossy();
        if name.rsplit('/').next()?.contains("abi") {
            None
        } else if has("ompi_mpi_comm_world") {
            Some(Mpi {
                predefined: Predefined::new(
                    |name, _| object(&format!("ompi_mpi_{name}")),
                    Some(&call),
                ),
                family: Family::OpenMpi(OpenMpi::find(library)?),
                mask: Handle::MAX,
                in_place: 1,
                status_ignore: 0,
                world: object("ompi_mpi_comm_world")?,
                alone: object("ompi_mpi_comm_self")?,
                no_communicator: object("ompi_mpi_comm_null")?,
                no_datatype: object("ompi_mpi_datatype_null")?,
                byte: object("ompi_mpi_byte")?,
                bit_or: object("ompi_mpi_op_bor")?,
                named: 0,
                truncated: 15,
                call,
                large_counts,
            })
        } else {
            Some(Mpi {
                family: Family::Mpich(Mpich::find(library).filter(|_| has("MPIR_Dup_fn"))?),
                predefined: Predefined::new(|_, handle| Some(handle as Handle), None),
                mask: u32::MAX as Handle,
                in_place: usize::MAX,
                status_ignore: 1,
                world: 0x4400_0000,
                alone: 0x4400_0001,
                no_communicator: 0x0400_0000,
                no_datatype: 0x0c00_0000,
                byte: 0x4c00_010d,
                bit_or: 0x5800_0008,
                named: 1,
                truncated: 14,
                call,
                large_counts,
            })
        }
    }

    /// An element of an array of handles.
    pub unsafe fn handle_at(&self, array: Any, index: usize) -> Handle {
        match self.family {
            Family::OpenMpi(_) => array.cast::<Handle>().add(index).read(),
            Family::Mpich(_) => array.cast::<u32>().add(index).read() as Handle,
        }
    }

    pub fn no_status(&self) -> Any {
        std::ptr::without_provenance_mut(self.status_ignore)
    }

    /// Programs count on a barrier to take in what was sent before it, since MPICH's is made of messages. Its
    /// `MPI_Win_test` would otherwise say no. A probe that finds nothing is the cheapest way to have it poll.
    #[inline]
    pub unsafe fn take_arrivals(&self) {
        const UNLIKELY_TAG: c_int = 32_749;
        if let Family::Mpich(mpich) = &self.family {
            (mpich.iprobe)(0, UNLIKELY_TAG, self.alone, &mut 0, self.no_status());
        }
    }

    /// Lets the MPI go on with its own messages. Testing any request that has not ended does that.
    #[inline(never)]
    pub unsafe fn make_progress(&self) {
        unsafe extern "C" fn query(_: Any, _: Any) -> c_int {
            SUCCESS
        }
        unsafe extern "C" fn free(_: Any) -> c_int {
            SUCCESS
        }
        let (mut request, mut has_ended, nothing) = (0, 0, std::ptr::null_mut());
        if (self.call.grequest_start)(query, free, not_cancelled, nothing, &mut request) == SUCCESS
        {
            (self.call.test)(&mut request, &mut has_ended, self.no_status());
            (self.call.grequest_complete)(request);
            (self.call.test)(&mut request, &mut has_ended, self.no_status());
        }
    }
}

pub unsafe extern "C" fn not_cancelled(_: Any, _: c_int) -> c_int {
    SUCCESS
}

/// What a function writes to its last argument, or else its error. A handle starts as zeros, as MPICH's fill only half.
pub fn answer<T: Default>(ask: impl FnOnce(*mut T) -> c_int) -> Result<T, c_int> {
    let mut value = T::default();
    checked(ask(&raw mut value)).map(|()| value)
}

pub fn checked(code: c_int) -> Result<(), c_int> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}
