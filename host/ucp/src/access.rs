//! Puts, gets and atomics.

use crate::data::{BYTES, Data, Stage, contiguous};
use crate::endpoint::Endpoint;
use crate::memory::RemoteKey;
use crate::request::{self, Params, Request, detach, older};
use crate::status::{INVALID, NO_REQUEST, attempt_start};
use sinew_cabi::ucp::*;
use sinew_cabi::{export, given};
use sinew_core::access::{Access, Atomic, Update};
use sinew_core::memory::SendBuffer;

type Ep = *const Endpoint;
type Key = *const RemoteKey;

/// Starts an access that `describe` gives.
#[inline(always)]
unsafe fn access(
    endpoint: Ep,
    address: u64,
    key: Key,
    params: Params,
    describe: impl FnOnce(&mut Request) -> Result<Access, Status>,
) -> StatusPtr {
    let (worker, _held) = (&*(*endpoint).worker, (*(*endpoint).worker).lock.hold());
    attempt_start(|| {
        request::start_on(
            &*endpoint,
            params,
            || is_immediate(endpoint, key),
            #[inline(always)]
            |request, token| {
                Ok(worker.raw.access(
                    (*endpoint).peer.get(),
                    &(*key).memory,
                    address,
                    describe(request)?,
                    token,
                ))
            },
        )
    })
}

unsafe fn is_immediate(endpoint: Ep, key: Key) -> bool {
    (*key).memory.is_direct() && (*(*endpoint).worker).raw.is_clear((*endpoint).peer.get())
}

/// A put or an update that must end at once, though it may have to go as a packet.
#[cold]
unsafe fn access_at_once(
    endpoint: Ep,
    address: u64,
    key: Key,
    params: Params,
    data: Data,
    describe: impl FnOnce(SendBuffer) -> Access,
) -> StatusPtr {
    let (worker, _held) = (&*(*endpoint).worker, (*(*endpoint).worker).lock.hold());
    attempt_start(|| {
        request::send(&*endpoint, params, data, |data, token| {
            worker.raw.access(
                (*endpoint).peer.get(),
                &(*key).memory,
                address,
                describe(data),
                token,
            )
        })
    })
}

#[inline(always)]
unsafe fn put(
    endpoint: Ep,
    buffer: Any,
    count: usize,
    address: u64,
    key: Key,
    params: Params,
) -> StatusPtr {
    if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && !(*key).memory.is_direct() {
        let at_once = |data| access_at_once(endpoint, address, key, params, data, Access::Put);
        return attempt_start(|| params.data(buffer, count).map(at_once));
    }
    access(endpoint, address, key, params, |_| {
        unstaged(|stage| params.data(buffer, count)?.source(stage)).map(Access::Put)
    })
}

#[inline(always)]
unsafe fn atomic(
    endpoint: Ep,
    opcode: u32,
    operand: Data,
    address: u64,
    key: Key,
    params: Params,
) -> Result<StatusPtr, Status> {
    let Params(given) = params;
    let reply = given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER => reply_buffer);
    let update = match operand.datatype {
        _ if operand.count != 1 || reply.is_some_and(Any::is_null) => return Err(INVALID),
        word if word == contiguous(4) => update::<u32>(opcode, operand.buffer, reply)?,
        word if word == contiguous(8) => update::<u64>(opcode, operand.buffer, reply)?,
        _ => return Err(INVALID),
    };
    if reply.is_none() && params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return Ok(access_at_once(endpoint, address, key, params, operand, |_| {
            Access::Update(update)
        }));
    }
    Ok(access(endpoint, address, key, params, |request| {
        Ok(reply.map_or(Access::Update(update), |reply| {
            (request.reply, request.width) = (reply, update.width() as u8);
            Access::Fetch(update)
        }))
    }))
}

/// The header allows no generic datatype here.
#[inline(always)]
fn unstaged<T>(buffer: impl FnOnce(&mut Stage) -> Result<T, Status>) -> Result<T, Status> {
    let mut stage = None;
    buffer(&mut stage).and_then(|buffer| stage.map_or(Ok(buffer), |_| Err(UCS_ERR_UNSUPPORTED)))
}

/// A compare-and-swap finds its new value in `reply`.
#[inline(always)]
unsafe fn update<Word>(opcode: u32, operand: Any, reply: Option<Any>) -> Result<Update, Status>
where
    Update: From<Atomic<Word>>,
{
    let operand = operand.cast::<Word>().read_unaligned();
    Ok(Update::from(match (opcode, reply) {
        (UCP_ATOMIC_OP_ADD, _) => Atomic::Add(operand),
        (UCP_ATOMIC_OP_AND, _) => Atomic::And(operand),
        (UCP_ATOMIC_OP_OR, _) => Atomic::Or(operand),
        (UCP_ATOMIC_OP_XOR, _) => Atomic::Xor(operand),
        (UCP_ATOMIC_OP_SWAP, Some(_)) => Atomic::Swap(operand),
        (UCP_ATOMIC_OP_CSWAP, Some(new)) => {
            Atomic::CompareSwap { expected: operand, new: new.cast::<Word>().read_unaligned() }
        }
        _ => return Err(INVALID),
    }))
}

