//! Listening, connecting, and connecting through some other channel.

use super::promise::{Awaiting, Work};
use super::{Endpoint, Promise, Worker};
use crate::runtime::listeners::ConnectRequest;
use crate::runtime::{Driver, DriverRef, Subject};
use crate::transport::tcp::handshakes::to_bytes;
use crate::{Error, Local, Result};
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
pub struct Listener<M = Local> {
    home: DriverRef<M>,
    id: u32,
    address: SocketAddr,
}

/// A client that has been admitted, and waits to be accepted. Dropping it rejects it.
pub struct Caller<M = Local> {
    home: DriverRef<M>,
    /// It is here until it has been answered.
    request: Option<ConnectRequest>,
    address: SocketAddr,
}

/// One half of a connection that needs no listener: two workers each make one, and trade its bytes.
pub struct Invitation<M = Local> {
    endpoint: Endpoint<M>,
    bytes: Vec<u8>,
}

struct Calling<M>(DriverRef<M>, u32);

impl<M> Work<Result<Endpoint<M>>> for Calling<M> {
    fn poll(&mut self, driver: &mut Driver) -> Option<Result<Endpoint<M>>> {
        Some(driver.take_call(self.1)?.map(|peer| Endpoint::adopt(&self.0, peer)))
    }

    fn abandon(&mut self, driver: &mut Driver) {
        driver.give_up_call(self.1);
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    address
        .to_socket_addrs()
        .map(Vec::from_iter)
        .map_err(|error| Error::system("resolve the address", error))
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
        let secret = match admission {
            Admission::Secret([]) => {
                return Err(Error::Argument(
                    "the secret is empty; give one, or use Admission::Anyone".into(),
                ));
            }
            Admission::Secret(secret) => secret,
            _ => &[],
        };
        let mut outcome = Err(Error::Argument("the name to listen on has no address".into()));
        for address in resolve(address)? {
            if matches!(admission, Admission::Loopback)
                && !address.ip().to_canonical().is_loopback()
            {
                return Err(Error::Argument(format!(
                    "{address} can be reached from other hosts; give Admission::Secret, or Admission::Anyone to let in whoever calls"
                )));
            }
            match self.home.enter().listen(address, secret) {
                Ok((id, address)) => {
                    return Ok(Listener { home: self.home.clone(), id, address });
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
        match resolve(address) {
            Ok(addresses) => Promise::new(
                &self.home,
                Calling(
                    self.home.clone(),
                    self.home.enter().call(addresses, secret.unwrap_or_default()),
                ),
            ),
            Err(error) => Promise::ready(&self.home, Err(error)),
        }
    }

    /// Begins a connection whose handshakes you carry yourself. The other worker may be anywhere,
    /// so the network lanes are bound on each interface that `SINEW_NET_DEVICES` allows.
    pub fn invite(&self) -> Result<Invitation<M>> {
        let peer = self.home.enter().invite(None)?;
        let offer =
            self.home.enter().context().entry(peer).map(|entry| to_bytes(entry.offer(peer)));
        let bytes = offer.unwrap_or_default();
        Ok(Invitation { endpoint: Endpoint::adopt(&self.home, peer), bytes })
    }
}

impl<M> Invitation<M> {
    /// What to give the other worker. Whoever has these bytes can take its place, so keep them private.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Takes the other worker's bytes. The endpoint can be used at once.
    pub fn connect(self, theirs: &[u8]) -> Result<Endpoint<M>> {
        let mut driver = self.endpoint.home.enter();
        driver
            .take_offer(self.endpoint.peer, theirs)
            .inspect_err(|_| driver.abort(self.endpoint.peer))?;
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
        let (home, id) = (self.home.clone(), self.id);
        Promise::new(
            &self.home,
            Awaiting(Subject::Nothing, move |driver: &mut Driver| {
                driver.next_caller(id).map(|request| Caller::new(&home, request))
            }),
        )
    }

    /// One that is waiting already. It makes no progress itself.
    pub fn try_next_caller(&self) -> Option<Caller<M>> {
        self.home.enter().next_caller(self.id).map(|request| Caller::new(&self.home, request))
    }
}

impl<M> Caller<M> {
    fn new(home: &DriverRef<M>, request: ConnectRequest) -> Self {
        Caller { home: home.clone(), address: request.0.address, request: Some(request) }
    }

    /// Where it calls from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.address
    }

    /// An error here is this client's alone.
    pub fn accept(mut self) -> Result<Endpoint<M>> {
        let peer = self.home.enter().accept(self.request.take().ok_or(Error::Cancelled)?)?;
        Ok(Endpoint::adopt(&self.home, peer))
    }

    /// The client gets [`Error::Rejected`], with `reason`.
    pub fn reject(mut self, reason: &str) {
        self.request.take().inspect(|request| request.0.refuse(reason));
    }
}

impl<M> Drop for Listener<M> {
    fn drop(&mut self) {
        self.home.try_enter().into_iter().for_each(|mut driver| driver.stop_listening(self.id));
    }
}

impl<M> Drop for Caller<M> {
    fn drop(&mut self) {
        if let Some(request) = &self.request {
            request.0.refuse("it gave no reason");
        }
    }
}

impl<M> std::fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl<M> std::fmt::Debug for Caller<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Caller").field(&self.address).finish()
    }
}

impl<M> std::fmt::Debug for Invitation<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Invitation").finish_non_exhaustive()
    }
}
