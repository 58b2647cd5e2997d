//! Keys of an mlx5 card that stand for something other than a range of the process's memory.

use super::{Device, Error, made};
use crate::abi::*;
use alloc::sync::Arc;
use core::ptr::null_mut;

/// A key that [`Job::Interleave`](crate::mlx5::Job::Interleave) gives its meaning.
pub struct IndirectKey {
    direct: &'static Direct,
    raw: *mut mlx5dv_mkey,
    _device: Arc<Device>,
}

impl IndirectKey {
    /// One that can take its bytes from this many places.
    pub fn new(device: &Arc<Device>, places: u16) -> Result<IndirectKey, Error> {
        let (direct, create_flags) = (device.direct()?, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT);
        // One entry says how the others repeat.
        let mut wanted =
            mlx5dv_mkey_init_attr { pd: device.domain, create_flags, max_entries: places + 1 };
        // SAFETY: the domain is valid.
        let raw =
            made("create an indirect key", unsafe { (direct.mlx5dv_create_mkey)(&mut wanted) })?;
        Ok(IndirectKey { direct, raw, _device: device.clone() })
    }

    /// For our own work entries. Its first byte has the address 0.
    pub fn local_key(&self) -> u32 {
        // SAFETY: it is valid.
        unsafe { (*self.raw).lkey }
    }
}

impl Drop for IndirectKey {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { (self.direct.mlx5dv_destroy_mkey)(self.raw) };
    }
}

/// Memory on the card itself. There is little of it, and all processes draw on the same.
pub struct DeviceMemory {
    device: Arc<Device>,
    raw: *mut ibv_dm,
    region: *mut ibv_mr,
}

/// The calls that came after the first release of the library. They lie before the context.
///
/// # Safety
/// `context` must be open, and of an mlx5 card.
unsafe fn later_calls<'a>(context: *mut ibv_context) -> Option<&'a verbs_context> {
    let before = memoffset::offset_of!(verbs_context, context);
    // SAFETY: a library that has `mlx5dv_alloc_dm` has these too, and `sz` is checked all the same.
    unsafe {
        let size = context.cast::<usize>().sub(1).read();
        (size >= before + size_of::<ibv_context>()).then(|| &*context.byte_sub(before).cast())
    }
}

impl DeviceMemory {
    /// Takes and registers `length` bytes.
    pub fn new(device: &Arc<Device>, length: usize) -> Result<DeviceMemory, Error> {
        let (direct, step) = (device.direct()?, "allocate device memory");
        let mut wanted = ibv_alloc_dm_attr { length, ..Default::default() };
        let mut kind = mlx5dv_alloc_dm_attr { kind: MLX5DV_DM_TYPE_MEMIC, comp_mask: 0 };
        // SAFETY: the context is open, and each object is checked before it is used.
        unsafe {
            let register =
                later_calls(device.context).and_then(|calls| calls.free_dm.and(calls.reg_dm_mr));
            let register = register.ok_or(Error { step, code: libc::EOPNOTSUPP })?;
            let raw = made(step, (direct.mlx5dv_alloc_dm)(device.context, &mut wanted, &mut kind))?;
            let mut memory = DeviceMemory { device: device.clone(), raw, region: null_mut() };
            let rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ZERO_BASED;
            memory.region =
                made("register device memory", register(device.domain, raw, 0, length, rights))?;
            Ok(memory)
        }
    }

    /// For our own work entries. Its first byte has the address 0.
    pub fn local_key(&self) -> u32 {
        // SAFETY: it is valid.
        unsafe { (*self.region).lkey }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: both are ours.
        unsafe {
            if !self.region.is_null() {
                (self.device.library.verbs.ibv_dereg_mr)(self.region);
            }
            later_calls(self.device.context)
                .and_then(|calls| calls.free_dm)
                .map(|free| free(self.raw));
        }
    }
}