/// An atomic by the older calls, whose operand is a number.
unsafe fn by_value(
    endpoint: Ep,
    opcode: u32,
    (value, size): (u64, usize),
    reply_buffer: Any,
    (address, key): (u64, Key),
    callback: Callback,
) -> StatusPtr {
    let (narrow, more) =
        (value as u32, if reply_buffer.is_null() { 0 } else { UCP_OP_ATTR_FIELD_REPLY_BUFFER });
    let operand = if size == 4 { &raw const narrow as Any } else { &raw const value as Any };
    ucp_atomic_op_nbx(
        endpoint,
        opcode,
        operand,
        1,
        address,
        key,
        &ucp_request_param_t { reply_buffer, ..older(contiguous(size), callback, more) },
    )
}

export! {
    fn ucp_put_nbx(endpoint: Ep, buffer: Any, count: usize, address: u64, key: Key, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, key, params), else NO_REQUEST =>
        put(endpoint, buffer, count, address, key, Params(params));
    fn ucp_get_nbx(endpoint: Ep, buffer: Any, count: usize, address: u64, key: Key, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, key, params), else NO_REQUEST =>
        access(endpoint, address, key, Params(params), |_| unstaged(|stage| Params(params).data(buffer, count)?.room(stage)).map(Access::Get));
    fn ucp_put_nb(endpoint: Ep, buffer: Any, length: usize, address: u64, key: Key, callback: Callback) -> StatusPtr, else NO_REQUEST =>
        ucp_put_nbx(endpoint, buffer, length, address, key, &older(BYTES, callback, 0));
    fn ucp_get_nb(endpoint: Ep, buffer: Any, length: usize, address: u64, key: Key, callback: Callback) -> StatusPtr, else NO_REQUEST =>
        ucp_get_nbx(endpoint, buffer, length, address, key, &older(BYTES, callback, 0));
    fn ucp_put_nbi(endpoint: Ep, buffer: Any, length: usize, address: u64, key: Key) -> Status, else INVALID => detach(ucp_put_nb(endpoint, buffer, length, address, key, None));
    fn ucp_get_nbi(endpoint: Ep, buffer: Any, length: usize, address: u64, key: Key) -> Status, else INVALID => detach(ucp_get_nb(endpoint, buffer, length, address, key, None));
    fn ucp_put(endpoint: Ep, buffer: Any, length: usize, address: u64, key: Key) -> Status, needs(endpoint), else INVALID =>
        request::wait(&*(*endpoint).worker, ucp_put_nb(endpoint, buffer, length, address, key, None));
    fn ucp_get(endpoint: Ep, buffer: Any, length: usize, address: u64, key: Key) -> Status, needs(endpoint), else INVALID =>
        request::wait(&*(*endpoint).worker, ucp_get_nb(endpoint, buffer, length, address, key, None));

    fn ucp_atomic_op_nbx(endpoint: Ep, opcode: u32, operand: Any, count: usize, address: u64, key: Key, params: *const ucp_request_param_t) -> StatusPtr,
        needs(endpoint, operand, key, params), else NO_REQUEST =>
        attempt_start(|| atomic(endpoint, opcode, Params(params).data(operand, count)?, address, key, Params(params)));
    fn ucp_atomic_post(endpoint: Ep, opcode: u32, value: u64, size: usize, address: u64, key: Key) -> Status, else INVALID => {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => return INVALID,
        };
        detach(by_value(endpoint, opcode, (value, size), std::ptr::null_mut(), (address, key), None)).min(UCS_OK)
    };
    // Its opcodes are those of the newer call.
    fn ucp_atomic_fetch_nb(endpoint: Ep, opcode: u32, value: u64, result: Any, size: usize, address: u64, key: Key, callback: Callback) -> StatusPtr, needs(result), else NO_REQUEST =>
        by_value(endpoint, opcode, (value, size), result, (address, key), callback);
}

/// The oldest atomics, which block.
macro_rules! blocking {
    ($($word:ty: $add:ident $fadd:ident $swap:ident $cswap:ident;)*) => {$(export! {
        fn $add(endpoint: Ep, value: $word, address: u64, key: Key) -> Status, else INVALID => ucp_atomic_post(endpoint, UCP_ATOMIC_POST_OP_ADD, value.into(), size_of::<$word>(), address, key);
        fn $fadd(endpoint: Ep, value: $word, address: u64, key: Key, result: *mut $word) -> Status, needs(endpoint), else INVALID =>
            fetch(endpoint, UCP_ATOMIC_FETCH_OP_FADD, value, address, key, result);
        fn $swap(endpoint: Ep, value: $word, address: u64, key: Key, result: *mut $word) -> Status, needs(endpoint), else INVALID =>
            fetch(endpoint, UCP_ATOMIC_FETCH_OP_SWAP, value, address, key, result);
        fn $cswap(endpoint: Ep, expected: $word, new: $word, address: u64, key: Key, result: *mut $word) -> Status, needs(endpoint, result), else INVALID => {
            *result = new;
            fetch(endpoint, UCP_ATOMIC_FETCH_OP_CSWAP, expected, address, key, result)
        };
    })*};
}

unsafe fn fetch<Word: Into<u64>>(
    endpoint: Ep,
    opcode: u32,
    value: Word,
    address: u64,
    key: Key,
    result: *mut Word,
) -> Status {
    request::wait(
        &*(*endpoint).worker,
        ucp_atomic_fetch_nb(
            endpoint,
            opcode,
            value.into(),
            result.cast(),
            size_of::<Word>(),
            address,
            key,
            None,
        ),
    )
}

blocking! {
    u32: ucp_atomic_add32 ucp_atomic_fadd32 ucp_atomic_swap32 ucp_atomic_cswap32;
    u64: ucp_atomic_add64 ucp_atomic_fadd64 ucp_atomic_swap64 ucp_atomic_cswap64;
}
