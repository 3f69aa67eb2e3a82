//! A peer that posts raw sends, and so keeps none of the rules for messages.

use std::time::{Duration, Instant};

use bellpull::ErrorKind::Malformed;
use bellpull::verbs::{BufferPool, CompletionQueue, CqOptions, QpId, QpOptions, Request, Status};
use bellpull::{Access, Engine, Event, MessageOptions, PeerId, Worker, WorkerOptions};
use bellpull_tests::{Outcome, PATIENCE};

use crate::raw::exchange_endpoints;
use crate::rig::{Setting, join, poll_until};

// The kinds of send, from `docs/formats.md`.
const SHORT: u8 = 1;
const LONG: u8 = 2;
const LONGEST: u32 = 4000;

fn worker(setting: &Setting) -> Outcome<Worker> {
    let (mut options, mut messages) = (WorkerOptions::default(), MessageOptions::default());
    (messages.short, messages.longest, messages.buffers) = (256, LONGEST, 0);
    (options.messages, options.max_peers) = (Some(messages), 2);
    Ok(setting.open()?.worker_with(&options)?)
}

/// A bare queue pair, which has joined its victim with the record of an honest worker.
struct Sender {
    cq: CompletionQueue,
    qp: QpId,
    buffers: BufferPool,
    /// The victim's name for it.
    id: PeerId,
    /// How many messages it may send at first.
    credits: u8,
}

impl Sender {
    fn new(setting: &Setting, honest: &mut Worker, victim: &mut Worker) -> Outcome<Self> {
        let device = honest.engine().devices().next().expect("a device");
        let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
        let qp = cq.create_qp(&domain, &QpOptions::default())?;
        let endpoint = [cq.qp(qp)?.endpoint().clone()];
        let ((unused, ours), (id, theirs)) =
            (honest.offer(&setting.peer)?, victim.offer(&setting.peer)?);
        honest.abort(unused)?;
        victim.join(id, &exchange_endpoints(&ours, &endpoint)?.0)?;
        cq.qp(qp)?.connect(&exchange_endpoints(&theirs, &endpoint)?.1[0])?;
        // A record ends with 4 bytes of credits, 8 of a ring and 4 of its checksum.
        let credits = theirs[theirs.len() - 16];
        Ok(Self { cq, qp, buffers: domain.create_buffers(1, 256)?, id, credits })
    }

    /// Returns once the send is in the victim's memory. It calls `meanwhile` until then.
    fn send(&mut self, kind: u8, bytes: &[u8], mut meanwhile: impl FnMut()) -> Outcome {
        let mut buffer = self.buffers.take().expect("the last send has ended");
        buffer.set_len(bytes.len())?;
        buffer.copy_from_slice(bytes);
        self.cq.qp(self.qp)?.post(Request::send_with_immediate(buffer, kind.into()))?;
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(Instant::now() < deadline, "the victim has had no receive for it");
            if let Some(completion) = self.cq.wait(Duration::from_millis(1))? {
                assert_eq!(completion.status, Status::Success);
                return Ok(());
            }
            meanwhile();
        }
    }

    fn await_failure(&self, victim: &mut Worker, reason: &str) -> Outcome {
        poll_until(victim, |victim| victim.peer(self.id).unwrap().failure().is_some());
        let error = victim.peer(self.id)?.failure().cloned().expect("it has failed");
        assert!(error.kind() == Malformed && error.to_string().contains(reason), "{error}");
        Ok(())
    }
}

/// An honest peer of the victim's still gets through, with more messages than it has receives.
fn check_service(honest: &mut Worker, to_victim: PeerId, victim: &mut Worker) -> Outcome {
    for number in 0..20u64 {
        honest.peer(to_victim)?.send(number).wait()?;
        assert_eq!(victim.receive(PATIENCE)?.as_deref(), Some(&number.to_le_bytes()[..]));
    }
    Ok(())
}

pub fn one_with_no_credit_is_cut_off(setting: &Setting) -> Outcome {
    let (mut honest, mut victim) = (worker(setting)?, worker(setting)?);
    let [to_victim, _] = join(setting, &mut honest, &mut victim)?;
    let mut sender = Sender::new(setting, &mut honest, &mut victim)?;
    (0..=sender.credits).try_for_each(|number| sender.send(SHORT, &[number], || {}))?;
    sender.await_failure(&mut victim, "no credit")?;
    for number in 0..sender.credits {
        assert_eq!(victim.receive(Duration::ZERO)?.as_deref(), Some(&[number][..]));
    }
    assert_eq!(victim.next_event(PATIENCE), Some(Event::Disconnected(sender.id)));
    check_service(&mut honest, to_victim, &mut victim)
}

pub fn a_bad_announcement_ends_only_its_own_link(setting: &Setting) -> Outcome {
    let (mut honest, mut victim) = (worker(setting)?, worker(setting)?);
    let [to_victim, _] = join(setting, &mut honest, &mut victim)?;
    let grant = |engine: &Engine| engine.allocate(8000)?.grant(.., Access::READ);
    let (own, foreign) = (grant(honest.engine())?, grant(victim.engine())?);
    let announce = |len: u32, key: &[u8]| [&len.to_le_bytes(), key].concat();
    for (announcements, reason) in [
        (vec![vec![1, 0]], "does not fit its key"),
        (vec![announce(1000, &[7; 60])], "key"),
        (vec![announce(0, &own.pack())], "does not fit its key"),
        (vec![announce(8001, &own.pack())], "does not fit its key"),
        (vec![announce(LONGEST + 1, &own.pack())], "cannot take"),
        (vec![announce(1000, &foreign.pack())], "cannot take"),
        (vec![announce(1000, &own.pack()); 2], "out of turn"),
    ] {
        let mut sender = Sender::new(setting, &mut honest, &mut victim)?;
        announcements.iter().try_for_each(|bytes| sender.send(LONG, bytes, || {}))?;
        sender.await_failure(&mut victim, reason)?;
        assert_eq!(victim.next_event(PATIENCE), Some(Event::Disconnected(sender.id)));
        victim.abort(sender.id)?;
        check_service(&mut honest, to_victim, &mut victim)?;
    }
    Ok(())
}

/// An unknown kind may be a later release's. Each must give its receive back, or they would run out.
pub fn unknown_kinds_and_stray_notices_are_ignored(setting: &Setting) -> Outcome {
    let (mut honest, mut victim) = (worker(setting)?, worker(setting)?);
    let mut sender = Sender::new(setting, &mut honest, &mut victim)?;
    for kind in (0..30).chain([u8::MAX]).filter(|kind| ![SHORT, LONG].contains(kind)) {
        sender.send(kind, b"junk", || _ = victim.progress())?;
        victim.progress();
    }
    sender.send(SHORT, b"a message", || _ = victim.progress())?;
    assert_eq!(victim.receive(PATIENCE)?.as_deref(), Some(&b"a message"[..]));
    assert_eq!(victim.next_event(Duration::ZERO), None);
    Ok(())
}
