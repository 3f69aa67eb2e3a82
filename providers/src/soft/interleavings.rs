//! What an owner and the device share, in every order that the memory model allows.

use std::os::fd::AsFd;
use std::sync::Arc;

use bellpull_roce::RecvWqe;
use loom::thread;
use nix::poll::{PollFd, PollFlags, poll};

use super::completion_queue::Completions;
use super::doorbell::Doorbells;
use super::receive_queue::ReceiveQueue;
use super::ring::{self, Ring};
use crate::provider::{Cqe, CqeKind};
use crate::verbs::{CqId, QueueLimits, Sge};

#[test]
fn each_request_is_read_whole_or_has_a_doorbell_waiting() {
    loom::model(|| {
        let shared = Arc::new((Ring::new(2, 1).unwrap(), Doorbells::new(1)));
        let owner = thread::spawn({
            let shared = shared.clone();
            move || {
                let (ring, doorbells) = &*shared;
                for position in 0..2 {
                    ring::write_bytes(ring.entry(position), &[7 + position as u8]);
                    ring.publish(position + 1);
                    doorbells.ring(0);
                }
            }
        });
        let ((ring, doorbells), mut read) = (&*shared, Vec::new());
        let mut step = || {
            if doorbells.next().is_some() {
                while let Some(entry) = ring.published(read.len() as u32) {
                    let mut bytes = Vec::new();
                    ring::read_bytes(entry, 1, &mut bytes);
                    read.extend(bytes);
                }
            }
        };
        step();
        owner.join().unwrap();
        step();
        assert_eq!(read, [7, 8]);
    });
}

#[test]
fn a_receive_is_flushed_or_asks_for_a_doorbell() {
    loom::model(|| {
        let limits = QueueLimits { receive_depth: 1, ..QueueLimits::default() };
        let queue = Arc::new(ReceiveQueue::new(&limits).unwrap());
        let owner = thread::spawn({
            let queue = queue.clone();
            move || queue.post(0, &[Sge::owned(0x1000, 8, 9)])
        });
        queue.start_flushing();
        let mut wqe = RecvWqe::default();
        let flushed = queue.read(0, &mut wqe);
        assert!(owner.join().unwrap() || flushed);
        assert!(!flushed || matches!(wqe.sges[..], [sge] if (sge.address, sge.len) == (0x1000, 8)));
    });
}

#[test]
fn a_completion_is_found_after_arming_or_wakes_the_owner() {
    loom::model(|| {
        let completions = Arc::new(Completions::new(CqId(1), 1).unwrap());
        let device = thread::spawn({
            let completions = completions.clone();
            move || completions.push(Cqe { qp: 0, position: 0, kind: CqeKind::Sent }, false)
        });
        completions.arm(false);
        let found = completions.pop().is_some();
        assert!(device.join().unwrap());
        let woken = poll(&mut [PollFd::new(completions.as_fd(), PollFlags::POLLIN)], 0_u8);
        assert!(found || woken == Ok(1));
    });
}
