//! RC and UD queue pairs on one completion queue, which share receives and are reset.

use bellpull::verbs::{
    Access, AddressHandle, Buffer, BufferPool, CompletionQueue, CqOptions, Device, Endpoint,
    ProtectionDomain, QpId, Refused, Region, Registration, Request, SrqId, SrqOptions,
};

use super::book::{Book, Posted};
use super::{GUARD, Input, assert_guarded, traffic};

pub const QKEY: u32 = 7;
const BUFFERS: usize = 12;

/// What there is for one transport.
struct Family {
    pool: BufferPool,
    qps: Vec<QpId>,
    srqs: Vec<SrqId>,
}

pub struct Medley {
    pub cq: CompletionQueue,
    pub book: Book,
    domain: ProtectionDomain,
    memory: Registration,
    connections: Family,
    datagrams: Family,
    /// However stale.
    handles: Vec<AddressHandle>,
}

impl Medley {
    pub fn new(device: &Device, input: &mut Input<'_>) -> Self {
        let domain = device.create_pd().unwrap();
        let rights = Access::READ | Access::WRITE | Access::ATOMIC;
        let family = |pool| Family { pool, qps: Vec::new(), srqs: Vec::new() };
        let mut medley = Self {
            cq: device.create_cq(&CqOptions::with_depth(127)).unwrap(),
            book: Book::default(),
            memory: domain.register(&Region::new(512).unwrap(), .., rights).unwrap(),
            connections: family(domain.create_buffers(BUFFERS, 300).unwrap()),
            datagrams: family(domain.create_datagram_buffers(BUFFERS, 300).unwrap()),
            handles: Vec::new(),
            domain,
        };
        for is_ud in [true, false] {
            medley.create_srq(input, is_ud);
            medley.create_qp(input, is_ud);
            medley.create_qp(input, is_ud);
            medley.introduce(input, is_ud);
        }
        medley
    }

    /// Does one thing, if it can be done.
    pub fn step(&mut self, input: &mut Input<'_>) {
        let is_ud = !input.one_in(3);
        match input.below(16) {
            0..4 if is_ud => self.send_datagram(input),
            0..4 => self.post_reliably(input),
            4..8 => self.post_receive(input, is_ud),
            8..11 => self.poll(input),
            11 => self.introduce(input, is_ud),
            12 if input.any() => self.create_srq(input, is_ud),
            12 => self.create_qp(input, is_ud),
            _ => self.end_something(input, is_ud),
        };
    }

    /// The endpoint of one of the UD queue pairs.
    pub fn listener(&mut self, input: &mut Input<'_>) -> Option<Endpoint> {
        let id = *input.among(&mut self.datagrams.qps)?;
        Some(self.cq.datagram_qp(id).unwrap().endpoint().clone())
    }

    /// Every request must have ended, and every buffer come back.
    pub fn close(mut self) {
        for Family { pool, qps, srqs } in [&self.connections, &self.datagrams] {
            qps.iter().for_each(|&qp| inspect(self.book.destroy(&mut self.cq, qp)));
            srqs.iter().for_each(|&srq| inspect(self.book.destroy_srq(&mut self.cq, srq)));
            assert_eq!(pool.available(), BUFFERS);
        }
    }

    fn family(&mut self, is_ud: bool) -> &mut Family {
        if is_ud { &mut self.datagrams } else { &mut self.connections }
    }

    fn create_srq(&mut self, input: &mut Input<'_>, is_ud: bool) -> Option<()> {
        let mut options = SrqOptions::with_depth(input.pick(&[3, 1, 4]));
        options.datagrams = is_ud;
        let id = self.cq.create_srq(&self.domain, &options).ok()?;
        self.family(is_ud).srqs.push(id);
        Some(())
    }

    fn create_qp(&mut self, input: &mut Input<'_>, is_ud: bool) -> Option<()> {
        let mut options = traffic::qp_options(input);
        options.srq =
            input.among(&mut self.family(is_ud).srqs).copied().filter(|_| !input.one_in(2));
        let id = match is_ud {
            true => self.cq.create_datagram_qp(&self.domain, &options, QKEY),
            false => self.cq.create_qp(&self.domain, &options),
        };
        self.family(is_ud).qps.push(id.ok()?);
        Some(())
    }

    /// Makes a handle for a UD queue pair, or connects two that are RC.
    fn introduce(&mut self, input: &mut Input<'_>, is_ud: bool) -> Option<()> {
        let qps = &mut self.family(is_ud).qps;
        let (a, b) = (*input.among(qps)?, *qps.last()?);
        if is_ud {
            let (to, qkey) = (self.listener(input)?, input.pick(&[QKEY, QKEY, QKEY, 0]));
            self.handles.push(self.cq.datagram_qp(a).unwrap().resolve(&to, qkey).unwrap());
            return Some(());
        }
        for (here, there) in [(a, b), (b, a)] {
            let endpoint = self.cq.qp(there).unwrap().endpoint().clone();
            self.cq.qp(here).unwrap().connect(&endpoint).ok()?;
        }
        Some(())
    }

