//! Endpoints. Those to one worker share a connection, which outlives them unless a forced close has to cut it.

use crate::context::name;
use crate::data::BYTES;
use crate::params::{Params, older};
use crate::request::{self, Kind, Request};
use crate::status::{self, INVALID, NO_REQUEST, attempt, tell, unsupported};
use crate::worker::{MAGIC, Worker, operations};
use libc::FILE;
use sinew::raw::{Driver, Loss, RawWorker};
use sinew_cabi::ucp::*;
use sinew_cabi::{answer, export, given, print, text};
use sinew_core::Peer;
use sinew_core::engine::{Completion, End, Flush};
use sinew_core::wire::AddressHeader;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ffi::{CString, c_uint};
use std::ptr::null_mut;
use std::rc::Rc;

/// How many endpoints that were made for replies stay valid after their peers have left, in case a caller has kept one.
const MOST_RETIRED: usize = 1024;

#[derive(Default)]
pub struct Endpoint {
    pub worker: *const Worker,
    pub peer: Cell<Peer>,
    /// What its operations are known by. They may outlive it, and another may get its address.
    pub serial: u64,
    /// Whether it was made for a reply, and not by the caller.
    is_implicit: bool,
    /// It is called once.
    on_error: Cell<OnError>,
    /// It is the error handler's argument too.
    user_data: Any,
    name: Option<Box<Name>>,
    lane: OnceCell<CString>,
}

#[derive(Default)]
pub struct Endpoints {
    all: RefCell<HashMap<Peer, Vec<Rc<Endpoint>>>>,
    made: Cell<u64>,
    /// The last that a message came by.
    recent: Cell<Option<(Peer, *const Endpoint)>>,
    retired: RefCell<VecDeque<Rc<Endpoint>>>,
    /// A peer that has always been lost, to stand for those of the retired, whose numbers are released.
    nobody: Cell<Option<Peer>>,
}

impl Endpoints {
    /// The driver must have counted it.
    fn add(&self, endpoint: Endpoint) -> *const Endpoint {
        self.made.update(|made| made + 1);
        let endpoint = Rc::new(Endpoint { serial: self.made.get(), ..endpoint });
        self.recent.set(None);
        self.all.borrow_mut().entry(endpoint.peer.get()).or_default().push(endpoint.clone());
        Rc::as_ptr(&endpoint)
    }

    fn remove(&self, raw: &RawWorker, endpoint: *const Endpoint, peer: Peer) {
        self.recent.set(None);
        let mut all = self.all.borrow_mut();
        let Some(list) = all.get_mut(&peer) else { return };
        for _ in list.extract_if(.., |other| Rc::as_ptr(other) == endpoint) {
            raw.driver().release(peer);
        }
        if list.is_empty() {
            all.remove(&peer);
        }
    }

    fn nobody(&self, raw: &RawWorker) -> Option<Peer> {
        if self.nobody.get().is_none() {
            let peer = raw.context.connections(Peer::UNKNOWN).invite(raw.context.own()).ok()?;
            self.nobody.set(Some(peer));
            raw.driver().retain(peer);
            raw.driver().abort_for(Loss::ended(peer, None));
        }
        self.nobody.get()
    }

    /// The caller's newest endpoint to a peer, or else one that is made now.
    #[inline]
    pub fn for_reply(&self, worker: &Worker, peer: Peer) -> *const Endpoint {
        if let Some((_, endpoint)) = self.recent.get().filter(|&(recent, _)| recent == peer) {
            return endpoint;
        }
        let known = self.all.borrow().get(&peer).and_then(|all| all.last()).map(Rc::as_ptr);
        let endpoint = known.unwrap_or_else(|| {
            worker.raw.driver().retain(peer);
            let (peer, is_implicit) = (Cell::new(peer), true);
            self.add(Endpoint { worker, peer, is_implicit, ..Default::default() })
        });
        self.recent.set(Some((peer, endpoint)));
        endpoint
    }

