//! What two workers say to each other before their first packet. Each handshake message is a
//! [`Greeting`] and the `length` bytes after it.

use super::{Address, AddressHeader, CardPort, Greeting, Malformed, Nonce, RAILS, SEALED, seal};
use crate::Peer;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

/// The most bytes in a handshake message.
pub const MAX_HANDSHAKE: usize = Greeting::SIZE + SEALED + Offer::HEAD + Address::MAX;

/// The bytes of a first message that leaves out its sender's interfaces and host.
const fn shortest(rails: usize) -> usize {
    MAX_HANDSHAKE - Address::MAX + size_of::<AddressHeader>() + rails * size_of::<CardPort>()
}

// It is one datagram, a byte under the MTU. A worker whose MTU is 256 opens one port.
static_assertions::const_assert!(shortest(1) < 256 && shortest(RAILS) < 512);

/// The bytes of one handshake message.
pub type HandshakeMessage = heapless::Vec<u8, MAX_HANDSHAKE>;

/// One side's half of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Offer<'a> {
    /// The number that its maker knows the other side by.
    pub number: Peer,
    /// Its maker's serial number for this connection. Those of a worker rise, from 1.
    pub serial: u32,
    /// The other side's serial number, or 0 if its maker has not heard that yet.
    pub answers: u32,
    /// Its maker.
    pub address: Address<'a>,
}

impl<'a> Offer<'a> {
    const HEAD: usize = size_of::<[U32; 3]>();

    /// Reads an offer, which must be all of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Offer<'a>, Malformed> {
        let (head, address) = <[U32; 3]>::read_from_prefix(bytes).map_err(|_| Malformed)?;
        let [number, serial, answers] = head.map(U32::get);
        Ok(Offer { number: Peer(number), serial, answers, address: Address::parse(address)? })
    }

    /// Appends it to `out`.
    pub fn write(&self, out: &mut impl Extend<u8>) {
        let head = [self.number.0, self.serial, self.answers].map(U32::new);
        out.extend(head.as_bytes().iter().copied());
        self.address.write(out);
    }

    /// A message with this offer, which only a holder of `secret` can make or read. See [`seal`].
    pub fn sealed(
        &self,
        greeting: Greeting,
        secret: &[u8],
        challenge: Nonce,
        nonce: Nonce,
    ) -> HandshakeMessage {
        let mut body = HandshakeMessage::from_iter([0; SEALED]);
        self.write(&mut body);
        seal(secret, greeting.purpose, challenge, nonce, &mut body);
        greeting.with_body(&body)
    }
}

impl Greeting {
    /// The handshake message of this greeting and `body`, which is cut to fit.
    pub fn with_body(self, body: &[u8]) -> HandshakeMessage {
        let body = &body[..body.len().min(MAX_HANDSHAKE - Greeting::SIZE)];
        let greeting = Greeting { length: body.len() as u64, ..self };
        greeting.to_bytes().into_iter().chain(body.iter().copied()).collect()
    }

    /// How many more bytes the handshake message that starts with `bytes` has.
    pub fn missing(bytes: &[u8]) -> Result<usize, Malformed> {
        if bytes.len() < Greeting::SIZE {
            return Ok(Greeting::SIZE - bytes.len());
        }
        let length = Greeting::parse(bytes)?.length;
        if length > (MAX_HANDSHAKE - Greeting::SIZE) as u64 {
            return Err(Malformed);
        }
        (Greeting::SIZE + length as usize).checked_sub(bytes.len()).ok_or(Malformed)
    }

    /// Splits a whole handshake message into its greeting and its body.
    pub fn split(message: &mut [u8]) -> Result<(Greeting, &mut [u8]), Malformed> {
        if Greeting::missing(message)? > 0 {
            return Err(Malformed);
        }
        Ok((Greeting::parse(message)?, &mut message[Greeting::SIZE..]))
    }
}
