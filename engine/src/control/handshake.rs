//! Agreeing on a version, and proving a shared secret.
//!
//! ```text
//! client: Hello           Offer          Ready
//! server:       Welcome          Offer
//! ```

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use bellpull_providers::error;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::wire::{Frame, Protocol, Protocols};
use crate::{Error, Result, Secret};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Client,
    Server,
}

/// The random numbers that make a proof worthless on any other connection.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Nonces {
    pub client: [u8; 16],
    pub server: [u8; 16],
}

impl Nonces {
    /// The client's first frame.
    pub fn hello() -> Result<(Self, Frame)> {
        let (nonce, Protocols { oldest, newest, features }) = (nonce()?, Protocols::OURS);
        let hello = Frame::Hello { oldest, newest, features, nonce };
        Ok((Self { client: nonce, ..Self::default() }, hello))
    }

    /// The server's answer to it.
    pub fn welcome(hello: &Frame, wants_secret: bool) -> Result<(Self, Frame)> {
        let &Frame::Hello { oldest, newest, features, nonce: client } = hello else {
            return Err(error!(Malformed, "the client did not start with a greeting"));
        };
        let theirs = Protocols { oldest, newest, features };
        let (Protocol { version, features }, server) = (Protocols::OURS.meet(theirs)?, nonce()?);
        Ok((
            Self { client, server },
            Frame::Welcome { version, features, nonce: server, wants_secret },
        ))
    }

    /// A frame that carries `record`, vouched for by the secret if there is one.
    pub fn offer(&self, role: Role, secret: Option<&Secret>, record: Vec<u8>) -> Frame {
        let mac = secret.and_then(|secret| self.mac(role, secret, &record));
        let proof = mac.map_or([0; 32], |mac| mac.finalize().into_bytes().into());
        Frame::Offer { record, proof }
    }

    /// The record in the other side's offer, if that knows the secret.
    pub fn open(&self, sender: Role, secret: Option<&Secret>, offer: Frame) -> Result<Vec<u8>> {
        let Frame::Offer { record, proof } = offer else {
            return Err(error!(Malformed, "a connection record was due, and something else came"));
        };
        let proves = |secret| {
            self.mac(sender, secret, &record).is_some_and(|mac| mac.verify_slice(&proof).is_ok())
        };
        if !secret.is_none_or(proves) {
            return Err(error!(PermissionDenied, "the two ends have different secrets"));
        }
        Ok(record)
    }

    fn mac(&self, role: Role, secret: &Secret, record: &[u8]) -> Option<Hmac<Sha256>> {
        let mut mac = Hmac::new_from_slice(&secret.0).ok()?;
        for part in [&[role as u8][..], &self.client, &self.server, record] {
            mac.update(part);
        }
        Some(mac)
    }
}

fn nonce() -> Result<[u8; 16]> {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce)
        .map_err(|cause| error!(Io, "cannot get random numbers: {cause}"))?;
    Ok(nonce)
}

/// Connects to the first of a name's addresses that answers.
pub(crate) fn dial(
    address: impl ToSocketAddrs,
    deadline: Instant,
) -> Result<(TcpStream, SocketAddr)> {
    let addresses: Vec<_> = address
        .to_socket_addrs()
        .map_err(|cause| {
            error!(InvalidInput, "cannot resolve the address: {cause}")
                .remedy("write it as HOST:PORT")
        })?
        .collect();
    let mut failure = error!(Unreachable, "the name has no address");
    for (tried, &address) in addresses.iter().enumerate() {
        let share =
            deadline.saturating_duration_since(Instant::now()) / (addresses.len() - tried) as u32;
        match TcpStream::connect_timeout(&address, share.max(Duration::from_millis(1))) {
            Ok(stream) => return Ok((stream, address)),
            Err(cause) => {
                failure = Error::os(format_args!("connect to {address}"), cause)
                    .remedy("check that the server is running, and listens on that address");
            }
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn agreed(oldest: u16, newest: u16) -> Result<Frame> {
        let hello = Frame::Hello { oldest, newest, features: u64::MAX, nonce: [0; 16] };
        Nonces::welcome(&hello, false).map(|(_, welcome)| welcome)
    }

    #[test]
    fn a_later_client_is_met_at_the_newest_common_version() {
        assert!(matches!(agreed(1, 9), Ok(Frame::Welcome { version: 1, features: 1, .. })));
        assert_eq!(agreed(2, 9).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(agreed(0, 0).unwrap_err().kind(), ErrorKind::Unsupported);
    }

    /// The digests are from Python's `hmac`, given the recipe in `docs/formats.md`.
    #[test]
    fn the_proof_is_frozen() {
        let (secret, nonces) =
            (Secret::new("one").ok(), Nonces { client: [1; 16], server: [2; 16] });
        for (role, digest) in [
            (Role::Client, "1a9d5641bb9b12558720ee94d3168a80d28ee53a0d8c49ce13dbcdaeca4867ca"),
            (Role::Server, "a7db4cc2acb9f43d571a2887e36f74c62b6cc3ed6e9ec0ec4842f6cc5d894f2f"),
        ] {
            let offer = nonces.offer(role, secret.as_ref(), b"record".to_vec());
            let Frame::Offer { proof, .. } = offer else { unreachable!() };
            assert_eq!(proof.map(|byte| format!("{byte:02x}")).concat(), digest);
        }
    }

    #[test]
    fn a_proof_holds_for_one_secret_role_record_and_connection() {
        let (secret, other) = (Secret::new("one").unwrap(), Secret::new("two").unwrap());
        let nonces = Nonces { client: [1; 16], server: [2; 16] };
        let offer = nonces.offer(Role::Client, Some(&secret), b"record".to_vec());
        assert_eq!(nonces.open(Role::Client, Some(&secret), offer.clone()).unwrap(), b"record");

        assert!(nonces.open(Role::Client, Some(&other), offer.clone()).is_err());
        assert!(nonces.open(Role::Server, Some(&secret), offer.clone()).is_err());
        let replayed = Nonces { server: [3; 16], ..nonces };
        assert!(replayed.open(Role::Client, Some(&secret), offer.clone()).is_err());
        let Frame::Offer { proof, .. } = offer else { unreachable!() };
        let altered = Frame::Offer { record: b"other".to_vec(), proof };
        assert!(nonces.open(Role::Client, Some(&secret), altered).is_err());
    }
}
