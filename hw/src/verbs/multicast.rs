//! Multicast groups, joined through `librdmacm`.

use super::library::load;
use super::{Device, Error, Object, Path, done, require, unblock};
use crate::abi::*;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_void};
use core::net::IpAddr;
use core::ptr::null_mut;

/// A group that has been joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    /// The path to it.
    pub path: Path,
    /// The queue pair's number that stands for all its members.
    pub qp: u32,
    /// The key that they have.
    pub qkey: u32,
}

/// A port's membership of groups. It leaves them when it is dropped.
pub struct Joiner {
    calls: Manager,
    /// Once it is bound.
    id: Option<(Object<rdma_cm_id>, Object<rdma_event_channel, ()>)>,
    joined: Vec<IpAddr>,
}

/// A `sockaddr_in` or a `sockaddr_in6`, with no port.
#[repr(C, align(4))]
struct SocketAddress(libc::sa_family_t, [u8; size_of::<libc::sockaddr_in6>() - 2]);

/// Gives `call` the address as C has it.
fn with_address(ip: IpAddr, call: impl FnOnce(*mut c_void) -> i32) -> i32 {
    let family = if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut address = SocketAddress(family as _, Default::default());
    // It follows the port, and for IPv6 the flow label.
    match ip {
        IpAddr::V4(ip) => address.1[2..6].copy_from_slice(&ip.octets()),
        IpAddr::V6(ip) => address.1[6..22].copy_from_slice(&ip.octets()),
    }
    call((&raw mut address).cast())
}

impl Joiner {
    /// Loads the library, and fails with the loader's own words.
    pub fn load() -> Result<Joiner, String> {
        // SAFETY: it looks its functions up in the library that has them.
        let calls = load(c"librdmacm.so.1", |find| unsafe { Manager::find(find) })?;
        Ok(Joiner { calls, id: None, joined: Vec::new() })
    }

    /// Has it stand for the port of `device` whose network interface has this address. Call it once.
    pub fn bind(&mut self, device: &Device, ip: IpAddr) -> Result<(), Error> {
        let (step, calls) = ("find the port of the interface's address", &self.calls);
        require(self.id.is_none(), step, libc::EINVAL)?;
        // SAFETY: each object is checked before it is used, and the channel outlives the id.
        unsafe {
            let (raw, mut id) = ((calls.rdma_create_event_channel)(), null_mut());
            let destroy = calls.rdma_destroy_event_channel;
            let channel = Object::new("open /dev/infiniband/rdma_cm", raw, destroy)?;
            unblock((*raw).fd)?;
            done(step, (calls.rdma_create_id)(raw, &mut id, null_mut(), RDMA_PS_UDP))?;
            self.id = Some((Object::new(step, id, calls.rdma_destroy_id)?, channel));
            done(step, with_address(ip, |address| (calls.rdma_bind_addr)(id, address)))?;
            let name = |context: *mut ibv_context| {
                context.as_ref().map(|context| CStr::from_ptr((*context.device).name.as_ptr()))
            };
            require(name((*id).verbs) == name(device.context.raw), step, libc::ENODEV)
        }
    }

    /// Joins a group, waiting up to `millis` for the fabric's answer.
    pub fn join(&mut self, group: IpAddr, millis: i32) -> Result<Group, Error> {
        let (step, calls, mut event) = ("join a multicast group", &self.calls, null_mut());
        let (id, channel) = self.id.as_ref().ok_or(Error { step, code: libc::EINVAL })?;
        // SAFETY: the channel and the id are valid, and the event is read before it is acknowledged.
        let found = unsafe {
            let join = |address| (calls.rdma_join_multicast)(id.raw, address, null_mut());
            done(step, with_address(group, join))?;
            self.joined.push(group);
            // In slices, so that a signal neither ends the wait nor starts it again.
            let mut file = libc::pollfd { fd: (*channel.raw).fd, events: libc::POLLIN, revents: 0 };
            let has_come = (0..=millis / 10).any(|_| libc::poll(&mut file, 1, 10) > 0);
            require(has_come, step, libc::ETIMEDOUT)?;
            done(step, (calls.rdma_get_cm_event)(channel.raw, &mut event))?;
            let found = *event;
            (calls.rdma_ack_cm_event)(event);
            found
        };
        let code = if found.status == 0 { libc::EIO } else { found.status.abs() };
        require(found.event == RDMA_CM_EVENT_MULTICAST_JOIN, step, code)?;
        let ibv_ah_attr { port_num: port, dlid: lid, sl, traffic_class, .. } = found.ah_attr;
        let global = Some((found.ah_attr.sgid_index, found.ah_attr.dgid));
        let path = Path { port, global, lid, service_level: sl, traffic_class };
        Ok(Group { path, qp: found.qp_num, qkey: found.qkey })
    }
}

impl Drop for Joiner {
    fn drop(&mut self) {
        let (Some((id, _)), leave) = (&self.id, self.calls.rdma_leave_multicast) else { return };
        for &group in &self.joined {
            // SAFETY: the id is valid, and every event has been acknowledged.
            with_address(group, |address| unsafe { leave(id.raw, address) });
        }
    }
}
