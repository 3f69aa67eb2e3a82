//! Two connected ends, and the few steps that every case takes with them.

use std::ops::Deref;

use bellpull::verbs::{
    Access, Atomicity, Completion, CompletionQueue, CqOptions, Device, Endpoint, Operation,
    ProtectionDomain, QpId, QpOptions, QueuePair, Region, Registration, Request, Status,
};
use bellpull_tests::{Outcome, PATIENCE};

use crate::target::Target;

pub const ALL_RIGHTS: Access = Access::READ.union(Access::WRITE).union(Access::ATOMIC);

/// What a case runs on. Unless it is about two kinds of device, both targets are the same.
#[derive(Clone)]
pub struct Rig {
    pub near: Target,
    pub far: Target,
}

impl Rig {
    pub fn of(target: &Target) -> Self {
        Self { near: target.clone(), far: target.clone() }
    }

    pub fn pair(&self) -> Outcome<(End, End)> {
        self.pair_with(|_| {})
    }

    /// Connects two ends, each on a `Device` of its own, with the options that `adjust` leaves.
    pub fn pair_with(&self, adjust: impl Fn(&mut QpOptions)) -> Outcome<(End, End)> {
        let (mut a, mut b) = (self.near.end(&adjust)?, self.far.end(&adjust)?);
        a.connect(&mut b)?;
        Ok((a, b))
    }
}

/// A queue pair, and all that it needs.
pub struct End {
    pub device: Device,
    pub domain: ProtectionDomain,
    pub cq: CompletionQueue,
    pub id: QpId,
    /// For the read that [`settle`](Self::settle)s writes.
    pub anchor: Memory,
}

impl End {
    pub fn new(device: Device, options: &QpOptions) -> Outcome<Self> {
        let domain = device.create_pd()?;
        let mut cq = device.create_cq(&CqOptions::default())?;
        let id = cq.create_qp(&domain, options)?;
        let anchor = Memory::new(&domain, &[0; 8], Access::READ)?;
        Ok(Self { device, domain, cq, id, anchor })
    }

    pub fn connect(&mut self, peer: &mut Self) -> Outcome {
        let (ours, theirs) = (self.qp().endpoint().to_bytes(), peer.qp().endpoint().to_bytes());
        let there = self.qp().connect(&Endpoint::from_bytes(&theirs)?)?;
        let back = peer.qp().connect(&Endpoint::from_bytes(&ours)?)?;
        assert_eq!((there.local, there.remote, there.mtu), (back.remote, back.local, back.mtu));
        Ok(())
    }

    pub fn qp(&mut self) -> QueuePair<'_> {
        self.cq.qp(self.id).expect("the end's queue pair")
    }

    pub fn mtu(&mut self) -> usize {
        self.qp().connection().expect("a connection").mtu.bytes() as usize
    }

    pub fn has_atomics(&self) -> bool {
        self.device.capabilities().atomics != Atomicity::Unsupported
    }

    pub fn memory(&self, bytes: &[u8], access: Access) -> Outcome<Memory> {
        Memory::new(&self.domain, bytes, access)
    }

    /// The next completion, whatever it is.
    #[track_caller]
    pub fn next(&mut self) -> Completion {
        next(&mut self.cq)
    }

    /// The next completion, which must be the success of this request.
    #[track_caller]
    pub fn expect(&mut self, id: u64, operation: Operation, len: usize) -> Completion {
        let done = self.next();
        if let Some(failure) = self.qp().failure() {
            panic!("{operation:?} {id} of {len} bytes: {failure}");
        }
        assert_eq!(
            (done.id, done.operation, done.status, done.len as usize, done.queue_pair),
            (id, operation, Status::Success, len, self.id)
        );
        done
    }

    #[track_caller]
    pub fn expect_nothing(&mut self) {
        let extra = self.cq.poll();
        assert!(matches!(extra, Ok(None)), "{extra:?}");
    }

    /// Makes this end's writes visible at `peer`. A NIC acknowledges a write before it has landed,
    /// and only a later read proves that it has.
    #[track_caller]
    pub fn settle(&mut self, peer: &Self) -> Outcome {
        let read = Request::read(self.anchor.sink(..)?, peer.anchor.remote()).id(u64::MAX);
        self.cq.qp(self.id)?.post(read)?;
        self.expect(u64::MAX, Operation::Read, 8);
        Ok(())
    }
}

#[track_caller]
pub fn next(cq: &mut CompletionQueue) -> Completion {
    match cq.wait(PATIENCE) {
        Ok(Some(completion)) => completion,
        other => panic!("waiting for a completion on {cq:?} gave {other:?}"),
    }
}

/// A region, and a registration of all of it.
pub struct Memory {
    pub region: Region,
    pub key: Registration,
}

impl Memory {
    pub fn new(domain: &ProtectionDomain, bytes: &[u8], access: Access) -> Outcome<Self> {
        let region = Region::new(bytes.len())?;
        region.write(0, bytes)?;
        Ok(Self { key: domain.register(&region, .., access)?, region })
    }

    pub fn bytes(&self) -> Vec<u8> {
        contents(&self.region)
    }

    pub fn word(&self, index: usize) -> u64 {
        self.region.word(index * 8).expect("a word of the region").load()
    }
}

impl Deref for Memory {
    type Target = Registration;

    fn deref(&self) -> &Registration {
        &self.key
    }
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).expect("the whole region");
    bytes
}