    /// Calls the error handlers of those whose peers are lost, and counts them.
    #[cold]
    pub unsafe fn report_losses(&self, raw: &RawWorker) -> c_uint {
        let lost = |(&peer, all): (&Peer, &Vec<Rc<Endpoint>>)| {
            Some((peer, status::of(End::Lost(raw.driver().engine.fault(peer)?)), all.clone()))
        };
        let (lost, mut called) = (Vec::from_iter(self.all.borrow().iter().filter_map(lost)), 0);
        for (peer, status, endpoints) in lost {
            for endpoint in endpoints.iter().filter(|endpoint| endpoint.is_implicit) {
                let Some(nobody) = self.nobody(raw) else { break };
                self.remove(raw, Rc::as_ptr(endpoint), peer);
                endpoint.peer.set(nobody);
                self.retired.borrow_mut().push_front(endpoint.clone());
                self.retired.borrow_mut().truncate(MOST_RETIRED);
            }
            for endpoint in endpoints {
                if let Some(call) = endpoint.on_error.take() {
                    call(endpoint.user_data, Rc::as_ptr(&endpoint) as Any, status);
                    called += 1;
                }
            }
        }
        called
    }
}

/// The bytes of an address, unless it is not Sinew's.
unsafe fn address_at<'a>(address: *const u8) -> &'a [u8] {
    if address.cast::<[u8; 4]>().read() != MAGIC {
        return &[];
    }
    let address = address.add(MAGIC.len());
    std::slice::from_raw_parts(address, (*address.cast::<AddressHeader>()).length())
}

#[inline(always)]
unsafe fn flush(endpoint: &Endpoint, params: Params, flush: Flush) -> StatusPtr {
    let (worker, _held) = (&*endpoint.worker, (*endpoint.worker).lock.hold());
    let is_immediate = || worker.raw.driver().engine.is_flushed(endpoint.peer.get(), Flush::Sends);
    request::start(
        worker,
        params,
        Kind::Plain,
        is_immediate,
        #[inline(always)]
        |request, token| {
            request.bind(endpoint);
            Ok(worker.flush_peer(endpoint.peer.get(), flush, token))
        },
    )
}

/// Cancels an endpoint's operations without its peer's help. If that may be using the buffer of any, only the end of
/// the connection stops it, and those of other endpoints fail too.
unsafe fn abort(driver: &mut Driver, endpoint: &Endpoint) {
    let (mut started, peer) = (operations(driver), endpoint.peer.get());
    started.retain(|&(_, with, it)| with == peer && (*it.cast::<Request>()).is_bound(endpoint));
    for &(handle, ..) in &started {
        driver.cancel(handle);
    }
    if started.iter().any(|&(handle, ..)| driver.engine.is_pending(handle)) {
        driver.abort(peer);
    }
}

unsafe fn close(endpoint: *const Endpoint, params: Params, is_forced: bool) -> StatusPtr {
    let (worker, peer) = (&*(*endpoint).worker, (*endpoint).peer.get());
    let _held = worker.lock.hold();
    (*endpoint).on_error.set(None);
    let closing = if is_forced {
        abort(&mut worker.raw.driver(), &*endpoint);
        request::start(worker, params, Kind::Plain, || true, |_, _| Ok(Some(Completion::DONE)))
    } else {
        flush(&*endpoint, params, Flush::Departure)
    };
    worker.endpoints.remove(&worker.raw, endpoint, peer);
    closing
}

