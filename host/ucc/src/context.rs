//! Contexts: joining through the caller's allgather, and progress.

use crate::collective::Request;
use crate::library::Library;
use crate::{INVALID, attempt, tell};
use sinew::raw::Crew;
use sinew::{Builder, Error};
use sinew_cabi::ucc::*;
use sinew_cabi::{Lock, answer, export, given};
use std::cell::{Cell, RefCell};

/// An idle context is polled once in this many calls: its caller is waiting for something else.
const IDLE_TURNS: u8 = 64;
/// A busy one is polled this often in one call, if that ends nothing and its ranks have a processor each.
const BUSY_POLLS: u32 = 64;

pub struct Context {
    pub lock: Lock,
    pub crew: Crew,
    pub rank: u32,
    pub running: RefCell<Vec<*mut Request>>,
    #[allow(clippy::vec_box, reason = "a request is handed out by its address")]
    pub spare: RefCell<Vec<Box<Request>>>,
    turns: Cell<u8>,
}

/// An allgather of the caller's, in flight.
pub struct Gathering {
    oob: ucc_oob_coll_t,
    request: Any,
    _own: Vec<u8>,
    pub all: Vec<u8>,
}

impl Gathering {
    pub unsafe fn begin(oob: ucc_oob_coll_t, mut own: Vec<u8>) -> Result<Gathering, Status> {
        let (mut all, mut request) =
            (vec![0; own.len() * oob.n_oob_eps as usize], std::ptr::null_mut());
        let allgather = oob
            .allgather
            .filter(|_| oob.req_test.is_some() && oob.oob_ep < oob.n_oob_eps)
            .ok_or(INVALID)?;
        match allgather(
            own.as_mut_ptr().cast(),
            all.as_mut_ptr().cast(),
            own.len(),
            oob.coll_info,
            &mut request,
        ) {
            UCC_OK => Ok(Gathering { oob, request, _own: own, all }),
            failed => Err(failed),
        }
    }

    /// Whether it has ended. It must not be asked again then.
    pub unsafe fn test(&self) -> Result<bool, Status> {
        let status = self.oob.req_test.map_or(INVALID, |test| test(self.request));
        self.oob.req_free.filter(|_| status != UCC_INPROGRESS).map(|free| free(self.request));
        if status < UCC_OK { Err(status) } else { Ok(status == UCC_OK) }
    }
}

/// Everyone's bytes, which differ in length.
unsafe fn exchange(oob: ucc_oob_coll_t, own: &[u8]) -> Result<Vec<Vec<u8>>, Status> {
    let gather = |own| {
        let gathering = Gathering::begin(oob, own)?;
        while !gathering.test()? {}
        Ok::<_, Status>(gathering.all)
    };
    let lengths = Vec::from_iter(
        numbers(&gather((own.len() as u32).to_le_bytes().into())?).map(|length| length as usize),
    );
    let (mut padded, longest) = (own.to_vec(), lengths.iter().copied().max().unwrap_or(0).max(1));
    padded.resize(longest, 0);
    Ok(gather(padded)?
        .chunks(longest)
        .zip(lengths)
        .map(|(bytes, length)| bytes[..length].to_vec())
        .collect())
}

pub fn numbers(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}

impl Context {
    #[inline(always)]
    unsafe fn progress(&self) {
        let _held = self.lock.hold();
        if self.running.borrow().is_empty() {
            self.turns.update(|turns| turns.wrapping_add(1));
            self.turns.get().is_multiple_of(IDLE_TURNS).then(|| self.crew.progress());
        } else {
            self.advance();
        }
    }

    #[inline(never)]
    unsafe fn advance(&self) {
        for _ in 0..if self.crew.is_crowded() { 1 } else { BUSY_POLLS } {
            self.crew.progress();
            let (mut index, mut any) = (0, false);
            // A callback may start and end others.
            while let Some(request) = { self.running.borrow().get(index).copied() } {
                match (*request).task.and_then(|task| self.crew.finish(task)) {
                    Some(outcome) => {
                        self.running.borrow_mut().remove(index);
                        Request::complete(request, outcome);
                        any = true;
                    }
                    None => index += 1,
                }
            }
            if any {
                return;
            }
        }
    }
}

export! {
    fn ucc_context_create(library: *const Library, params: *const ucc_context_params_t, config: *const Builder, made: *mut *mut Context) -> Status,
        needs(library, params, config, made), else INVALID => attempt(|| {
        let Some(oob) = given!(params.mask & UCC_CONTEXT_PARAM_FIELD_OOB => oob) else {
            sinew_cabi::regret("a context without an out-of-band allgather");
            return Err(UCC_ERR_NOT_SUPPORTED);
        };
        oob.allgather.and(oob.req_test).filter(|_| oob.oob_ep < oob.n_oob_eps).ok_or(INVALID)?;
        let exchange = |own: &[u8]| exchange(oob, own).map_err(|status| Error::Join(format!("the caller's allgather failed with status {status}")));
        let crew = Crew::join((*config).clone(), oob.oob_ep, oob.n_oob_eps, exchange).map_err(tell)?;
        // Beside the stand-in for libucp, that one speaks for the rank.
        libc::dlsym(libc::RTLD_DEFAULT, c"sinew_stands_in_for_ucp".as_ptr()).is_null().then(|| crew.introduce());
        let (lock, (running, spare, turns)) = (Lock::new((*library).thread_mode == UCC_THREAD_MULTIPLE), Default::default());
        *made = Box::into_raw(Context { lock, crew, rank: oob.oob_ep, running, spare, turns }.into());
        Ok(())
    });
    fn ucc_context_destroy(context: *mut Context) -> Status, needs(context), else INVALID => {
        drop(Box::from_raw(context));
        UCC_OK
    };
    fn ucc_context_progress(context: *const Context) -> Status, needs(context), else INVALID => {
        (*context).progress();
        UCC_OK
    };
    fn ucc_context_get_attr(context: *const Context, attr: *mut ucc_context_attr_t) -> Status, needs(context, attr), else INVALID => {
        if (*attr).mask & (UCC_CONTEXT_ATTR_FIELD_CTX_ADDR | UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN) != 0 {
            sinew_cabi::regret("a context's address");
            return UCC_ERR_NOT_SUPPORTED;
        }
        answer!(attr.mask:
            UCC_CONTEXT_ATTR_FIELD_TYPE => kind = UCC_CONTEXT_SHARED,
            UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE => sync_type = UCC_NO_SYNC_COLLECTIVES,
            UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE => global_work_buffer_size = 0);
        UCC_OK
    };
}
