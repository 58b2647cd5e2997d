//! A worker's address and a packed key, as an MPI hands them to the stand-in for `libucp`, with any bytes changed.
#![no_main]

use sinew_cabi::ucp::*;
use std::mem::zeroed;
use std::ptr::{null, null_mut};

const LENGTH: usize = 4096;
/// The two say their own lengths, so this much is readable behind each.
const PADDED: usize = 1 << 23;

unsafe extern "C" {
    fn ucp_init_version(
        major: u32,
        minor: u32,
        params: *const ucp_params_t,
        config: *const u8,
        made: *mut Any,
    ) -> Status;
    fn ucp_cleanup(context: Any);
    fn ucp_worker_create(
        context: Any,
        params: *const ucp_worker_params_t,
        made: *mut Any,
    ) -> Status;
    fn ucp_worker_get_address(worker: Any, address: *mut Any, length: *mut usize) -> Status;
    fn ucp_worker_progress(worker: Any) -> u32;
    fn ucp_ep_create(worker: Any, params: *const ucp_ep_params_t, made: *mut Any) -> Status;
    fn ucp_ep_flush_nb(endpoint: Any, flags: u32, callback: Callback) -> StatusPtr;
    fn ucp_request_is_completed(request: Any) -> i32;
    fn ucp_request_free(request: Any);
    fn ucp_mem_map(context: Any, params: *const ucp_mem_map_params_t, made: *mut Any) -> Status;
    fn ucp_rkey_pack(context: Any, mapped: Any, buffer: *mut Any, length: *mut usize) -> Status;
    fn ucp_ep_rkey_unpack(endpoint: Any, packed: *const u8, made: *mut Any) -> Status;
    fn ucp_rkey_destroy(key: Any);
    fn ucp_put_nbi(endpoint: Any, data: *const u8, length: usize, address: u64, key: Any)
    -> Status;
}
use sinew_ucp as _;

/// A context, and a worker in it.
unsafe fn open() -> (Any, Any) {
    let (mut context, mut worker) = (null_mut(), null_mut());
    unsafe {
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES,
            features: UCP_FEATURE_RMA,
            ..zeroed()
        };
        assert_eq!(ucp_init_version(UCP_API_MAJOR, 0, &params, null(), &mut context), UCS_OK);
        assert_eq!(ucp_worker_create(context, &zeroed(), &mut worker), UCS_OK);
    }
    (context, worker)
}

unsafe fn endpoint(worker: Any, address: *const u8) -> Option<Any> {
    let mut made = null_mut();
    let params = ucp_ep_params_t {
        field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        address,
        ..unsafe { zeroed() }
    };
    (unsafe { ucp_ep_create(worker, &params, &mut made) } == UCS_OK).then_some(made)
}

unsafe fn copied(get: impl FnOnce(*mut Any, *mut usize) -> Status) -> Vec<u8> {
    let (mut bytes, mut length) = (null_mut(), 0);
    assert_eq!(get(&mut bytes, &mut length), UCS_OK);
    unsafe { std::slice::from_raw_parts(bytes.cast(), length).to_vec() }
}

struct Pair {
    workers: [Any; 2],
    endpoint: Any,
    address: Vec<u8>,
    /// Of the middle third of `memory`, and of memory that the stand-in has allocated.
    keys: [Vec<u8>; 2],
    memory: *mut [[u8; LENGTH]; 3],
    padded: Vec<u8>,
    /// It is given the forged addresses and never sends, so none of them is called.
    listener: (Any, Any),
    turns: u32,
}

unsafe fn connect() -> Pair {
    unsafe {
        std::env::set_var("SINEW_NET_DEVICES", "lo");
        std::env::set_var("SINEW_LOG_LEVEL", "fatal");
        let ((_, ours), (context, theirs)) = (open(), open());
        let address = copied(|bytes, length| ucp_worker_get_address(theirs, bytes, length));
        let memory = Box::into_raw(Box::new([[0; LENGTH]; 3]));
        let keys = [((&raw mut (*memory)[1]).cast(), 0), (null_mut(), UCP_MEM_MAP_ALLOCATE)].map(
            |(address, flags)| {
                let field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                    | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                    | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
                let (params, mut mapped) = (
                    ucp_mem_map_params_t { field_mask, address, length: LENGTH, flags, ..zeroed() },
                    null_mut(),
                );
                assert_eq!(ucp_mem_map(context, &params, &mut mapped), UCS_OK);
                copied(|bytes, length| ucp_rkey_pack(context, mapped, bytes, length))
            },
        );
        let endpoint = endpoint(ours, address.as_ptr()).unwrap();
        Pair {
            workers: [ours, theirs],
            endpoint,
            address,
            keys,
            memory,
            padded: vec![0; PADDED],
            listener: open(),
            turns: 0,
        }
    }
}

fn forge(padded: &mut [u8], real: &[u8], changes: &[(u8, u8)]) {
    padded[..real.len()].copy_from_slice(real);
    changes.iter().for_each(|&(at, bits)| padded[usize::from(at) % real.len()] ^= bits);
}

unsafe fn feed(pair: &mut Pair, (kind, offset, changes): (u8, i16, Vec<(u8, u8)>)) {
    unsafe {
        let Some(real) = pair.keys.get(usize::from(kind % 3)) else {
            forge(&mut pair.padded, &pair.address, &changes);
            assert!(
                endpoint(pair.listener.1, pair.padded.as_ptr()).is_some() || !changes.is_empty()
            );
            pair.turns += 1;
            if pair.turns.is_multiple_of(10_000) {
                ucp_cleanup(std::mem::replace(&mut pair.listener, open()).0);
            }
            return;
        };
        forge(&mut pair.padded, real, &changes);
        let mut key = null_mut();
        if ucp_ep_rkey_unpack(pair.endpoint, pair.padded.as_ptr(), &mut key) != UCS_OK {
            return assert!(!changes.is_empty());
        }
        let base = u64::from_le_bytes(pair.padded[5..13].try_into().unwrap());
        // The second goes straight to the memory, if the first has had it mapped.
        for _ in 0..2 {
            ucp_put_nbi(
                pair.endpoint,
                [1; 64].as_ptr(),
                64,
                base.wrapping_add_signed(offset.into()),
                key,
            );
            let flush = ucp_ep_flush_nb(pair.endpoint, 0, None);
            while (flush as isize) > 0 && ucp_request_is_completed(flush) == 0 {
                pair.workers.into_iter().for_each(|worker| _ = ucp_worker_progress(worker));
            }
            ucp_request_free(flush);
        }
        ucp_rkey_destroy(key);
        let [before, within, after] = &mut *pair.memory;
        assert!(*before == [0; LENGTH] && *after == [0; LENGTH]);
        if let (0, true, Ok(at @ ..=4032)) = (kind % 3, changes.is_empty(), usize::try_from(offset))
        {
            assert_eq!(within[at..at + 64], [1; 64]);
        }
        within.fill(0);
    }
}

thread_local!(static PAIR: std::cell::RefCell<Pair> = unsafe { connect() }.into());

libfuzzer_sys::fuzz_target!(|input: (u8, i16, Vec<(u8, u8)>)| {
    // SAFETY: here and above, each pointer is to a local, a leaked buffer or an object of the stand-in's that still lives.
    PAIR.with_borrow_mut(|pair| unsafe { feed(pair, input) })
});
