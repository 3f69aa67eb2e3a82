use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use super::*;
use crate::control::Notice;
use crate::{Engine, EngineOptions};

/// An errand that never ends, and reports each time that it is advanced.
struct Idler {
    name: usize,
    peer: Option<PeerId>,
    due: Instant,
    advances: Sender<(usize, ReplyTo)>,
}

impl Errand for Idler {
    fn advance(&mut self, _: &mut Worker, reply_to: &ReplyTo) -> Result<Option<Found>> {
        self.advances.send((self.name, reply_to.clone())).unwrap();
        Ok(None)
    }

    fn due(&self) -> Instant {
        self.due
    }

    fn peer(&self) -> Option<PeerId> {
        self.peer
    }
}

#[test]
fn mail_advances_only_the_errands_that_it_concerns() {
    let mut worker = Engine::open(&EngineOptions::device("soft")).unwrap().worker().unwrap();
    let (peer, (sender, advances)) = (worker.loopback().unwrap(), mpsc::channel());
    let start = |worker: &mut Worker, name, peer, time| {
        let idler = Idler { name, peer, due: clock::now() + time, advances: sender.clone() };
        let request = worker.start_errand::<PeerId, _>(|_, _, _| Ok(idler)).unwrap();
        (request, advances.try_recv().unwrap().1)
    };
    let advanced = |worker: &mut Worker| {
        worker.progress();
        Vec::from_iter(advances.try_iter().map(|(name, _)| name))
    };
    let (hour, peer_of) = (Duration::from_secs(3600), |name| (name % 40 == 9).then_some(peer));
    let errands =
        Vec::from_iter((0..100).map(|name| start(&mut worker, name, peer_of(name), hour)));

    worker.sleep.inbox.wake();
    assert_eq!(advanced(&mut worker), [0; 0]);
    [7, 3, 7].into_iter().for_each(|name| errands[name].1.wake());
    assert_eq!(advanced(&mut worker), [3, 7]);
    worker.sleep.inbox.tell(Notice::Channel(peer));
    assert_eq!(advanced(&mut worker), [9, 49, 89]);
    worker.abort(peer).unwrap();
    assert_eq!(
        advanced(&mut worker),
        [9, 49, 89],
        "its link has no channel to say that it has ended"
    );

    let _due = start(&mut worker, 100, None, Duration::ZERO);
    worker.sleep.inbox.wake();
    assert_eq!(advanced(&mut worker), [100]);
}
