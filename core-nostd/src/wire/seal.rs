//! The one message authentication code, which handshakes and the start of a job both use.

use super::Purpose;
use hmac::{Hmac, Mac};
use sha2::Sha256;

/// A random number that is used once.
pub type Nonce = [u8; 16];

const CODE: usize = 32;

/// Makes and checks the codes of one conversation: HMAC-SHA-256 of both nonces, a message's purpose
/// and its body.
#[derive(Clone)]
pub struct Seal(Hmac<Sha256>);

impl Seal {
    /// With no secret, give an empty one.
    pub fn new(secret: &[u8], listener: Nonce, client: Nonce) -> Seal {
        let keyed = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
        Seal(keyed.chain_update(listener).chain_update(client))
    }

    fn over(&self, purpose: Purpose, body: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update([purpose as u8]).chain_update(body)
    }

    /// Encrypts or decrypts: each 32 bytes are XORed with the code of their number, under a purpose of 0.
    /// The two nonces must serve no other message.
    pub fn mask(&self, bytes: &mut [u8]) {
        for (number, block) in (0u64..).zip(bytes.chunks_mut(CODE)) {
            let keyed = self.0.clone().chain_update([0]).chain_update(number.to_le_bytes());
            for (byte, mask) in block.iter_mut().zip(keyed.finalize().into_bytes()) {
                *byte ^= mask;
            }
        }
    }

    /// The code for a message.
    pub fn code(&self, purpose: Purpose, body: &[u8]) -> [u8; CODE] {
        self.over(purpose, body).finalize().into_bytes().into()
    }
}

/// The bytes of a sealed message in front of what it says.
pub const SEALED: usize = size_of::<Nonce>() + CODE;

/// Seals `message` in place. Its first [`SEALED`] bytes are room for the nonce and the code.
///
/// `challenge` is the receiver's nonce, which ties the message to one conversation.
pub fn seal(secret: &[u8], purpose: Purpose, challenge: Nonce, nonce: Nonce, message: &mut [u8]) {
    let (seal, (head, body)) = (Seal::new(secret, challenge, nonce), message.split_at_mut(SEALED));
    seal.mask(body);
    head[..nonce.len()].copy_from_slice(&nonce);
    head[nonce.len()..].copy_from_slice(&seal.code(purpose, body));
}

/// The sender's nonce and what it said, if it sealed `message` with the same three.
pub fn unseal<'a>(
    secret: &[u8],
    purpose: Purpose,
    challenge: Nonce,
    message: &'a mut [u8],
) -> Option<(Nonce, &'a [u8])> {
    let (nonce, rest) = message.split_first_chunk_mut()?;
    let (code, body) = rest.split_at_mut_checked(CODE)?;
    let seal = Seal::new(secret, challenge, *nonce);
    // This takes the same time however much of the code is right.
    seal.over(purpose, body).verify_slice(code).ok()?;
    seal.mask(body);
    Some((*nonce, body))
}
