//! Puts, gets and atomics.

use crate::data::{BYTES, Data, contiguous};
use crate::endpoint::Endpoint;
use crate::memory::RemoteKey;
use crate::params::{Params, older};
use crate::request::{self, Kind, Request, detach};
use crate::status::{INVALID, NO_REQUEST, pointer};
use crate::worker::Worker;
use sinew::raw::{Progress, Token};
use sinew_cabi::ucp::*;
use sinew_cabi::{export, given};
use sinew_core::access::{Access, Atomic, Update};
use sinew_core::memory::Cursor;

type Ep = *const Endpoint;
type Key = *const RemoteKey;

/// Where an access goes.
#[derive(Clone, Copy)]
struct Target {
    endpoint: Ep,
    address: u64,
    key: Key,
}

impl Target {
    #[inline(always)]
    unsafe fn begin(self, worker: &Worker, access: Access, token: Token) -> Progress {
        let peer = (*self.endpoint).peer.get();
        worker.raw.access(peer, &(*self.key).memory, self.address, access, token)
    }

    /// Starts an access that `describe` gives.
    #[inline(always)]
    unsafe fn access(
        self,
        params: Params,
        describe: impl FnOnce(&mut Request) -> Result<Access, Status>,
    ) -> StatusPtr {
        let (endpoint, worker) = (&*self.endpoint, &*(*self.endpoint).worker);
        let _held = worker.lock.hold();
        let is_clear = || worker.raw.driver().engine.is_clear(endpoint.peer.get());
        request::start(
            worker,
            params,
            Kind::Plain,
            || (*self.key).memory.is_direct() && is_clear(),
            #[inline(always)]
            |request, token| {
                request.bind(endpoint);
                Ok(self.begin(worker, describe(request)?, token))
            },
        )
    }

    /// A put, or else an `update`, that must end at once, though it may have to go as a packet.
    #[cold]
    unsafe fn at_once(self, params: Params, data: Data, update: Option<Update>) -> StatusPtr {
        let worker = &*(*self.endpoint).worker;
        let _held = worker.lock.hold();
        let access = |data| update.map_or(Access::Put(data), Access::Update);
        let begin = |data, token| self.begin(worker, access(data), token);
        request::send(&*self.endpoint, params, data, begin)
    }

    #[inline(always)]
    unsafe fn put(self, buffer: Any, count: usize, params: Params) -> StatusPtr {
        if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && !(*self.key).memory.is_direct() {
            let at_once = |data| self.at_once(params, data, None);
            return params.data((buffer, count)).map_or_else(pointer, at_once);
        }
        self.access(params, |_| unstaged(params.data((buffer, count))?).map(Access::Put))
    }

    #[inline(always)]
    unsafe fn atomic(self, opcode: u32, word: Data, params: Params) -> Result<StatusPtr, Status> {
        let Params(given) = params;
        let reply = given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER => reply_buffer);
        let update = match word.datatype {
            _ if word.count != 1 || reply.is_some_and(Any::is_null) => return Err(INVALID),
            size if size == contiguous(4) => update::<u32>(opcode, word.buffer, reply)?,
            size if size == contiguous(8) => update::<u64>(opcode, word.buffer, reply)?,
            _ => return Err(INVALID),
        };
        if reply.is_none() && params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Ok(self.at_once(params, word, Some(update)));
        }
        Ok(self.access(params, |request| {
            Ok(reply.map_or(Access::Update(update), |reply| {
                (request.reply, request.width) = (reply, update.width() as u8);
                Access::Fetch(update)
            }))
        }))
    }

    /// An atomic by the older calls, whose operand is a number of `size` bytes.
    unsafe fn by_value(
        self,
        opcode: u32,
        (value, size): (u64, usize),
        reply: Any,
        cb: Callback,
    ) -> StatusPtr {
        let narrow = value as u32;
        let operand = if size == 4 { &raw const narrow as Any } else { &raw const value as Any };
        let more = if reply.is_null() { 0 } else { UCP_OP_ATTR_FIELD_REPLY_BUFFER };
        let params =
            ucp_request_param_t { reply_buffer: reply, ..older(contiguous(size), cb, more) };
        ucp_atomic_op_nbx(self.endpoint, opcode, operand, 1, self.address, self.key, &params)
    }

    /// The same, and waits for the word's earlier value.
    unsafe fn fetch<Word: Into<u64>>(self, opcode: u32, value: Word, result: *mut Word) -> Status {
        let started = self.by_value(opcode, (value.into(), size_of::<Word>()), result.cast(), None);
        request::wait(&*(*self.endpoint).worker, started)
    }
}

