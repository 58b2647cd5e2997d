//! Mapped memory and its keys. Memory is a context's, so a packed key has one of Sinew's for each worker.

use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::status::{INVALID, attempt, host_only, tell, unsupported};
use crate::worker::{Worker, copy_out};
use parking_lot::Mutex;
use sinew::raw::{Memory, RemoteMemory, notes};
use sinew::{Key, Rights};
use sinew_cabi::ucp::*;
use sinew_cabi::{answer, export, given};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub struct Mapped {
    memory: Memory,
    /// Whether its pages are locked in memory.
    is_locked: bool,
    context: *const Context,
    keys: Mutex<Vec<(Weak<Worker>, Key)>>,
}

pub struct RemoteKey {
    pub memory: Rc<RemoteMemory>,
    worker: Weak<Worker>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    magic: [u8; 3],
    entries: U16,
    /// The memory's address, its length, and where it is in its file.
    place: [U64; 3],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    worker: U64,
    key: [u8; Key::SIZE],
}

const MAGIC: [u8; 3] = *b"SRK";
/// How many workers that have yet to give out an address a key serves, beside those that have. Open MPI has a worker
/// for each window and thread, and 1,024 bytes for a key.
const MOST_UNKNOWN: usize = 8;

impl Mapped {
    unsafe fn pack(&self) -> Result<(Any, usize), Status> {
        let (all, memory) = ((*self.context).workers.lock().clone(), &self.memory);
        let (mut workers, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|worker| worker.is_known.load(Ordering::Relaxed));
        let room = if workers.is_empty() { others.len() } else { MOST_UNKNOWN };
        workers.extend(others.into_iter().take(room));
        let entries = u16::try_from(workers.len()).map_err(|_| UCS_ERR_NO_RESOURCE)?.into();
        let base = memory.base.expose_provenance() as u64;
        let place = [base, memory.grant.length, memory.file_offset()].map(U64::new);
        let mut packed = Head { magic: MAGIC, entries, place }.as_bytes().to_vec();
        for worker in &workers {
            let (_held, mut keys) = (worker.lock.hold(), self.keys.lock());
            let known = keys.iter().position(|(known, _)| known.as_ptr() == Arc::as_ptr(worker));
            if known.is_none() {
                let key = worker.raw.driver().expose(memory).map_err(tell)?;
                keys.push((Arc::downgrade(worker), key));
            }
            let key = keys[known.unwrap_or(keys.len() - 1)].1.to_bytes();
            packed.extend(Entry { worker: worker.raw.context.own().header.id, key }.as_bytes());
        }
        copy_out(&packed)
    }
}

