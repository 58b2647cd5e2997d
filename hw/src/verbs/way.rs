//! The way from one port to another.

use super::{Device, Error, made};
use crate::Destination;
use crate::abi::*;
use alloc::sync::Arc;

/// How a port of ours reaches another port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Path {
    /// Our port.
    pub port: u8,
    /// The index of our GID, and the other port's GID, if packets have a global header.
    pub global: Option<(u8, [u8; 16])>,
    /// The other port's address on InfiniBand.
    pub lid: u16,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// The traffic class of the global header.
    pub traffic_class: u8,
}

impl Path {
    pub(super) fn attributes(&self) -> ibv_ah_attr {
        let (sgid_index, dgid) = self.global.unwrap_or_default();
        ibv_ah_attr {
            dgid,
            sgid_index,
            hop_limit: 255,
            traffic_class: self.traffic_class,
            dlid: self.lid,
            sl: self.service_level,
            is_global: self.global.is_some().into(),
            port_num: self.port,
            ..Default::default()
        }
    }
}

/// An address handle. It serves every queue pair behind the other port.
pub struct AddressHandle {
    device: Arc<Device>,
    pub(crate) raw: *mut ibv_ah,
    vector: mlx5_wqe_av,
}

// SAFETY: the calls of libibverbs may be made from any thread.
unsafe impl Send for AddressHandle {}
// SAFETY: as above.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    /// On RoCE this resolves the other port's Ethernet address, which may take a while.
    pub fn new(device: &Arc<Device>, path: &Path) -> Result<Arc<AddressHandle>, Error> {
        // SAFETY: the domain is valid.
        let raw =
            unsafe { (device.library.verbs.ibv_create_ah)(device.domain, &mut path.attributes()) };
        let mut way = AddressHandle {
            device: device.clone(),
            raw: made("create an address handle", raw)?,
            vector: Default::default(),
        };
        if device.direct().is_ok() {
            let mut found = mlx5dv_ah::default();
            // SAFETY: the handle is valid, and holds the vector.
            unsafe {
                device.reveal(
                    mlx5dv_obj { ah: raw, ah_out: &mut found, ..Default::default() },
                    MLX5DV_OBJ_AH,
                )?;
                way.vector = *found.av;
            }
        }
        Ok(Arc::new(way))
    }

    /// A UD queue pair there.
    pub fn to_datagram(self: &Arc<AddressHandle>, qp: u32, qkey: u32) -> Destination {
        Destination { qkey, ..self.to_target(qp, u64::from(qkey) << 32) }
    }

    /// A DC target there.
    pub fn to_target(self: &Arc<AddressHandle>, qp: u32, key: u64) -> Destination {
        let qp = qp & 0xff_ffff;
        let vector = mlx5_wqe_av {
            key: key.into(),
            dqp_dct: (qp | MLX5_EXTENDED_UD_AV).into(),
            ..self.vector
        };
        Destination { way: self.clone(), qp, qkey: 0, vector }
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { (self.device.library.verbs.ibv_destroy_ah)(self.raw) };
    }
}
