//! The HMAC by which each end shows that it knows the secret, and vouches for its connection
//! record.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::Secret;

/// A random number that one end picks for one connection.
pub type Nonce = [u8; 16];

/// Which end made an HMAC. It is under the HMAC, so that one cannot be echoed to its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Client = 0,
    Server = 1,
}

/// The secret, and the two nonces that make an HMAC worthless on any other connection.
#[derive(Clone)]
pub(super) struct Authenticator {
    pub secret: Option<Secret>,
    pub client_nonce: Nonce,
    pub server_nonce: Nonce,
}

impl Authenticator {
    /// The HMAC of a connection record. With no secret it is zeroes.
    pub fn sign(&self, sender: Role, record: &[u8]) -> [u8; 32] {
        let mac = self.secret.as_ref().and_then(|secret| self.mac(secret, sender, record));
        mac.map_or([0; 32], |mac| mac.finalize().into_bytes().into())
    }

    /// Whether the sender knows the secret, if there is one. It compares in constant time.
    pub fn verify(&self, sender: Role, record: &[u8], hmac: &[u8; 32]) -> bool {
        self.secret.as_ref().is_none_or(|secret| {
            self.mac(secret, sender, record).is_some_and(|mac| mac.verify_slice(hmac).is_ok())
        })
    }

    fn mac(&self, secret: &Secret, sender: Role, record: &[u8]) -> Option<Hmac<Sha256>> {
        let mut mac = Hmac::new_from_slice(&secret.0).ok()?;
        for part in [&[sender as u8][..], &self.client_nonce, &self.server_nonce, record] {
            mac.update(part);
        }
        Some(mac)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn knowing(secret: &str) -> Authenticator {
        Authenticator {
            secret: Secret::new(secret).ok(),
            client_nonce: [1; 16],
            server_nonce: [2; 16],
        }
    }

    /// The digests are from Python's `hmac`, given the recipe in `docs/formats.md`.
    #[test]
    fn the_hmac_is_frozen() {
        for (role, digest) in [
            (Role::Client, "1a9d5641bb9b12558720ee94d3168a80d28ee53a0d8c49ce13dbcdaeca4867ca"),
            (Role::Server, "a7db4cc2acb9f43d571a2887e36f74c62b6cc3ed6e9ec0ec4842f6cc5d894f2f"),
        ] {
            let hmac = knowing("one").sign(role, b"record");
            assert_eq!(hmac.map(|byte| format!("{byte:02x}")).concat(), digest);
        }
        assert_eq!(
            Authenticator { secret: None, ..knowing("one") }.sign(Role::Client, b""),
            [0; 32]
        );
    }

    #[test]
    fn an_hmac_holds_for_one_secret_role_record_and_connection() {
        let ours = knowing("one");
        let hmac = &ours.sign(Role::Client, b"record");
        assert!(ours.verify(Role::Client, b"record", hmac));

        assert!(!knowing("two").verify(Role::Client, b"record", hmac));
        assert!(!ours.verify(Role::Server, b"record", hmac));
        assert!(!ours.verify(Role::Client, b"other", hmac));
        for replayed in [
            Authenticator { server_nonce: [3; 16], ..ours.clone() },
            Authenticator { client_nonce: [3; 16], ..ours.clone() },
        ] {
            assert!(!replayed.verify(Role::Client, b"record", hmac));
        }
    }
}
