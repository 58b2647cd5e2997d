//! The one message authentication code, which handshakes and the start of a job both use.

use super::Purpose;
use hmac::{Hmac, Mac};
use sha2::Sha256;

/// A random number that is used once.
pub type Nonce = [u8; 16];

/// A message that answers no challenge is sealed for this one.
pub const NO_CHALLENGE: Nonce = [0; 16];

const CODE: usize = 32;

/// The bytes of a sealed message in front of what it says.
pub const SEALED: usize = size_of::<Nonce>() + CODE;

/// HMAC-SHA-256 of a conversation's two nonces, which a purpose and a body are to follow. An empty secret is none.
fn keyed(secret: &[u8], challenge: Nonce, nonce: Nonce) -> Hmac<Sha256> {
    let keyed = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
    keyed.chain_update(challenge).chain_update(nonce)
}

/// Encrypts or decrypts: each 32 bytes are XORed with the code of their number, under a purpose of 0.
/// The two nonces must serve no other message.
fn mask(keyed: &Hmac<Sha256>, bytes: &mut [u8]) {
    for (number, block) in (0u64..).zip(bytes.chunks_mut(CODE)) {
        let keyed = keyed.clone().chain_update([0]).chain_update(number.to_le_bytes());
        for (byte, mask) in block.iter_mut().zip(keyed.finalize().into_bytes()) {
            *byte ^= mask;
        }
    }
}

/// A name for `thing` that nobody can work out without the secret.
pub fn secret_name(secret: &[u8], thing: &[u8]) -> [u8; CODE] {
    // No sealed message has this purpose, so a name is never the code of one.
    let keyed = keyed(secret, [0; 16], [0; 16]).chain_update([Purpose::Challenge as u8]);
    keyed.chain_update(thing).finalize().into_bytes().into()
}

/// Seals `message` in place. Its first [`SEALED`] bytes are room for the nonce and the code.
///
/// `challenge` is the receiver's nonce, which ties the message to one conversation.
pub fn seal(secret: &[u8], purpose: Purpose, challenge: Nonce, nonce: Nonce, message: &mut [u8]) {
    let (keyed, (head, body)) = (keyed(secret, challenge, nonce), message.split_at_mut(SEALED));
    mask(&keyed, body);
    let code = keyed.chain_update([purpose as u8]).chain_update(body).finalize();
    head[..nonce.len()].copy_from_slice(&nonce);
    head[nonce.len()..].copy_from_slice(&code.into_bytes());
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
    let keyed = keyed(secret, challenge, *nonce);
    // This takes the same time however much of the code is right.
    keyed.clone().chain_update([purpose as u8]).chain_update(&*body).verify_slice(code).ok()?;
    mask(&keyed, body);
    Some((*nonce, body))
}