    /// A buffer of any length, with guards up to its capacity.
    fn buffer(&mut self, input: &mut Input<'_>, is_ud: bool) -> Option<(Buffer, Posted)> {
        let mut buffer = self.family(is_ud).pool.take()?;
        buffer.fill(GUARD);
        if input.one_in(4) {
            buffer.set_len(input.range(buffer.capacity()).len()).unwrap();
        }
        let (id, len, at) = (self.book.new_id(), buffer.len(), Some(buffer.as_ptr()));
        Some((buffer, Posted { id, receive: true, signaled: true, len, buffer: at }))
    }

    fn post_receive(&mut self, input: &mut Input<'_>, is_ud: bool) -> Option<()> {
        let (buffer, posted) = self.buffer(input, is_ud)?;
        if !input.any::<bool>() {
            let srq = *input.among(&mut self.family(is_ud).srqs)?;
            accepted(self.cq.srq(srq).unwrap().post_receive(posted.id, buffer), posted)?;
            self.book.enter_shared(srq, posted);
            return Some(());
        }
        let qp = *input.among(&mut self.family(is_ud).qps)?;
        let result = match is_ud {
            true => self.cq.datagram_qp(qp).unwrap().post_receive(posted.id, buffer),
            false => self.cq.qp(qp).unwrap().post_receive(posted.id, buffer),
        };
        accepted(result, posted).map(|()| self.book.enter(qp, posted))
    }

    fn post_reliably(&mut self, input: &mut Input<'_>) -> Option<()> {
        let qp = self.cq.qp(*input.among(&mut self.connections.qps)?).unwrap();
        traffic::post(input, (qp, &mut self.book), (&self.memory, None), self.memory.remote());
        Some(())
    }

    fn send_datagram(&mut self, input: &mut Input<'_>) -> Option<()> {
        let (buffer, mut posted) = self.buffer(input, true)?;
        let mut qp = self.cq.datagram_qp(*input.among(&mut self.datagrams.qps)?).unwrap();
        let (id, to) = (posted.id, input.among(&mut self.handles)?);
        posted.receive = false;
        let result = match input.below(3) {
            0 => {
                (posted.len, posted.buffer, posted.signaled) = (input.below(70), None, input.any());
                let request =
                    Request::send(&[1; 70][..posted.len]).id(id).signaled(posted.signaled);
                qp.post(request, to)
            }
            1 => qp.post(Request::send_with_immediate(buffer, 7).id(id).solicited(), to),
            _ => {
                let parts = [(); 2].map(|()| input.range(self.memory.len()));
                (posted.len, posted.buffer) = (parts[0].len() + parts[1].len(), None);
                let parts = parts.map(|range| self.memory.source(range).unwrap());
                qp.post_deferred(Request::send(&parts).id(id), to)
            }
        };
        accepted(result, posted).map(|()| self.book.enter(qp.id(), posted))
    }

    /// Whoever a datagram claims to be from, asking for the way back does no harm.
    fn poll(&mut self, input: &mut Input<'_>) -> Option<()> {
        while self.domain.device().next_event().unwrap().is_some() {}
        inspect(self.book.drain(&mut self.cq));
        let (sender, qp) = (self.book.sender.take()?, *input.among(&mut self.datagrams.qps)?);
        self.handles.push(self.cq.datagram_qp(qp).unwrap().reply_to(&sender, QKEY).ok()?);
        Some(())
    }

    fn end_something(&mut self, input: &mut Input<'_>, is_ud: bool) -> Option<()> {
        let qp = *input.among(&mut self.family(is_ud).qps)?;
        match input.below(8) {
            0..3 => inspect(self.book.reset(&mut self.cq, qp)),
            3 if is_ud => self.cq.datagram_qp(qp).unwrap().abort().unwrap(),
            3 => self.cq.qp(qp).unwrap().abort().unwrap(),
            4 => {
                self.family(is_ud).qps.retain(|&other| other != qp);
                inspect(self.book.destroy(&mut self.cq, qp));
            }
            5 => {
                let srq = *input.among(&mut self.family(is_ud).srqs)?;
                self.cq.srq(srq).unwrap().arm(input.below(4) as u32).ok()?;
            }
            _ => drop(input.take_from(&mut self.handles)),
        }
        Some(())
    }
}

/// A refusal must give the buffer back.
fn accepted(result: Result<(), Refused>, posted: Posted) -> Option<()> {
    let check = |refused: Refused| assert_eq!(refused.buffer.map(|it| it.as_ptr()), posted.buffer);
    result.map_err(check).ok()
}

/// Nothing was written past the length with which a buffer was posted.
fn inspect(buffers: Vec<Buffer>) {
    for mut buffer in buffers {
        let len = buffer.len();
        buffer.set_len(buffer.capacity()).unwrap();
        assert_guarded(&buffer[len..]);
    }
}
