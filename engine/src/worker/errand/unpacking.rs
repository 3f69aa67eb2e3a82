//! The way to a usable key: looking up its name, mapping its memory, and asking whether it stands.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bellpull_base::{clock, error};
use rustc_hash::FxHashMap;

use super::{Errand, Found};
use crate::control::{Channel, Directory, ReplyTo};
use crate::engine::Shared;
use crate::import::Import;
use crate::session::{Answer, Query, QuestionId};
use crate::share::{Attaching, Attachment};
use crate::wire::Key;
use crate::worker::wait::deadline_after;
use crate::worker::{Link, LinkMut, Worker};
use crate::{Path, PeerId, RemoteKey, Request, Result};

/// The most keys of one peer whose memory a worker has asked for and not yet mapped. Each reply
/// holds descriptors until then.
const MAX_MAPPINGS: usize = 16;

pub(crate) struct Unpacking {
    peer: PeerId,
    limit: Limit,
    stage: Stage,
}

/// How long the way to a key may take.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// All of its steps end by this time.
    Whole(Instant),
    /// Each step has this long.
    EachStep(Duration),
    /// The mapping has this long. A question ends with its answer, or with the link.
    #[cfg(feature = "tokio")]
    Mapping(Duration),
}

impl Limit {
    /// The deadline for a question that starts now.
    fn for_question(self) -> Instant {
        match self {
            Self::Whole(deadline) => deadline,
            Self::EachStep(time) => deadline_after(time),
            #[cfg(feature = "tokio")]
            Self::Mapping(_) => deadline_after(Duration::MAX),
        }
    }

    fn for_mapping(self) -> Instant {
        match self {
            // The rest of the time is for the question whether the key stands.
            Self::Whole(deadline) => deadline - clock::until(deadline) / 4,
            Self::EachStep(time) => deadline_after(time),
            #[cfg(feature = "tokio")]
            Self::Mapping(time) => deadline_after(time),
        }
    }
}

enum Stage {
    LookingUp(String, Question),
    Mapping(Mapping),
    /// The key is entered in the engine's table before the question is sent, so that a revocation
    /// that comes just behind the answer finds it.
    Checking(Arc<Import>, Question),
}

impl Unpacking {
    /// For the key that the link's peer has published as `name`.
    pub fn by_name(link: &Link, name: &str, limit: Limit) -> Result<Self> {
        Directory::check_name(name)?;
        link.require_channel()?;
        link.can_talk()?;
        let question = Question::new(Query::LookUp(name.to_owned()), limit);
        Ok(Self { peer: link.id(), limit, stage: Stage::LookingUp(name.to_owned(), question) })
    }

    pub fn from_bytes(link: &Link, packed: &[u8], limit: Limit) -> Result<Self> {
        let stage = Stage::Mapping(Mapping::new(link, packed, limit)?);
        Ok(Self { peer: link.id(), limit, stage })
    }
}

impl Errand for Unpacking {
    fn advance(&mut self, worker: &mut Worker, reply_to: &ReplyTo) -> Result<Option<Found>> {
        let Worker { links, errands, engine, .. } = worker;
        let (shared, turns) = (&engine.shared, &mut errands.mapping_turns);
        let link = (links.get(self.peer))
            .ok_or_else(|| error!(Closed, "the connection was closed at this end"))?;
        if let Stage::LookingUp(name, question) = &mut self.stage
            && let Some(answer) = question.poll(link)?
        {
            let packed = answer.ok_or_else(|| {
                error!(NotFound, "{} has published no key as {name:?}", link.name())
            })?;
            self.stage = Stage::Mapping(Mapping::new(link, &packed, self.limit)?);
        }
        if let Stage::Mapping(mapping) = &mut self.stage
            && let Some(import) = mapping.poll(link, shared, turns, reply_to)?
        {
            let question = Question::new(Query::Check(import.key.grant), self.limit);
            self.stage = Stage::Checking(import, question);
        }
        let Stage::Checking(import, question) = &mut self.stage else { return Ok(None) };

        let stands = match link.channel() {
            Some(_) => match question.poll(link)? {
                Some(answer) => answer.is_some(),
                None => return Ok(None),
            },
            None if import.owner == shared.incarnation => {
                shared.control.directory.stands(import.key.grant)
            }
            None => true,
        };
        if !stands || import.is_revoked() {
            import.revoke();
            return Err(Import::revoked());
        }
        import.subscriptions.add(import, link.channel().map(Arc::as_ref));
        if let (Err(why), Path::P2p) = (&import.attachment, link.path()) {
            return Err(Import::unmapped(why));
        }
        Ok(Some(Found::Key(RemoteKey::new(engine, import.clone()))))
    }

    fn due(&self) -> Instant {
        match &self.stage {
            Stage::Mapping(mapping) => mapping.deadline,
            Stage::LookingUp(_, question) | Stage::Checking(_, question) => question.deadline,
        }
    }

    fn peer(&self) -> Option<PeerId> {
        Some(self.peer)
    }
}

/// A key on its way into the engine's table, with its memory mapped if that can be done.
struct Mapping {
    key: Key,
    /// After this the key does without a mapping.
    deadline: Instant,
    asked: Option<(Attaching, Turn)>,
}

impl Mapping {
    fn new(link: &Link, packed: &[u8], limit: Limit) -> Result<Self> {
        let key = Key::from_bytes(packed)?;
        link.check_owner(key.owner)?;
        Ok(Self { key, deadline: limit.for_mapping(), asked: None })
    }

