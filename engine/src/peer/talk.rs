//! What goes over a peer's control connection: keys by name, and small messages.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bellpull_base::{ErrorExt, clock, error};

use super::{Peer, path};
use crate::control::{Channel, Directory};
use crate::import::Import;
pub(crate) use crate::session::Answer;
use crate::session::{Query, QuestionId, Session};
use crate::share::Attachment;
use crate::wire::Key;
use crate::worker::Link;
use crate::{Error, Path, RemoteKey, Result};

impl Peer<'_> {
    /// Opens a key that this peer [packed](crate::Grant::pack), and maps its memory if it can.
    ///
    /// It asks the peer whether the key still stands, which takes a TCP round trip. So unpack a key
    /// once, and keep it.
    #[doc(alias = "ucp_ep_rkey_unpack")]
    pub fn unpack(&mut self, packed: &[u8]) -> Result<RemoteKey> {
        let (import, question) = self.begin_unpack(packed)?;
        let answer = question.map(|question| self.ask(question)).transpose()?;
        self.end_unpack(import, answer)
    }

    /// The part of [`unpack`](Self::unpack) before the round trip. If the link has a control
    /// connection, it also gives the question whether the key stands.
    pub(crate) fn begin_unpack(
        &mut self,
        packed: &[u8],
    ) -> Result<(Arc<Import>, Option<Question>)> {
        let key = Key::from_bytes(packed)?;
        path::check_owner(&self.link, key.owner)?;
        let grant = key.grant;
        // The key is entered in the table before the question is sent, so that a revocation that
        // comes just behind the answer finds it.
        let import = match self.link.engine().shared.imports.find(key.owner, grant) {
            Some(import) => import,
            None => self.import(key)?,
        };
        let question = Question::Unsent(Query::Check(grant));
        Ok((import, self.link.channel().is_some().then_some(question)))
    }

    /// The part of [`unpack`](Self::unpack) after the round trip.
    pub(crate) fn end_unpack(
        &self,
        import: Arc<Import>,
        answer: Option<Answer>,
    ) -> Result<RemoteKey> {
        let (engine, grant) = (self.link.engine(), import.key.grant);
        let stands = match answer {
            Some(answer) => answer.is_some(),
            None => {
                import.owner != engine.shared.incarnation
                    || engine.shared.control.directory.stands(grant)
            }
        };
        if !stands || import.is_revoked() {
            import.revoke();
            return Err(Import::revoked());
        }
        import.subscriptions.add(&import, self.link.channel().map(Arc::as_ref));
        if let (Err(why), Path::P2p) = (&import.attachment, self.link.path()) {
            return Err(path::unmapped(why));
        }
        Ok(RemoteKey::new(engine, import))
    }

    /// Maps the key's memory if it can, and enters the key in the engine's table.
    fn import(&self, key: Key) -> Result<Arc<Import>> {
        let shared = &self.link.engine().shared;
        let attachment = if shared.path == Path::Rdma {
            Err(error!(Unsupported, "the engine's path is rdma"))
        } else if !key.shared {
            Err(error!(Unsupported, "its owner does not share the memory"))
        } else {
            let timeout = clock::until(self.link.reply_deadline());
            Attachment::request(&shared.lease_client, &key, timeout).inspect_err(
                |why| crate::log!(INFO, peer = %self, %why, "cannot map shared memory"),
            )
        };
        let subscriptions = shared.imports.subscriptions(key.owner);
        let import = Arc::new(Import::new(key, attachment, subscriptions));
        Attachment::watch(import.clone());
        Ok(shared.imports.enter(import))
    }

    /// Fetches and [unpacks](Self::unpack) the key that this peer has
    /// [published](crate::Grant::publish) as `name`.
    pub fn look_up(&mut self, name: &str) -> Result<RemoteKey> {
        let question = self.begin_look_up(name)?;
        let answer = self.ask(question)?;
        self.unpack(&self.end_look_up(name, answer)?)
    }

    pub(crate) fn begin_look_up(&mut self, name: &str) -> Result<Question> {
        Directory::check_name(name)?;
        Ok(Question::Unsent(Query::LookUp(name.to_owned())))
    }

    pub(crate) fn end_look_up(&self, name: &str, answer: Answer) -> Result<Vec<u8>> {
        answer.ok_or_else(|| error!(NotFound, "{self} has published no key as {name:?}"))
    }

    /// Sends a message of up to 16 KiB. It waits only while the peer has 64 that it has not taken.
    ///
    /// Messages travel by TCP, in order. They are not ordered with operations, so flush first.
    pub fn send_message(&mut self, message: &[u8]) -> Result<()> {
        let deadline = Some(self.link.reply_deadline());
        self.link.drive(deadline, |link| try_send(link, message)).unwrap_or_else(|| {
            Err(error!(QueueFull, "{self} had still not taken its messages at the deadline"))
        })
    }

    /// As [`send_message`](Self::send_message), or `None` if that would wait.
    pub(crate) fn try_send(&self, message: &[u8]) -> Option<Result<()>> {
        try_send(&self.link, message)
    }

    /// Takes the peer's next message, driving the worker for up to `timeout` until there is one.
    /// Those that came before the connection ended are given before its error.
    pub fn receive_message(&mut self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.link.drive(self.link.deadline(Some(timeout)), |link| try_receive(link)).transpose()
    }

    /// As [`receive_message`](Self::receive_message), or `None` if that would wait.
    pub(crate) fn try_receive(&self) -> Option<Result<Vec<u8>>> {
        try_receive(&self.link)
    }

    /// The address at the other end of its control connection, if it has one.
    pub(crate) fn control_address(&self) -> Option<SocketAddr> {
        self.link.channel().map(|channel| channel.address)
    }

    /// Sends `question` if it has not been sent, and gives its answer once that has come.
    #[cfg(feature = "tokio")]
    pub(crate) fn poll_answer(&self, question: &mut Question) -> Option<Result<Answer>> {
        question.poll(&self.link)
    }

    fn ask(&mut self, mut question: Question) -> Result<Answer> {
        let answer = self.link.drive(Some(self.link.reply_deadline()), |link| question.poll(link));
        answer.unwrap_or_else(|| {
            Err(error!(TimedOut, "{self} did not answer on its control connection in time"))
        })
    }
}

