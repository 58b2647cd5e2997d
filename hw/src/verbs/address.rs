//! Paths between ports, and their address handles.

use super::{Device, Error, Object};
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
    handle: Object<ibv_ah>,
    _device: Arc<Device>,
    vector: mlx5_wqe_av,
}

impl AddressHandle {
    /// On RoCE this resolves the other port's Ethernet address, which may take a while.
    pub fn new(device: &Arc<Device>, path: &Path) -> Result<Arc<AddressHandle>, Error> {
        let (mut found, mut vector) = (mlx5dv_ah::default(), mlx5_wqe_av::default());
        // SAFETY: the domain is valid, and is kept. The handle holds the vector.
        unsafe {
            let ah = (device.verbs.ibv_create_ah)(device.domain.raw, &mut path.attributes());
            let handle = Object::new("create an address handle", ah, device.verbs.ibv_destroy_ah)?;
            if device.direct().is_ok() {
                let object = mlx5dv_obj { ah, ah_out: &mut found, ..Default::default() };
                device.describe(object, MLX5DV_OBJ_AH)?;
                vector = *found.av;
            }
            Ok(Arc::new(AddressHandle { handle, _device: device.clone(), vector }))
        }
    }

    /// A UD queue pair there.
    pub fn to_datagram(self: &Arc<Self>, qp: u32, qkey: u32) -> Destination {
        self.to_target(qp, u64::from(qkey) << 32)
    }

    /// A DC target there.
    pub fn to_target(self: &Arc<Self>, qp: u32, key: u64) -> Destination {
        let mut to = Destination::new(self.vector, qp, key);
        to.datagram.ah = self.handle.raw;
        to._handle = Some(self.clone());
        to
    }
}
