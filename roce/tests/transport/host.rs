//! The plainest host: queues of WQEs, one block of memory, and lists of what came back.

use std::collections::VecDeque;

use bellpull_roce::{
    Access, Atomic, Denied, DmaTarget, Event, Host, Operation, Psn, RecvCompletion, RecvWqe,
    Remote, SendCompletion, SendWqe, Sge, Start,
};

/// Grants everything, over all the memory. Addresses are offsets into it.
pub const KEY: u32 = 0x1111;
/// Grants only reading.
pub const READ_ONLY: u32 = 0x2222;
/// Positions go in steps, as they do in a ring of multi-block WQEs.
const STEP: u32 = 3;

#[derive(Debug, Default)]
pub struct Plain {
    pub memory: Vec<u8>,
    pub revoked: bool,
    /// Whether `locate` is off by one WQE.
    pub mislocates: bool,
    pub queues: Vec<Queues>,
    pub sent: Vec<SendCompletion>,
    pub received: Vec<RecvCompletion>,
    pub events: Vec<Event>,
}

#[derive(Debug, Default)]
pub struct Queues {
    /// The WQEs that have not completed, the first of which is at `head`.
    pub sends: VecDeque<SendWqe>,
    head: u32,
    pub recvs: VecDeque<RecvWqe>,
}

pub fn sge(address: u64, len: u32) -> Sge {
    Sge { address, len, key: KEY }
}

pub fn at(address: u64) -> Remote {
    Remote { address, key: KEY }
}

pub fn wqe(operation: Operation, sges: &[Sge]) -> SendWqe {
    SendWqe { operation, sges: sges.to_vec(), signaled: true, ..SendWqe::default() }
}

impl Plain {
    /// A host with `len` bytes of seeded noise.
    pub fn new(len: usize, seed: u64) -> Self {
        let mut memory = vec![0; len];
        fastrand::Rng::with_seed(seed).fill(&mut memory);
        Self { memory, ..Self::default() }
    }

    pub fn add_qp(&mut self) -> usize {
        self.queues.push(Queues::default());
        self.queues.len() - 1
    }

    fn bytes(&mut self, target: DmaTarget, len: usize) -> Result<&mut [u8], Denied> {
        let reads = matches!(target.access, Access::LocalRead | Access::RemoteRead);
        let granted = !self.revoked && (target.key == KEY || target.key == READ_ONLY && reads);
        let rest = self.memory.get_mut(target.address as usize..).filter(|_| granted);
        rest.and_then(|rest| rest.get_mut(..len)).ok_or(Denied)
    }
}

impl Host for Plain {
    type Qp = usize;

    fn fetch_send(&mut self, qp: usize, start: Start, wqe: &mut SendWqe) -> bool {
        let Queues { sends, head, .. } = &self.queues[qp];
        let Some(posted) = sends.get(((start.position - head) / STEP) as usize) else {
            return false;
        };
        (wqe.next, wqe.tag, wqe.operation) = (start.position + STEP, posted.tag, posted.operation);
        (wqe.signaled, wqe.fence, wqe.solicited) =
            (posted.signaled, posted.fence, posted.solicited);
        wqe.destination = posted.destination;
        wqe.sges.extend(&posted.sges);
        wqe.inline.extend(&posted.inline);
        true
    }

    fn locate(&mut self, _: usize, _: Psn, recorded: Start) -> Option<Start> {
        Some(Start { position: recorded.position + STEP * u32::from(self.mislocates), ..recorded })
    }

    fn complete_send(&mut self, qp: usize, completion: SendCompletion) {
        let queues = &mut self.queues[qp];
        assert_eq!(completion.position, queues.head, "WQEs complete once each, in order");
        queues.sends.pop_front();
        queues.head = completion.next;
        self.sent.push(completion);
    }

    fn take_recv(&mut self, qp: usize, wqe: &mut RecvWqe) -> bool {
        let Some(posted) = self.queues[qp].recvs.pop_front() else { return false };
        (wqe.tag, wqe.malformed) = (posted.tag, posted.malformed);
        wqe.sges.extend(&posted.sges);
        true
    }

    fn complete_recv(&mut self, _: usize, completion: RecvCompletion) {
        self.received.push(completion);
    }

    fn check(&mut self, _: usize, target: DmaTarget, len: u32) -> Result<(), Denied> {
        self.bytes(target, len as usize).map(drop)
    }

    fn read(&mut self, _: usize, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied> {
        self.bytes(target, to.len()).map(|from| to.copy_from_slice(from))
    }

    fn write(&mut self, _: usize, target: DmaTarget, from: &[u8]) -> Result<(), Denied> {
        self.bytes(target, from.len()).map(|to| to.copy_from_slice(from))
    }

    fn atomic(&mut self, _: usize, target: DmaTarget, atomic: Atomic) -> Result<u64, Denied> {
        let word = self.bytes(target, 8)?;
        let original = u64::from_ne_bytes(word.try_into().unwrap());
        word.copy_from_slice(&atomic.apply(original).to_ne_bytes());
        Ok(original)
    }

    fn event(&mut self, _: usize, event: Event) {
        self.events.push(event);
    }
}