/// A question to the peer's engine. It may be dropped before its answer has come.
pub(crate) enum Question {
    /// It waits for the link to open.
    Unsent(Query),
    Sent(QuestionId),
}

impl Question {
    /// Sends the question once the link is open. It gives `None` until the answer has come.
    fn poll(&mut self, link: &Link) -> Option<Result<Answer>> {
        let mut poll = || {
            let channel = channel(link)?;
            // An answer that came before the connection ended still counts.
            if let Self::Sent(question) = *self
                && let Some(answer) = channel.with_session(|session| session.take_answer(question))
            {
                return Ok(Some(answer));
            }
            if link.is_ready()?
                && let Self::Unsent(query) = self
                && let Some(question) = channel.with_session(|session| session.ask(query.clone()))
            {
                *self = Self::Sent(question);
            }
            Ok(None)
        };
        poll().transpose()
    }
}

fn try_send(link: &Link, message: &[u8]) -> Option<Result<()>> {
    let send = || {
        Session::check_message(message)?;
        let channel = channel(link)?;
        let sent = link.is_ready()? && channel.with_session(|it| it.send_message(message))?;
        Ok(sent.then_some(()))
    };
    send().transpose()
}

fn try_receive(link: &Link) -> Option<Result<Vec<u8>>> {
    let receive = || match channel(link)?.with_session(Session::take_message) {
        Some(message) => Ok(Some(message)),
        None => link.is_ready().map(|_| None),
    };
    receive().transpose()
}

fn channel(link: &Link) -> Result<&Arc<Channel>, Error> {
    link.channel().ok_or_else(|| {
        error!(Unsupported, "{} has no control connection, so no names or messages", link.name())
            .remedy("connect through a listener")
    })
}
