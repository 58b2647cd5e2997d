//! Settings, versions, and the context that workers are made from.

use crate::pool::Annex;
use crate::request::Request;
use crate::status::{INVALID, attempt, tell, unsupported};
use crate::worker::Worker;
use libc::FILE;
use parking_lot::Mutex;
use sinew::Builder;
use sinew::raw::{Arena, JobSize, notes};
use sinew_cabi::ucp::*;
use sinew_cabi::{answer, config, export, given, print, text};
use sinew_core::stall::TagLayout;
use std::ffi::{c_char, c_uint};
use std::sync::Arc;

pub struct Context {
    pub builder: Builder,
    pub annex: Annex,
    pub size: JobSize,
    pub tag_layout: Option<TagLayout>,
    name: Name,
    /// Whether one thread may map memory while another uses a worker, which that touches.
    pub shares_workers: bool,
    pub workers: Mutex<Vec<Arc<Worker>>>,
    /// What `ucp_mem_map` allocates from.
    pub arena: Arc<Arena>,
}

pub fn name(text: &str) -> Name {
    let bytes = &text.as_bytes()[..text.len().min(UCP_ENTITY_NAME_MAX - 1)];
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}

/// Open MPI's, which names these bits as its `tag_sender_mask`.
pub const OPEN_MPI: TagLayout = TagLayout {
    internal: 1 << 63,
    tag: 0x7f_ffff << 40,
    rank: 0xf_ffff << 20,
    communicator: 0xf_ffff,
};
/// MPICH's, as it is built by default. Its own messages have odd ids, or two bits above the tag.
const MPICH: TagLayout = TagLayout {
    communicator: 0xffff << 48,
    rank: 0xffff << 32,
    internal: 3 << 30 | 1 << 48,
    tag: (1 << 30) - 1,
};

/// What the caller's tags mean, if it is an MPI that we know.
unsafe fn tag_layout(sender_mask: u64, hook: Hook) -> Option<TagLayout> {
    if sender_mask == OPEN_MPI.internal | OPEN_MPI.rank | OPEN_MPI.communicator {
        return Some(OPEN_MPI);
    }
    let origin = sinew_cabi::library_of(hook? as *const _)?;
    (sender_mask == 0 && text(origin.dli_fname)?.contains("/libmpi")).then_some(MPICH)
}

export! {
    fn ucp_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint), needs(major, minor, release), else () =>
        (*major, *minor, *release) = (UCP_API_MAJOR, 22, 0);
    fn ucp_get_version_string() -> *const c_char, else c"".as_ptr() => c"1.22.0".as_ptr();
    fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> Status, needs(attr), else INVALID => {
        answer!(attr.field_mask: UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL => max_thread_level = UCS_THREAD_MODE_MULTI);
        UCS_OK
    };

    fn ucp_config_read(scope: *const c_char, file: *const c_char, config: *mut *mut Builder) -> Status, needs(config), else INVALID => attempt(|| {
        config::refuse_file("UCX", file, UCS_ERR_UNSUPPORTED)?;
        config::read("UCX", text(scope)).map(|builder| *config = Box::into_raw(builder.into())).map_err(tell)
    });
    fn ucp_config_release(config: *mut Builder), needs(config), else () => drop(Box::from_raw(config));
    fn ucp_config_modify(config: *mut Builder, name: *const c_char, value: *const c_char) -> Status, needs(config), else INVALID => attempt(|| {
        let (name, value) = text(name).zip(text(value)).ok_or(INVALID)?;
        config::modify(&mut *config, &format!("UCX_{name}"), value).map_err(tell)
    });
    fn ucp_config_print(_config: Any, stream: *mut FILE), else () => print(stream, "`sinew info config` lists the settings");

    fn ucp_init_version(major: c_uint, _minor: c_uint, params: *const ucp_params_t, config: *const Builder, context: *mut *mut Context) -> Status,
        needs(params, context), else INVALID => attempt(|| {
        let features = given!(params.field_mask & UCP_PARAM_FIELD_FEATURES => features).filter(|&features| features != 0 && major == UCP_API_MAJOR).ok_or(INVALID)?;
        let builder = config.as_ref().cloned().map_or_else(|| config::read("UCX", None), Ok).map_err(tell)?;
        let annex = Annex {
            size: given!(params.field_mask & UCP_PARAM_FIELD_REQUEST_SIZE => request_size).unwrap_or(0),
            init: given!(params.field_mask & UCP_PARAM_FIELD_REQUEST_INIT => request_init).flatten(),
            cleanup: given!(params.field_mask & UCP_PARAM_FIELD_REQUEST_CLEANUP => request_cleanup).flatten(),
        };
        let is_shared = given!(params.field_mask & UCP_PARAM_FIELD_MT_WORKERS_SHARED => mt_workers_shared).unwrap_or(0) != 0;
        let shares_workers = is_shared && features & (UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64) != 0;
        let tag_layout = tag_layout(given!(params.field_mask & UCP_PARAM_FIELD_TAG_SENDER_MASK => tag_sender_mask).unwrap_or(0), annex.init);
        if tag_layout == Some(OPEN_MPI) && sinew_cabi::unfit::rules_us_out() {
            return Err(UCS_ERR_UNSUPPORTED);
        }
        let name = name(given!(params.field_mask & UCP_PARAM_FIELD_NAME => name).and_then(|given| text(given)).unwrap_or("sinew"));
        // An MPI's estimate is the size of its job. A feature that we lack is refused where it is used.
        if tag_layout.is_some() && let Some(ranks) = given!(params.field_mask & UCP_PARAM_FIELD_ESTIMATED_NUM_EPS => estimated_num_eps) {
            sinew::raw::set_mpi_size(ranks);
        }
        let estimate = |given: Option<usize>| given.filter(|ranks| (1..=u32::MAX as usize).contains(ranks));
        let size = JobSize {
            ranks: estimate(given!(params.field_mask & UCP_PARAM_FIELD_ESTIMATED_NUM_EPS => estimated_num_eps)).or(sinew::raw::foreign_size()).unwrap_or(1),
            local_ranks: sinew::raw::ranks_on_node().or(estimate(given!(params.field_mask & UCP_PARAM_FIELD_ESTIMATED_NUM_PPN => estimated_num_ppn))),
        };
        notes::record(if tag_layout == Some(MPICH) { "mpich" } else { "opened" });
        *context = Box::into_raw(Context { builder, annex, size, tag_layout, name, shares_workers, workers: Mutex::default(), arena: Arc::default() }.into());
        Ok(())
    });
    fn ucp_cleanup(context: *mut Context), needs(context), else () => drop(Box::from_raw(context));
    fn ucp_context_query(context: *const Context, attr: *mut ucp_context_attr_t) -> Status, needs(context, attr), else INVALID => {
        if (*attr).field_mask & UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE != 0 {
            return unsupported("a device's counter");
        }
        answer!(attr.field_mask:
            UCP_ATTR_FIELD_REQUEST_SIZE => request_size = size_of::<Request>(),
            UCP_ATTR_FIELD_THREAD_MODE => thread_mode = UCS_THREAD_MODE_MULTI,
            UCP_ATTR_FIELD_MEMORY_TYPES => memory_types = 1 << UCS_MEMORY_TYPE_HOST,
            UCP_ATTR_FIELD_NAME => name = (*context).name);
        UCS_OK
    };
    fn ucp_context_print_info(_context: Any, stream: *mut FILE), else () => print(stream, "`sinew info` lists the lanes");
}