    fn poll(
        &mut self,
        link: &Link,
        shared: &Shared,
        turns: &mut MappingTurns,
        reply_to: &ReplyTo,
    ) -> Result<Option<Arc<Import>>> {
        link.can_talk()?;
        if let Some(import) = shared.imports.find(self.key.owner, self.key.grant) {
            return Ok(Some(import));
        }
        let attachment = if shared.path == Path::Rdma {
            Err(error!(Unsupported, "the engine's path is rdma"))
        } else if !self.key.shared {
            Err(error!(Unsupported, "its owner does not share the memory"))
        } else {
            let Some(mapped) = self.map(shared, || turns.take(link.id()), reply_to).transpose()
            else {
                return Ok(None);
            };
            mapped.inspect_err(
                |why| crate::log!(INFO, peer = %link.name(), %why, "cannot map shared memory"),
            )
        };
        let subscriptions = shared.imports.subscriptions(self.key.owner);
        let import = Arc::new(Import::new(self.key.clone(), attachment, subscriptions));
        Attachment::watch(import.clone());
        Ok(Some(shared.imports.enter(import)))
    }

    /// Asks the owner for the memory as soon as there is a turn, and maps it once it has come.
    fn map(
        &mut self,
        shared: &Shared,
        take_turn: impl FnOnce() -> Option<Turn>,
        reply_to: &ReplyTo,
    ) -> Result<Option<Attachment>> {
        if self.asked.is_none()
            && let Some(turn) = take_turn()
        {
            self.asked =
                Some((Attaching::start(&shared.lease_client, &self.key, reply_to.clone())?, turn));
        }
        let is_late = clock::now() >= self.deadline;
        match self.asked.take_if(|(attaching, _)| attaching.is_answered() || is_late) {
            Some((attaching, _)) => attaching.finish(&self.key).map(Some),
            None if is_late => Err(error!(TimedOut, "its owner was slow to send other memory")),
            None => Ok(None),
        }
    }
}

/// Keeps each peer's mappings within [`MAX_MAPPINGS`].
#[derive(Default)]
pub(super) struct MappingTurns(FxHashMap<PeerId, Weak<()>>);

/// It ends when it is dropped. A peer's turns share one reference count.
type Turn = Arc<()>;

impl MappingTurns {
    fn take(&mut self, peer: PeerId) -> Option<Turn> {
        let taken = self.0.entry(peer).or_default();
        (taken.strong_count() < MAX_MAPPINGS).then(|| {
            let turn = taken.upgrade().unwrap_or_default();
            *taken = Arc::downgrade(&turn);
            turn
        })
    }

    /// Forgets the peers that have none.
    pub fn prune(&mut self) {
        self.0.retain(|_, taken| taken.strong_count() > 0);
    }
}

/// A question to the peer's engine. It may be dropped before its answer has come.
struct Question {
    query: Query,
    deadline: Instant,
    /// `None` while it waits for the link to open, or for a place among the session's questions.
    sent: Option<(Arc<Channel>, QuestionId)>,
}

impl Question {
    fn new(query: Query, limit: Limit) -> Self {
        Self { query, deadline: limit.for_question(), sent: None }
    }

    /// Sends it as soon as it can. It gives `None` until the answer has come.
    fn poll(&mut self, link: &Link) -> Result<Option<Answer>> {
        // An answer that came before the connection ended still counts.
        if let Some((channel, question)) = &self.sent
            && let Some(answer) = channel.with_session(|session| session.take_answer(*question))
        {
            self.sent = None;
            return Ok(Some(answer));
        }
        if link.can_talk()? && self.sent.is_none() {
            let channel = link.require_channel()?;
            let question = channel.with_session(|session| session.ask(&self.query));
            self.sent = question.map(|question| (channel.clone(), question));
        }
        if clock::now() >= self.deadline {
            let peer = link.name();
            return Err(error!(
                TimedOut,
                "{peer} did not answer on its control connection in time"
            ));
        }
        Ok(None)
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        if let Some((channel, question)) = &self.sent {
            channel.with_session(|session| session.abandon(*question));
        }
    }
}

impl LinkMut<'_> {
    /// Starts the errand that `make` gives for this link and a time limit.
    pub(crate) fn start_unpacking(
        &mut self,
        make: impl FnOnce(&Link, Limit) -> Result<Unpacking>,
    ) -> Result<Request<RemoteKey>> {
        let link = self.ix();
        self.worker
            .start_errand(|worker, deadline, _| make(&worker.links[link], Limit::Whole(deadline)))
    }

    /// As [`start_unpacking`](Self::start_unpacking), and drives the worker to its end.
    pub(crate) fn unpack(
        &mut self,
        make: impl FnOnce(&Link, Limit) -> Result<Unpacking>,
    ) -> Result<RemoteKey> {
        let each_step = Limit::EachStep(self.engine().timeout());
        let errand = make(self, self.worker.deadline.map_or(each_step, Limit::Whole))?;
        self.ring();
        self.worker.run_errand(errand).map(Found::into_key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_limit_shares_its_time_between_the_steps() {
        let hour = Duration::from_secs(3600);
        let minutes = |limit: Limit| {
            let steps = [limit.for_mapping(), limit.for_question()];
            steps.map(|deadline| (clock::until(deadline).as_secs_f64() / 60.0).round())
        };
        assert_eq!(minutes(Limit::Whole(clock::now() + hour)), [45.0, 60.0]);
        assert_eq!(minutes(Limit::EachStep(hour)), [60.0, 60.0]);
    }
}
