//! Multicast groups, joined through `librdmacm`.

use super::library::load;
use super::{Device, Error, Path, done, made, unblock};
use crate::abi::*;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::net::IpAddr;
use core::ptr::null_mut;

/// A group that has been joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// The way to it.
    pub path: Path,
    /// The queue pair's number that stands for all its members.
    pub qp: u32,
    /// The key that they have.
    pub qkey: u32,
}

/// A port's membership of groups. It leaves them when it is dropped.
pub struct Joiner {
    calls: Manager,
    channel: *mut rdma_event_channel,
    id: *mut rdma_cm_id,
    joined: Vec<IpAddr>,
}

/// Gives `call` the address as C has it.
fn with_address(ip: IpAddr, call: impl FnOnce(*mut libc::sockaddr) -> i32) -> i32 {
    // SAFETY: zeros are a valid address.
    let mut storage: libc::sockaddr_storage = unsafe { core::mem::zeroed() };
    let address = &raw mut storage;
    // SAFETY: it has room for either.
    unsafe {
        match ip {
            IpAddr::V4(ip) => {
                (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr = ip.to_bits().to_be()
            }
            IpAddr::V6(ip) => {
                (*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr = ip.octets()
            }
        }
        (*address).ss_family = if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as _;
    }
    call(address.cast())
}

impl Joiner {
    /// Loads the library, and fails with the loader's own words.
    pub fn load() -> Result<Joiner, String> {
        // SAFETY: it looks its functions up in the library that has them.
        let calls = load(c"librdmacm.so.1", |find| unsafe { Manager::find(find) })?;
        Ok(Joiner { calls, channel: null_mut(), id: null_mut(), joined: Vec::new() })
    }

    /// Has it stand for the port of `device` whose network interface has this address. Call it once.
    pub fn bind(&mut self, device: &Device, ip: IpAddr) -> Result<(), Error> {
        let step = "find the port of the interface's address";
        // SAFETY: each object is checked before it is used.
        unsafe {
            done(step, if self.channel.is_null() { 0 } else { libc::EINVAL })?;
            self.channel =
                made("open /dev/infiniband/rdma_cm", (self.calls.rdma_create_event_channel)())?;
            unblock((*self.channel).fd)?;
            done(
                step,
                (self.calls.rdma_create_id)(self.channel, &mut self.id, null_mut(), RDMA_PS_UDP),
            )?;
            done(step, with_address(ip, |address| (self.calls.rdma_bind_addr)(self.id, address)))?;
            let name = |context: *mut ibv_context| {
                context.as_ref().map(|context| CStr::from_ptr((*context.device).name.as_ptr()))
            };
            done(
                step,
                if name((*self.id).verbs) == name(device.context) { 0 } else { libc::ENODEV },
            )
        }
    }

    /// Joins a group, waiting up to `millis` for the fabric's answer.
    pub fn join(&mut self, group: IpAddr, millis: i32) -> Result<Group, Error> {
        let (step, mut event) = ("join a multicast group", null_mut());
        done(step, if self.id.is_null() { libc::EINVAL } else { 0 })?;
        // SAFETY: the channel and the id are valid, and the event is read before it is acknowledged.
        let found = unsafe {
            done(
                step,
                with_address(group, |address| {
                    (self.calls.rdma_join_multicast)(self.id, address, null_mut())
                }),
            )?;
            self.joined.push(group);
            // In slices, so that a signal neither ends the wait nor starts it again.
            let mut file =
                libc::pollfd { fd: (*self.channel).fd, events: libc::POLLIN, revents: 0 };
            let has_come = (0..=millis / 10).any(|_| libc::poll(&mut file, 1, 10) > 0);
            done(
                step,
                if has_come {
                    (self.calls.rdma_get_cm_event)(self.channel, &mut event)
                } else {
                    libc::ETIMEDOUT
                },
            )?;
            let found = *event;
            (self.calls.rdma_ack_cm_event)(event);
            found
        };
        if found.event != RDMA_CM_EVENT_MULTICAST_JOIN {
            return Err(Error {
                step,
                code: if found.status == 0 { libc::EIO } else { found.status.abs() },
            });
        }
        let way = found.ah_attr;
        let (global, traffic_class) = (Some((way.sgid_index, way.dgid)), way.traffic_class);
        let path = Path {
            port: way.port_num,
            global,
            lid: way.dlid,
            service_level: way.sl,
            traffic_class,
        };
        Ok(Group { path, qp: found.qp_num, qkey: found.qkey })
    }
}

impl Drop for Joiner {
    fn drop(&mut self) {
        // SAFETY: all are ours, and every event has been acknowledged.
        unsafe {
            for &group in &self.joined {
                with_address(group, |address| (self.calls.rdma_leave_multicast)(self.id, address));
            }
            if !self.id.is_null() {
                (self.calls.rdma_destroy_id)(self.id);
            }
            if !self.channel.is_null() {
                (self.calls.rdma_destroy_event_channel)(self.channel);
            }
        }
    }
}
