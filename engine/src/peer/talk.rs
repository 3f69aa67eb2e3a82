//! What goes over a peer's control connection: keys by name, and small messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bellpull_providers::error;

use super::Peer;
use crate::control::{Channel, Frame, MAX_MESSAGE};
use crate::memory::{Grants, Import, Key};
use crate::share::Attachment;
use crate::worker::Link;
use crate::{Error, Path, RemoteKey, Result};

impl Peer<'_> {
    /// Opens a key that this peer [packed](crate::Grant::pack), and maps its memory if it can.
    ///
    /// It asks the peer whether the key still stands, which takes a TCP round trip. So unpack a key
    /// once, and keep it.
    pub fn unpack(&mut self, packed: &[u8]) -> Result<RemoteKey> {
        let key = Key::from_bytes(packed)?;
        self.link().is_open()?;
        if key.owner != self.link().incarnation {
            return Err(self.foreign_key());
        }
        let (engine, grant) = (self.worker.engine.clone(), key.grant);
        // Entered before the question, so that a revocation just behind the answer finds it.
        let import = match engine.shared.imports.find(key.owner, grant) {
            Some(import) => import,
            None => self.import(key)?,
        };
        let stands = match self.link().channel {
            Some(_) => self.ask(|question| Frame::Check { question, grant })?.is_some(),
            None => import.owner != engine.shared.incarnation || engine.shared.grants.stands(grant),
        };
        if !stands || import.is_revoked() {
            import.revoke();
            return Err(Import::revoked());
        }
        if let (Err(why), Path::P2p) = (&import.attachment, self.link().path) {
            return Err(Self::unmapped(why));
        }
        Ok(RemoteKey::new(&engine, import))
    }

    fn import(&self, key: Key) -> Result<Arc<Import>> {
        let shared = &self.worker.engine.shared;
        let attachment = if shared.path == Path::Rdma {
            Err("the engine's path is rdma".to_owned())
        } else if !key.shared {
            Err("its owner does not share the memory".to_owned())
        } else {
            let timeout = self.worker.patience().saturating_duration_since(Instant::now());
            let attachment =
                Attachment::request(shared, &key, timeout).map_err(|error| error.to_string());
            attachment
                .inspect_err(|why| tracing::info!(peer = %self, why, "cannot map shared memory"))
        };
        let import = Arc::new(Import::new(key, attachment));
        Attachment::watch(shared, &import)?;
        Ok(shared.imports.enter(import))
    }

    /// Fetches and [unpacks](Self::unpack) the key that this peer has
    /// [published](crate::Grant::publish) as `name`.
    pub fn look_up(&mut self, name: &str) -> Result<RemoteKey> {
        Grants::check_name(name)?;
        let packed = self.ask(|question| Frame::Lookup { question, name: name.to_owned() })?;
        self.unpack(
            &packed.ok_or_else(|| error!(NotFound, "{self} has published no key as {name:?}"))?,
        )
    }

    /// Sends a message of up to 16 KiB. It waits only while the peer has 64 that it has not taken.
    ///
    /// Messages travel by TCP, in order. They are not ordered with operations, so flush first.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        let sent = |link: &Link, engine: &crate::Engine| Self::try_send(link, engine, message);
        let engine = self.worker.engine.clone();
        self.block(Some(self.worker.patience()), |link| sent(link, &engine)).unwrap_or_else(|| {
            Err(error!(QueueFull, "{self} had still not taken its messages at the deadline"))
        })
    }

    /// `None` if it must be tried again.
    pub(crate) fn try_send(
        link: &Link,
        engine: &crate::Engine,
        message: &[u8],
    ) -> Option<Result<()>> {
        let send = || {
            if message.len() > MAX_MESSAGE {
                return Err(error!(
                    InvalidInput,
                    "a message of {} bytes; the most is {MAX_MESSAGE}",
                    message.len()
                )
                .remedy("put longer data, and send word of it"));
            }
            let channel = channel(link)?;
            Ok((link.is_open()? && channel.offer_message(&engine.shared, message)).then_some(()))
        };
        send().transpose()
    }

    /// Takes the peer's next message, driving the worker for up to `timeout` until there is one.
    /// Those that came before the connection ended are given before its error.
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let engine = self.worker.engine.clone();
        self.block(Some(self.worker.limit(timeout)), |link| Self::try_receive(link, &engine))
            .transpose()
    }

    pub(crate) fn try_receive(link: &Link, engine: &crate::Engine) -> Option<Result<Vec<u8>>> {
        let receive = || match channel(link)?.take_message(&engine.shared) {
            Some(message) => Ok(Some(message)),
            None => link.is_open().map(|_| None),
        };
        receive().transpose()
    }

    fn ask(&mut self, frame: impl FnOnce(u64) -> Frame) -> Result<Option<Vec<u8>>> {
        let (channel, deadline) = (channel(self.link())?.clone(), Some(self.worker.patience()));
        let silent = |peer: &Self| {
            error!(TimedOut, "{peer} did not answer on its control connection in time")
        };
        let opened =
            self.block(deadline, |link| link.is_open().map(|open| open.then_some(())).transpose());
        opened.ok_or_else(|| silent(self))??;

        self.link_mut().questions += 1;
        let asked = self.link().questions;
        channel.send(&self.worker.engine.shared, &frame(asked));
        let answer = self.block(deadline, |link| match channel.take_reply() {
            Some(Frame::Answer { question, found }) if question == asked => Some(Ok(found)),
            _ => link.is_open().err().map(Err),
        });
        answer.ok_or_else(|| silent(self))?
    }
}

fn channel(link: &Link) -> Result<&Arc<Channel>, Error> {
    link.channel.as_ref().ok_or_else(|| {
        error!(Unsupported, "{} has no control connection, so no names or messages", link.name)
            .remedy("connect through a listener")
    })
}
