//! Settings, versions, and the library's handle.

use crate::{INVALID, attempt, only, tell, unsynchronised};
use libc::FILE;
use sinew::Builder;
use sinew::raw::notes;
use sinew_cabi::ucc::*;
use sinew_cabi::{answer, config, export, given, print, text};
use std::ffi::{c_char, c_uint};

pub struct Library {
    pub builder: Builder,
    pub thread_mode: u32,
}

const REDUCTIONS: u64 = ((2 << UCC_OP_BXOR) - 1) | 1 << UCC_OP_AVG;
const COLLECTIVES: u64 = 2 * UCC_COLL_TYPE_SCATTERV as u64 - 1;

export! {
    fn ucc_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint), needs(major, minor, release), else () =>
        (*major, *minor, *release) = (UCC_API_MAJOR, 8, 0);
    fn ucc_get_version_string() -> *const c_char, else c"".as_ptr() => c"1.8.0".as_ptr();
    fn ucc_status_string(status: Status) -> *const c_char, else c"".as_ptr() => match status {
        UCC_OK => c"Success",
        UCC_INPROGRESS => c"Not finished yet",
        UCC_OPERATION_INITIALIZED => c"Not posted yet",
        UCC_ERR_NOT_SUPPORTED => c"Not supported",
        UCC_ERR_INVALID_PARAM => c"Invalid parameter",
        UCC_ERR_NO_MEMORY => c"Out of memory",
        UCC_ERR_NO_RESOURCE => c"The system refused a resource",
        UCC_ERR_TIMED_OUT => c"Timed out",
        _ => c"It failed; Sinew's log says why",
    }.as_ptr();

    fn ucc_lib_config_read(scope: *const c_char, file: *const c_char, config: *mut *mut Builder) -> Status, needs(config), else INVALID => attempt(|| {
        config::refuse_file("UCC", file, UCC_ERR_NOT_SUPPORTED)?;
        *config = Box::into_raw(config::read("UCC", text(scope)).map_err(tell)?.into());
        Ok(())
    });
    fn ucc_lib_config_modify(config: *mut Builder, name: *const c_char, value: *const c_char) -> Status, else INVALID =>
        ucc_context_config_modify(config, std::ptr::null(), name, value);
    fn ucc_lib_config_release(config: *mut Builder), needs(config), else () => drop(Box::from_raw(config));
    fn ucc_lib_config_print(_config: Any, stream: *mut FILE, title: *const c_char), else () =>
        print(stream, &format!("{}: `sinew info config` lists the settings", text(title).unwrap_or("UCC")));

    fn ucc_context_config_read(library: *const Library, file: *const c_char, config: *mut *mut Builder) -> Status, needs(library, config), else INVALID => attempt(|| {
        config::refuse_file("UCC", file, UCC_ERR_NOT_SUPPORTED)?;
        *config = Box::into_raw((*library).builder.clone().into());
        Ok(())
    });
    // A component such as `tl/ucp` is part of the setting's name.
    fn ucc_context_config_modify(config: *mut Builder, component: *const c_char, name: *const c_char, value: *const c_char) -> Status, needs(config), else INVALID => attempt(|| {
        let (name, value) = text(name).zip(text(value)).ok_or(INVALID)?;
        let component = text(component).map_or(String::new(), |component| component.replace('/', "_").to_uppercase() + "_");
        config::modify(&mut *config, &format!("UCC_{component}{name}"), value).map_err(tell)
    });
    fn ucc_context_config_release(config: *mut Builder), else () => ucc_lib_config_release(config);
    fn ucc_context_config_print(config: Any, stream: *mut FILE, title: *const c_char), else () => ucc_lib_config_print(config, stream, title);

    fn ucc_init_version(major: c_uint, _minor: c_uint, params: *const ucc_lib_params_t, config: *const Builder, made: *mut *mut Library) -> Status,
        needs(params, config, made), else INVALID => attempt(|| {
        let thread_mode = given!(params.mask & UCC_LIB_PARAM_FIELD_THREAD_MODE => thread_mode).unwrap_or(UCC_THREAD_SINGLE);
        if major != UCC_API_MAJOR || thread_mode > UCC_THREAD_MULTIPLE {
            return Err(INVALID);
        }
        only((*params).mask, LIB_PARAMS, "the mask of ucc_lib_params_t")?;
        only(given!(params.mask & UCC_LIB_PARAM_FIELD_COLL_TYPES => coll_types).unwrap_or(0), COLLECTIVES, "coll_types")?;
        only(given!(params.mask & UCC_LIB_PARAM_FIELD_REDUCTION_TYPES => reduction_types).unwrap_or(0), REDUCTIONS, "reduction_types")?;
        unsynchronised(given!(params.mask & UCC_LIB_PARAM_FIELD_SYNC_TYPE => sync_type))?;
        if sinew_cabi::unfit::rules_us_out() {
            return Err(UCC_ERR_NOT_SUPPORTED);
        }
        notes::record("opened");
        *made = Box::into_raw(Library { builder: (*config).clone(), thread_mode }.into());
        Ok(())
    });
    fn ucc_finalize(library: *mut Library) -> Status, needs(library), else INVALID => {
        drop(Box::from_raw(library));
        UCC_OK
    };
    fn ucc_lib_get_attr(library: *const Library, attr: *mut ucc_lib_attr_t) -> Status, needs(library, attr), else INVALID => attempt(|| {
        only((*attr).mask, LIB_ATTRIBUTES, "the mask of ucc_lib_attr_t")?;
        answer!(attr.mask:
            UCC_LIB_ATTR_FIELD_THREAD_MODE => thread_mode = (*library).thread_mode,
            UCC_LIB_ATTR_FIELD_COLL_TYPES => coll_types = COLLECTIVES,
            UCC_LIB_ATTR_FIELD_REDUCTION_TYPES => reduction_types = REDUCTIONS,
            UCC_LIB_ATTR_FIELD_SYNC_TYPE => sync_type = UCC_NO_SYNC_COLLECTIVES);
        Ok(())
    });
}