export! {
    fn ucp_mem_map(context: *const Context, params: *const ucp_mem_map_params_t, made: *mut *mut Mapped) -> Status, needs(context, params, made), else INVALID => attempt(|| {
        if (*params).field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER != 0 {
            return Err(unsupported("an exported memory handle"));
        }
        host_only(given!(params.field_mask & UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE => memory_type))?;
        let length = given!(params.field_mask & UCP_MEM_MAP_PARAM_FIELD_LENGTH => length).filter(|&length| length <= isize::MAX as usize).ok_or(INVALID)?;
        let address = given!(params.field_mask & UCP_MEM_MAP_PARAM_FIELD_ADDRESS => address).unwrap_or(std::ptr::null_mut()).cast::<u8>();
        let flags = given!(params.field_mask & UCP_MEM_MAP_PARAM_FIELD_FLAGS => flags).unwrap_or(0);
        let is_locked = flags & UCP_MEM_MAP_LOCK != 0;
        // Pages are populated on first use anyway, and a symmetric key is a hint.
        if is_locked && flags & UCP_MEM_MAP_NONBLOCK != 0 {
            return Err(INVALID);
        }
        let prot = given!(params.field_mask & UCP_MEM_MAP_PARAM_FIELD_PROT => prot).unwrap_or(!0);
        let mut rights = Rights::empty();
        rights.set(Rights::READ, prot & UCP_MEM_MAP_PROT_REMOTE_READ != 0);
        rights.set(Rights::WRITE, prot & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0);
        rights.set(Rights::ATOMIC, rights == Rights::READ | Rights::WRITE);
        let is_page = !address.is_null() && address.addr().is_multiple_of(libc::sysconf(libc::_SC_PAGESIZE) as usize);
        let memory = match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            // MPICH passes the address of an empty allocation to `free`.
            (true, false) if length == 0 => Memory::given(std::ptr::null_mut(), 0, rights),
            (true, false) => Memory::allocate_in(&(*context).arena, None, length, rights),
            (true, true) if is_page => Memory::allocate_in(&(*context).arena, Some(address), length, rights),
            (false, false) if length == 0 || !address.is_null() => Memory::given(address, length, rights),
            _ => return Err(INVALID),
        }.map_err(tell)?;
        if is_locked && libc::mlock(memory.base.cast(), length) != 0 {
            notes::warn(format_args!("cannot lock {length} bytes in memory: {}; raise the limit (ulimit -l)", std::io::Error::last_os_error()));
            return Err(UCS_ERR_NO_MEMORY);
        }
        *made = Box::into_raw(Mapped { memory, is_locked, context, keys: Mutex::default() }.into());
        Ok(())
    });
    fn ucp_mem_unmap(_context: Any, mapped: *mut Mapped) -> Status, needs(mapped), else INVALID => {
        let mut mapped = Box::from_raw(mapped);
        for (worker, key) in mapped.keys.get_mut().iter().filter_map(|(worker, key)| Some((worker.upgrade()?, *key))) {
            let _held = worker.lock.hold();
            worker.raw.driver().withdraw(key);
        }
        if mapped.is_locked {
            libc::munlock(mapped.memory.base.cast(), mapped.memory.grant.length as usize);
        }
        UCS_OK
    };
    fn ucp_mem_query(mapped: *const Mapped, attr: *mut ucp_mem_attr_t) -> Status, needs(mapped, attr), else INVALID => {
        answer!(attr.field_mask:
            UCP_MEM_ATTR_FIELD_ADDRESS => address = (*mapped).memory.base.cast(),
            UCP_MEM_ATTR_FIELD_LENGTH => length = (*mapped).memory.grant.length as usize,
            UCP_MEM_ATTR_FIELD_MEM_TYPE => mem_type = UCS_MEMORY_TYPE_HOST);
        UCS_OK
    };
    // The header lets sound advice go unheeded.
    fn ucp_mem_advise(context: Any, mapped: *const Mapped, params: *const ucp_mem_advise_params_t) -> Status, needs(context, mapped, params), else INVALID => {
        let (all, memory) = (UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH | UCP_MEM_ADVISE_PARAM_FIELD_ADVICE, &(*mapped).memory);
        let end = || (*params).address.addr().checked_sub(memory.base.addr())?.checked_add((*params).length);
        if (*params).field_mask & all == all && end().is_some_and(|end| end as u64 <= memory.grant.length) { UCS_OK } else { INVALID }
    };

    fn ucp_rkey_pack(_context: Any, mapped: *const Mapped, buffer: *mut Any, size: *mut usize) -> Status, needs(mapped, buffer, size), else INVALID =>
        attempt(|| (*mapped).pack().map(|copy| (*buffer, *size) = copy));
    fn ucp_memh_pack(mapped: *const Mapped, params: *const ucp_memh_pack_params_t, buffer: *mut Any, size: *mut usize) -> Status, needs(params), else INVALID =>
        match given!(params.field_mask & UCP_MEMH_PACK_PARAM_FIELD_FLAGS => flags).unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT {
            0 => ucp_rkey_pack(std::ptr::null_mut(), mapped, buffer, size),
            _ => unsupported("an exported memory handle"),
        };
    fn ucp_rkey_buffer_release(buffer: Any), else () => libc::free(buffer);
    fn ucp_memh_buffer_release(buffer: Any), else () => libc::free(buffer);

    fn ucp_ep_rkey_unpack(endpoint: *const Endpoint, packed: *const u8, made: *mut *mut RemoteKey) -> Status, needs(endpoint, packed, made), else INVALID => attempt(|| {
        let (worker, peer, _held) = (&*(*endpoint).worker, (*endpoint).peer.get(), (*(*endpoint).worker).lock.hold());
        let head = if packed.cast::<[u8; 3]>().read() == MAGIC { &*packed.cast::<Head>() } else { return Err(INVALID) };
        let entries = std::slice::from_raw_parts(packed.add(size_of::<Head>()).cast::<Entry>(), head.entries.get().into());
        let entry = entries.iter().find(|entry| entry.worker == worker.raw.context.contact(peer).header.id);
        let why = "a key is not for this endpoint's worker; pack it after that worker's address has been asked for";
        let entry = entry.ok_or(UCS_ERR_UNREACHABLE).inspect_err(|_| notes::warn(why))?;
        let memory = worker.raw.attach(peer, Key::from_bytes(&entry.key).map_err(|_| INVALID)?, head.place.map(U64::get));
        *made = Box::into_raw(RemoteKey { memory, worker: worker.itself.clone() }.into());
        Ok(())
    });
    fn ucp_rkey_ptr(key: *const RemoteKey, address: u64, here: *mut *mut u8) -> Status, needs(key, here), else INVALID => attempt(|| {
        let (key, worker) = (&*key, (*key).worker.upgrade().ok_or(INVALID)?);
        let _held = worker.lock.hold();
        while !worker.raw.is_settled(&key.memory) {
            worker.progress();
        }
        key.memory.locate(address).map(|found| *here = found).ok_or(UCS_ERR_UNREACHABLE)
    });
    fn ucp_rkey_destroy(key: *mut RemoteKey), needs(key), else () => {
        let worker = (*key).worker.upgrade();
        let _held = worker.as_ref().map(|worker| worker.lock.hold());
        drop(Box::from_raw(key));
    };
}