export! {
    fn ucp_ep_create(worker: *const Worker, params: *const ucp_ep_params_t, made: *mut *const Endpoint) -> Status, needs(worker, params, made), else INVALID => attempt(|| {
        let flags = given!(params.field_mask & UCP_EP_PARAM_FIELD_FLAGS => flags).unwrap_or(0);
        if (*params).field_mask & (UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR) != 0
            || flags & (UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID) != 0
        {
            return Err(unsupported("an endpoint to a socket address"));
        }
        // In every mode a peer's loss ends its operations and calls the handler, as UCX itself has it.
        if given!(params.field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE => err_mode).is_some_and(|mode| mode > UCP_ERR_HANDLING_MODE_FAILOVER) {
            return Err(INVALID);
        }
        let address = given!(params.field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS => address).filter(|address| !address.is_null()).ok_or(INVALID)?;
        let on_error = given!(params.field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLER => on_error).flatten();
        let user_data = given!(params.field_mask & UCP_EP_PARAM_FIELD_USER_DATA => user_data)
            .or(given!(params.field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLER => error_argument)).unwrap_or(null_mut());
        let name = given!(params.field_mask & UCP_EP_PARAM_FIELD_NAME => name).and_then(|given| text(given)).map(|given| name(given).into());
        let (worker, _held) = (&*worker, (*worker).lock.hold());
        let peer = worker.raw.learn(address_at(address)).map_err(tell)?;
        let driver = &mut *worker.raw.driver();
        let usable = match flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 && peer == worker.raw.context.me {
            true => Err(unsupported("UCP_EP_PARAMS_FLAGS_NO_LOOPBACK on an endpoint to its own worker")),
            false => driver.need_lane(peer).map_err(tell),
        };
        usable.inspect_err(|_| driver.release(peer))?;
        if on_error.is_some() {
            driver.watch(peer);
        }
        *made = worker.endpoints.add(Endpoint { worker, peer: peer.into(), on_error: on_error.into(), user_data, name, ..Default::default() });
        Ok(())
    });
    fn ucp_ep_query(endpoint: *const Endpoint, attr: *mut ucp_ep_attr_t) -> Status, needs(endpoint, attr), else INVALID => {
        let (endpoint, _held) = (&*endpoint, (*(*endpoint).worker).lock.hold());
        if (*attr).field_mask & (UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR) != 0 {
            return UCS_ERR_NOT_CONNECTED;
        }
        if (*attr).field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS != 0 {
            (*attr).num_entries = (*attr).num_entries.min(((*attr).entry_size >= size_of::<ucp_transport_entry_t>()).into());
            if (*attr).num_entries > 0 {
                let name = || CString::new((*endpoint.worker).raw.driver().lanes().name(endpoint.peer.get())).unwrap_or_default();
                let lane = endpoint.lane.get_or_init(name);
                *(*attr).entries = ucp_transport_entry_t { transport_name: lane.as_ptr(), device_name: c"sinew".as_ptr() };
            }
        }
        answer!(attr.field_mask: UCP_EP_ATTR_FIELD_NAME => name = endpoint.name.as_deref().copied().unwrap_or_else(|| name("sinew")),
            UCP_EP_ATTR_FIELD_USER_DATA => user_data = endpoint.user_data);
        UCS_OK
    };
    fn ucp_ep_print_info(endpoint: *const Endpoint, stream: *mut FILE), needs(endpoint), else () => {
        let (worker, _held) = (&*(*endpoint).worker, (*(*endpoint).worker).lock.hold());
        print(stream, &format!("an endpoint on lane {}", worker.raw.driver().lanes().name((*endpoint).peer.get())));
    };

    fn ucp_ep_flush_nbx(endpoint: *const Endpoint, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, params), else NO_REQUEST =>
        flush(&*endpoint, Params(params), Flush::Sends);
    fn ucp_ep_flush_nb(endpoint: *const Endpoint, _flags: c_uint, callback: Callback) -> StatusPtr, else NO_REQUEST => ucp_ep_flush_nbx(endpoint, &older(BYTES, callback, 0));
    fn ucp_ep_flush(endpoint: *const Endpoint) -> Status, needs(endpoint), else INVALID => request::wait(&*(*endpoint).worker, ucp_ep_flush_nb(endpoint, 0, None));

    fn ucp_ep_close_nbx(endpoint: *const Endpoint, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, params), else NO_REQUEST =>
        close(endpoint, Params(params), Params(params).flags() & UCP_EP_CLOSE_FLAG_FORCE != 0);
    fn ucp_ep_close_nb(endpoint: *const Endpoint, mode: c_uint) -> StatusPtr, needs(endpoint), else NO_REQUEST =>
        match mode {
            UCP_EP_CLOSE_MODE_FORCE | UCP_EP_CLOSE_MODE_FLUSH => close(endpoint, Params(&older(BYTES, None, 0)), mode == UCP_EP_CLOSE_MODE_FORCE),
            _ => NO_REQUEST,
        };
    fn ucp_disconnect_nb(endpoint: *const Endpoint) -> StatusPtr, else NO_REQUEST => ucp_ep_close_nbx(endpoint, &older(BYTES, None, 0));
    fn ucp_ep_destroy(endpoint: *const Endpoint), needs(endpoint), else () => _ = request::wait(&*(*endpoint).worker, ucp_disconnect_nb(endpoint));
}
