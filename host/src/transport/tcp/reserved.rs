//! Sockets that are bound, and do not listen yet.
//!
//! The ranks of an MPI job on one node listen on loopback only. But such a job may spawn or accept processes elsewhere,
//! and its addresses are given out long before. So the port is bound on the other interfaces too, and listens there
//! once the process has a reason to expect a caller.

use parking_lot::Mutex;
use socket2::Socket;
use std::io;
use std::sync::{Arc, Weak};

/// Those of this process. `None` once they all listen.
static RESERVED: Mutex<Option<Vec<Weak<Socket>>>> = Mutex::new(Some(Vec::new()));

/// Has `socket` listen once [`listen_everywhere`] has been called.
pub(super) fn listen_later(socket: &Arc<Socket>) -> io::Result<()> {
    let Some(reserved) = &mut *RESERVED.lock() else { return socket.listen(i32::MAX) };
    reserved.retain(|socket| socket.strong_count() > 0);
    reserved.push(Arc::downgrade(socket));
    Ok(())
}

#[cold]
pub(crate) fn listen_everywhere() -> io::Result<()> {
    let reserved = RESERVED.lock().take().unwrap_or_default();
    let outcomes = reserved.iter().filter_map(Weak::upgrade).map(|socket| socket.listen(i32::MAX));
    outcomes.fold(Ok(()), Result::and)
}