/// The header allows no generic datatype here.
#[inline(always)]
unsafe fn unstaged<const MUT: bool>(data: Data) -> Result<Cursor<MUT>, Status> {
    let mut stage = None;
    let cursor = data.cursor(&mut stage)?;
    stage.map_or(Ok(cursor), |_| Err(UCS_ERR_UNSUPPORTED))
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

export! {
    fn ucp_put_nbx(endpoint: Ep, buffer: Any, count: usize, address: u64, key: Key, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, key, params), else NO_REQUEST =>
        Target { endpoint, address, key }.put(buffer, count, Params(params));
    fn ucp_get_nbx(endpoint: Ep, buffer: Any, count: usize, address: u64, key: Key, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, key, params), else NO_REQUEST =>
        Target { endpoint, address, key }.access(Params(params), |_| unstaged(Params(params).data((buffer, count))?).map(Access::Get));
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
        Params(params).data((operand, count)).and_then(|word| Target { endpoint, address, key }.atomic(opcode, word, Params(params))).unwrap_or_else(pointer);
    fn ucp_atomic_post(endpoint: Ep, opcode: u32, value: u64, size: usize, address: u64, key: Key) -> Status, else INVALID => {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => return INVALID,
        };
        detach(Target { endpoint, address, key }.by_value(opcode, (value, size), std::ptr::null_mut(), None)).min(UCS_OK)
    };
    // Its opcodes are those of the newer call.
    fn ucp_atomic_fetch_nb(endpoint: Ep, opcode: u32, value: u64, result: Any, size: usize, address: u64, key: Key, callback: Callback) -> StatusPtr, needs(result), else NO_REQUEST =>
        Target { endpoint, address, key }.by_value(opcode, (value, size), result, callback);
}

/// The oldest atomics, which block.
macro_rules! blocking {
    ($($word:ty: $add:ident $fadd:ident $swap:ident $cswap:ident;)*) => {$(export! {
        fn $add(endpoint: Ep, value: $word, address: u64, key: Key) -> Status, else INVALID => ucp_atomic_post(endpoint, UCP_ATOMIC_POST_OP_ADD, value.into(), size_of::<$word>(), address, key);
        fn $fadd(endpoint: Ep, value: $word, address: u64, key: Key, result: *mut $word) -> Status, needs(endpoint, result), else INVALID =>
            Target { endpoint, address, key }.fetch(UCP_ATOMIC_FETCH_OP_FADD, value, result);
        fn $swap(endpoint: Ep, value: $word, address: u64, key: Key, result: *mut $word) -> Status, needs(endpoint, result), else INVALID =>
            Target { endpoint, address, key }.fetch(UCP_ATOMIC_FETCH_OP_SWAP, value, result);
        fn $cswap(endpoint: Ep, expected: $word, new: $word, address: u64, key: Key, result: *mut $word) -> Status, needs(endpoint, result), else INVALID => {
            *result = new;
            Target { endpoint, address, key }.fetch(UCP_ATOMIC_FETCH_OP_CSWAP, expected, result)
        };
    })*};
}

blocking! {
    u32: ucp_atomic_add32 ucp_atomic_fadd32 ucp_atomic_swap32 ucp_atomic_cswap32;
    u64: ucp_atomic_add64 ucp_atomic_fadd64 ucp_atomic_swap64 ucp_atomic_cswap64;
}
