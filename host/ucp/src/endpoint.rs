//! Endpoints. Those to one worker share a connection, which outlives them unless a forced close has to cut it.

use crate::context::name;
use crate::data::BYTES;
use crate::request::{self, Kind, Params, older};
use crate::status::{self, INVALID, NO_REQUEST, attempt, attempt_start, tell, unsupported};
use crate::worker::{MAGIC, Worker};
use libc::FILE;
use sinew::raw::RawWorker;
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

pub struct Endpoint {
    pub worker: *const Worker,
    pub peer: Cell<Peer>,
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
    /// The last that a message came by.
    recent: Cell<Option<(Peer, *const Endpoint)>>,
    retired: RefCell<VecDeque<Rc<Endpoint>>>,
}

impl Endpoint {
    /// The worker must have counted it.
    fn implicit(worker: &Worker, peer: Peer) -> Endpoint {
        let (on_error, name, lane) = Default::default();
        Endpoint {
            worker,
            peer: peer.into(),
            is_implicit: true,
            on_error,
            user_data: null_mut(),
            name,
            lane,
        }
    }
}

impl Endpoints {
    fn add(&self, endpoint: Endpoint) -> *const Endpoint {
        let endpoint = Rc::new(endpoint);
        self.recent.set(None);
        self.all.borrow_mut().entry(endpoint.peer.get()).or_default().push(endpoint.clone());
        Rc::as_ptr(&endpoint)
    }

    fn remove(
        &self,
        raw: &RawWorker,
        peer: Peer,
        chosen: impl Fn(&Rc<Endpoint>) -> bool,
    ) -> Vec<Rc<Endpoint>> {
        self.recent.set(None);
        let mut all = self.all.borrow_mut();
        let removed = Vec::from_iter(
            all.entry(peer).or_default().extract_if(.., |endpoint| chosen(endpoint)),
        );
        if all[&peer].is_empty() {
            all.remove(&peer);
        }
        removed.iter().for_each(|_| raw.release(peer));
        removed
    }

    /// The caller's newest endpoint to a peer, or else one that is made now.
    #[inline]
    pub fn for_reply(&self, worker: &Worker, peer: Peer) -> *const Endpoint {
        if let Some((_, endpoint)) = self.recent.get().filter(|&(recent, _)| recent == peer) {
            return endpoint;
        }
        let known = self.all.borrow().get(&peer).and_then(|all| all.last()).map(Rc::as_ptr);
        let endpoint = known.unwrap_or_else(|| {
            worker.raw.retain(peer);
            self.add(Endpoint::implicit(worker, peer))
        });
        self.recent.set(Some((peer, endpoint)));
        endpoint
    }

    /// Calls the error handlers of those whose peers are lost, and counts them.
    #[cold]
    pub unsafe fn report_losses(&self, raw: &RawWorker) -> c_uint {
        let lost =
            |(&peer, all): (&Peer, &Vec<Rc<Endpoint>>)| Some((peer, raw.fault(peer)?, all.clone()));
        let (lost, mut called) = (Vec::from_iter(self.all.borrow().iter().filter_map(lost)), 0);
        for (peer, fault, endpoints) in lost {
            if endpoints.iter().any(|endpoint| endpoint.is_implicit)
                && let Some(nobody) = raw.lost_peer()
            {
                let retired = &mut *self.retired.borrow_mut();
                for endpoint in self.remove(raw, peer, |endpoint| endpoint.is_implicit) {
                    endpoint.peer.set(nobody);
                    retired.push_front(endpoint);
                }
                retired.truncate(MOST_RETIRED);
            }
            for endpoint in endpoints {
                if let Some(call) = endpoint.on_error.take() {
                    call(
                        endpoint.user_data,
                        Rc::as_ptr(&endpoint) as Any,
                        status::of(End::Lost(fault)),
                    );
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
    let (raw, _held) = (&(*endpoint.worker).raw, (*endpoint.worker).lock.hold());
    let is_immediate = || raw.is_flushed(endpoint.peer.get());
    attempt_start(|| {
        request::start_on(endpoint, params, is_immediate, |_, token| {
            Ok(raw.flush(endpoint.peer.get(), flush, token))
        })
    })
}

unsafe fn close(endpoint: *const Endpoint, params: Params, is_forced: bool) -> StatusPtr {
    let (worker, peer) = (&*(*endpoint).worker, (*endpoint).peer.get());
    let _held = worker.lock.hold();
    (*endpoint).on_error.set(None);
    let closing = if is_forced {
        worker.raw.abort(peer, |token| request::is_on(token, endpoint));
        attempt_start(|| {
            request::start(worker, params, Kind::Plain, || true, |_, _| Ok(Some(Completion::DONE)))
        })
    } else {
        flush(&*endpoint, params, Flush::Departure)
    };
    worker.endpoints.remove(&worker.raw, peer, |other| Rc::as_ptr(other) == endpoint);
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
        let usable = match flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 && peer == worker.raw.me() {
            true => Err(unsupported("UCP_EP_PARAMS_FLAGS_NO_LOOPBACK on an endpoint to its own worker")),
            false => worker.raw.need_lane(peer).map_err(tell),
        };
        usable.inspect_err(|_| worker.raw.release(peer))?;
        if on_error.is_some() {
            worker.raw.watch(peer);
        }
        *made = worker.endpoints.add(Endpoint { is_implicit: false, on_error: on_error.into(), user_data, name, ..Endpoint::implicit(worker, peer) });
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
                let name = || CString::new((*endpoint.worker).raw.lane(endpoint.peer.get())).unwrap_or_default();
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
        print(stream, &format!("an endpoint on lane {}", worker.raw.lane((*endpoint).peer.get())));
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
