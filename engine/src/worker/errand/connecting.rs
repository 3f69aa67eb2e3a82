//! A client's way to a listener: the TCP connection, and its steps of the handshake.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bellpull_base::{ErrorExt, clock, error};

use super::{Errand, Found};
use crate::control::{Channel, Dial, ReplyTo};
use crate::session::Session;
use crate::wire::Offer;
use crate::worker::Worker;
use crate::{Error, PeerId, PeerOptions, Result};

pub(in crate::worker) struct Connecting {
    stage: Stage,
    /// The link, from when it has queue pairs.
    peer: Option<PeerId>,
    lanes: usize,
    options: PeerOptions,
    deadline: Instant,
    /// The search for the server's MAC address may go on until the deadline, although it blocks.
    may_block: bool,
}

enum Stage {
    Dialing(Dial),
    Talking(Arc<Channel>, Step),
    Done,
}

/// What the client waits for.
enum Step {
    Welcome,
    /// The answer to this record.
    Record(Offer),
    /// Keys from an earlier connection may have been revoked since, and using such a key would end
    /// this connection. So it waits until the server has answered for each of them.
    Rechecks,
}

impl Connecting {
    pub fn new(dial: Dial, lanes: usize, options: &PeerOptions) -> Self {
        let (deadline, options) = (dial.deadline(), options.clone());
        Self { stage: Stage::Dialing(dial), peer: None, lanes, options, deadline, may_block: false }
    }

    /// For a caller that waits anyway.
    pub fn blocking(mut self) -> Self {
        self.may_block = true;
        self
    }

    /// Takes the steps that are due. Tells whether the link is ready for its user.
    fn shake_hands(&mut self, worker: &mut Worker) -> Result<bool> {
        let Stage::Talking(channel, step) = &mut self.stage else { return Ok(false) };
        let is_late = clock::now() >= self.deadline;
        if let Step::Welcome = step
            && received(channel, is_late, |session| session.is_welcomed().then_some(()))?.is_some()
        {
            self.peer = Some(worker.establish(self.lanes, &self.options, |_, _, ours| {
                *step = Step::Record(ours.clone());
                channel.with_session(|session| session.offer(ours.greet(&self.options)))
            })?);
        }
        let Some(peer) = self.peer else { return Ok(false) };
        let index = worker.links.find(peer)?;
        if let Step::Record(ours) = step {
            if let Some(why) = worker.links[index].failure() {
                return Err(why.clone());
            }
            let Some(record) = received(channel, is_late, Session::take_record)? else {
                return Ok(false);
            };
            let theirs = Offer::from_bytes(&record)?;
            let search = if self.may_block { clock::until(self.deadline) } else { Duration::ZERO };
            worker.join_lanes(index, ours, &theirs, search)?;
            channel.confirm(theirs.incarnation)?;
            worker.attach(index, channel, true);
            *step = Step::Rechecks;
        }
        let is_ready = channel.keys_are_current() || channel.closed().is_some() || is_late;
        if is_ready {
            self.stage = Stage::Done;
        }
        Ok(is_ready)
    }
}

/// What the server was due to send, if `look` finds it. It fails once that cannot come in time.
fn received<T>(
    channel: &Channel,
    is_late: bool,
    look: impl FnOnce(&mut Session) -> Option<T>,
) -> Result<Option<T>> {
    channel.with_session(|session| match (look(session), session.closed()) {
        (None, Some(why)) => Err(why.clone()),
        (None, None) if is_late => Err(error!(TimedOut, "it did not finish the handshake in time")
            .remedy("check that it is a Bellpull listener, and that it accepts its clients")),
        (found, _) => Ok(found),
    })
}

impl Errand for Connecting {
    fn advance(&mut self, worker: &mut Worker, reply_to: &ReplyTo) -> Result<Option<Found>> {
        if let Stage::Dialing(dial) = &mut self.stage
            && let Some(socket) = dial.poll()?
        {
            let (plane, secret) = (&worker.engine.shared.control, self.options.secret.clone());
            let channel = Channel::client(plane, socket, secret, reply_to.clone())?;
            self.stage = Stage::Talking(channel, Step::Welcome);
        }
        match (self.shake_hands(worker), &self.stage) {
            (Err(error), Stage::Talking(channel, _)) => Err(error.about(channel.address)),
            (is_ready, _) => Ok(is_ready?.then_some(self.peer).flatten().map(Found::Peer)),
        }
    }

    fn due(&self) -> Instant {
        match &self.stage {
            Stage::Dialing(dial) => dial.due(),
            _ => self.deadline,
        }
    }

    fn peer(&self) -> Option<PeerId> {
        self.peer
    }

    fn undo(&mut self, worker: &mut Worker, why: &Error) {
        if let Stage::Talking(channel, _) = &self.stage {
            channel.close(why.clone());
        }
        self.peer.into_iter().for_each(|peer| worker.discard(peer));
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        // The engine's thread keeps a channel until it has closed.
        if let Stage::Talking(channel, _) = &self.stage {
            channel.close(error!(Closed, "its worker was dropped"));
        }
    }
}
