//! Where a port listens.
//!
//! The ranks of an MPI job on one node listen on loopback only. But such a job may spawn or accept
//! processes elsewhere, and its address is given out long before. So the port is bound on the other
//! interfaces too, and listens there once the process has a reason to expect a caller.

use crate::runtime::Driver;
use crate::sys::accept;
use crate::transport::{WorkerContext, bindings, devices};
use crate::{Error, Result, launch};
use socket2::{Socket, Type};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The sockets of this process that are bound and do not listen yet. `None` once they all do.
static RESERVED: Mutex<Option<Vec<Weak<Socket>>>> = Mutex::new(Some(Vec::new()));

/// Opens the port's listener, and gives its id and its port number.
pub(super) fn open(driver: &mut Driver) -> Result<(u32, u16)> {
    let context = driver.engine.fabric().context.clone();
    let ips = Vec::from_iter(context.own().interfaces.iter().map(devices::ip_of));
    let mut reserved = RESERVED.lock().unwrap_or_else(PoisonError::into_inner);
    // A job whose settings rule out loopback has asked for its other interfaces.
    let is_local = launch::is_mpi_on_one_node() && ips.iter().any(|ip| ip.is_loopback());
    let mut reserved = reserved.as_mut().filter(|_| is_local);
    let is_everywhere = reserved.is_none() && devices::allow_wildcard(&context.devices);
    let mut listen = || {
        let sockets = bindings::bind(&ips, is_everywhere, Type::STREAM)?;
        let (port, sockets) =
            (accept::port(&sockets), Vec::from_iter(sockets.into_iter().map(Arc::new)));
        for socket in &sockets {
            let is_loopback = accept::local_address(socket).is_some_and(|at| at.ip().is_loopback());
            match &mut reserved {
                Some(reserved) if !is_loopback => {
                    reserved.retain(|socket| socket.strong_count() > 0);
                    reserved.push(Arc::downgrade(socket));
                }
                _ => socket.listen(i32::MAX)?,
            }
        }
        driver.adopt_listeners(sockets, &context.own().header.key.to_bytes()).map(|id| (id, port))
    };
    let opened = listen().map_err(|error| Error::system("listen for other ranks", error))?;
    driver.doors.is_patient = true;
    driver.doors.may_be_early = launch::is_foreign_rank();
    Ok(opened)
}

/// The process has been given the address of a worker in that network namespace.
pub(super) fn expect_peer(context: &WorkerContext, network: u64) {
    if context.own().header.network != network {
        listen_everywhere();
    }
}

/// A receive has been posted. MPICH's `MPI_Comm_accept`, and so its `MPI_Comm_spawn`, waits for a
/// process whose address it does not have yet. Its tag has 30 bits of its own, then the number 2, then zeros.
#[inline(always)]
pub(super) fn expect_message(tag: u64, mask: u64) {
    if tag >> 30 == 2 && mask == u64::MAX {
        listen_everywhere();
    }
}

#[cold]
fn listen_everywhere() {
    let reserved = RESERVED.lock().unwrap_or_else(PoisonError::into_inner).take();
    for socket in reserved.iter().flatten().filter_map(Weak::upgrade) {
        if let Err(error) = socket.listen(i32::MAX) {
            super::notes::warn(Error::system("listen for processes on other hosts", error));
        }
    }
}
