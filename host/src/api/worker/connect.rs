//! Listening, connecting, and connecting through some other channel.

use super::{Endpoint, Promise, Worker};
use crate::runtime::listeners::ConnectRequest;
use crate::runtime::{DriverRef, Local, Subject};
use crate::transport::tcp::handshakes::to_bytes;
use crate::{Error, Result};
use std::net::{SocketAddr, ToSocketAddrs};

/// Who may connect to a listener.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Admission<'a> {
    /// Any process of this host. The address must be a loopback one.
    Loopback,
    /// Whoever knows these bytes. They never cross the network, but a recording lets a weak secret be guessed.
    Secret(&'a [u8]),
    /// Whoever can reach the address.
    Anyone,
}

/// Takes calls on a socket address, until it is dropped.
#[derive(derive_more::Debug)]
#[debug("Listener({address})")]
pub struct Listener<M = Local> {
    handle: SocketHandle<M>,
    address: SocketAddr,
}

/// A client that has been admitted, and waits to be accepted. Dropping it rejects it.
#[derive(derive_more::Debug)]
#[debug("Caller({address})")]
pub struct Caller<M = Local> {
    driver: DriverRef<M>,
    /// It is here until it has been answered.
    request: Option<ConnectRequest>,
    address: SocketAddr,
}

/// One half of a connection that needs no listener: two workers each make one, and trade its bytes.
#[derive(derive_more::Debug)]
#[debug("Invitation {{ .. }}")]
pub struct Invitation<M = Local> {
    endpoint: Endpoint<M>,
    bytes: Vec<u8>,
}

/// A listener or a call, by its number in the driver. Dropping it hangs up.
struct SocketHandle<M>(DriverRef<M>, u64);

impl<M> Drop for SocketHandle<M> {
    fn drop(&mut self) {
        if let Some(mut driver) = self.0.try_enter() {
            driver.hang_up(self.1);
        }
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = address.to_socket_addrs().map(Vec::from_iter);
    found.map_err(|error| Error::system("resolve the address", error))
}

impl<M: 'static> Worker<M> {
    /// Listens on a TCP address. That carries only the handshakes: each client then uses the
    /// best lane, which is shared memory if it is on this host. Port 0 picks a free one.
    ///
    /// ```
    /// use sinew::{Admission, Worker};
    /// let server = Worker::new()?;
    /// let listener = server.listen("127.0.0.1:0", Admission::Secret(b"open sesame"))?;
    /// let address = listener.local_addr();
    /// let client = std::thread::spawn(move || {
    ///     let endpoint = Worker::new()?.connect(address, Some(b"open sesame")).wait()?;
    ///     endpoint.send(7, b"hello")
    /// });
    /// let endpoint = listener.next_caller().wait().accept()?;
    /// let mut word = [0u8; 5];
    /// endpoint.recv(7, &mut word)?;
    /// assert_eq!((&word, endpoint.lane()), (b"hello", "shm"));
    /// client.join().unwrap()?;
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn listen(
        &self,
        address: impl ToSocketAddrs,
        admission: Admission<'_>,
    ) -> Result<Listener<M>> {
        let secret = if let Admission::Secret(secret) = admission { secret } else { &[] };
        if matches!(admission, Admission::Secret([])) {
            let advice = "the secret is empty; give one, or use Admission::Anyone";
            return Err(Error::Argument(advice.into()));
        }
        let mut outcome = Err(Error::Argument("the name to listen on has no address".into()));
        for address in resolve(address)? {
            let is_loopback = address.ip().to_canonical().is_loopback();
            if matches!(admission, Admission::Loopback) && !is_loopback {
                return Err(Error::Argument(format!(
                    "{address} can be reached from other hosts; give Admission::Secret, or Admission::Anyone to let in whoever calls"
                )));
            }
            match self.driver.enter().listen(address, secret) {
                Ok((id, address)) => {
                    return Ok(Listener { handle: SocketHandle(self.driver.clone(), id), address });
                }
                Err(error) => outcome = Err(Error::system(format!("listen on {address}"), error)),
            }
        }
        outcome
    }

    /// Calls a listener, with its secret if it has one. A name is looked up before this returns.
    /// Dropping the promise hangs up.
    pub fn connect(
        &self,
        address: impl ToSocketAddrs,
        secret: Option<&[u8]>,
    ) -> Promise<Result<Endpoint<M>>, M> {
        let call = match resolve(address) {
            Ok(addresses) => self.driver.enter().call(addresses, secret.unwrap_or_default()),
            Err(error) => return self.driver.ready(Err(error)),
        };
        let call = SocketHandle(self.driver.clone(), call);
        self.driver.when(Subject::Nothing, move |driver| {
            let SocketHandle(ours, id) = &call;
            Some(driver.take_call(*id)?.map(|peer| Endpoint { driver: ours.clone(), peer }))
        })
    }

    /// Begins a connection whose handshakes you carry yourself. The other worker may be anywhere,
    /// so the network lanes are bound on each interface that `SINEW_NET_DEVICES` allows.
    pub fn invite(&self) -> Result<Invitation<M>> {
        let mut driver = self.driver.enter();
        let peer = driver.invite(None)?;
        let bytes = driver.context.entry(peer).map_or(Vec::new(), |it| to_bytes(it.offer(peer)));
        Ok(Invitation { endpoint: Endpoint { driver: self.driver.clone(), peer }, bytes })
    }
}

impl<M> Invitation<M> {
    /// What to give the other worker. Whoever has these bytes can take its place, so keep them private.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Takes the other worker's bytes. The endpoint can be used at once.
    pub fn connect(self, theirs: &[u8]) -> Result<Endpoint<M>> {
        let (mut driver, peer) = (self.endpoint.driver.enter(), self.endpoint.peer);
        driver.take_offer(peer, theirs).inspect_err(|_| driver.abort(peer))?;
        drop(driver);
        Ok(self.endpoint)
    }
}

impl<M: 'static> Listener<M> {
    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next client that is admitted. Those that are not are dropped and counted, and never seen
    /// here. It never ends once the listener has been dropped. If the promise is dropped before it has
    /// ended, the client goes to the next.
    pub fn next_caller(&self) -> Promise<Caller<M>, M> {
        let (ours, id) = (self.handle.0.clone(), self.handle.1);
        self.handle
            .0
            .when(Subject::Nothing, move |it| Some(Caller::new(&ours, it.next_caller(id)?)))
    }

    /// One that is waiting already. It makes no progress itself.
    pub fn try_next_caller(&self) -> Option<Caller<M>> {
        let SocketHandle(driver, id) = &self.handle;
        driver.enter().next_caller(*id).map(|request| Caller::new(driver, request))
    }
}

impl<M> Caller<M> {
    fn new(driver: &DriverRef<M>, request: ConnectRequest) -> Self {
        Caller { driver: driver.clone(), address: request.0.address, request: Some(request) }
    }

    /// Where it calls from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.address
    }

    /// An error here is this client's alone.
    pub fn accept(mut self) -> Result<Endpoint<M>> {
        let peer = self.driver.enter().accept(self.request.take().ok_or(Error::Cancelled)?)?;
        Ok(Endpoint { driver: self.driver.clone(), peer })
    }

    /// The client gets [`Error::Rejected`], with `reason`.
    pub fn reject(mut self, reason: &str) {
        if let Some(request) = self.request.take() {
            request.0.refuse(reason);
        }
    }
}

impl<M> Drop for Caller<M> {
    fn drop(&mut self) {
        if let Some(request) = &self.request {
            request.0.refuse("it gave no reason");
        }
    }
}
