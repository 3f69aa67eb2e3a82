//! rdma-core's side: gives orders to `player.c`.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use bellpull_hw_specs::roce::Grh;
use bellpull_hw_specs::uverbs::{send_flag, wc_flag, wc_opcode, wr_opcode};
use bellpull_providers::Operation;

use crate::PATIENCE;
use crate::differences::is_empty_read;
use crate::player::{Completion, Names, Player};
use crate::script::{Data, MEMORY, Post, Request, Segment, Setup};

pub struct Vendor {
    orders: BufWriter<UnixStream>,
    answers: BufReader<UnixStream>,
    names: Names,
    /// What a receive needs ahead of its message.
    grh: u64,
}

impl Vendor {
    pub fn new(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let orders = BufWriter::with_capacity(1 << 16, socket.try_clone()?);
        Ok(Self { orders, answers: BufReader::new(socket), names: Names::default(), grh: 0 })
    }

    pub fn pid(&mut self) -> Result<i32> {
        let [pid] = self.ask("pid", &[])?[..] else { bail!("the player has no process id") };
        Ok(pid as i32)
    }

    fn order(&mut self, word: &str, numbers: &[u64]) -> Result<()> {
        write!(self.orders, "{word} ")?;
        Ok(numbers.iter().try_for_each(|number| write!(self.orders, "{number:x} "))?)
    }

    fn ask(&mut self, word: &str, numbers: &[u64]) -> Result<Vec<u64>> {
        self.order(word, numbers).and_then(|()| self.answer())
    }

    /// Waits until all orders have been obeyed.
    fn answer(&mut self) -> Result<Vec<u64>> {
        self.order("answer", &[])?;
        self.orders.flush()?;
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "the player has ended");
        line.split_whitespace().map(|word| Ok(u64::from_str_radix(word, 16)?)).collect()
    }

    fn spell_segments(&self, segments: &[Segment], numbers: &mut Vec<u64>) {
        numbers.push(segments.len() as u64);
        for segment in segments {
            let (address, key) = self.names.locate(segment);
            numbers.extend([address, segment.len.into(), key.into()]);
        }
    }

    fn spell_request(&self, request: &Request, numbers: &mut Vec<u64>) {
        let (opcode, operands) = match request.operation {
            Operation::Write => (wr_opcode::RDMA_WRITE, None),
            Operation::WriteWithImmediate => (wr_opcode::RDMA_WRITE_WITH_IMM, None),
            Operation::Send => (wr_opcode::SEND, None),
            Operation::SendWithImmediate => (wr_opcode::SEND_WITH_IMM, None),
            Operation::Read => (wr_opcode::RDMA_READ, None),
            Operation::FetchAdd => (wr_opcode::ATOMIC_FETCH_AND_ADD, Some([request.operand, 0])),
            _ => (wr_opcode::ATOMIC_CMP_AND_SWP, Some([request.compare, request.operand])),
        };
        let flag = |set: bool, bit: u32| if set { bit } else { 0 };
        let flags = flag(request.signaled, send_flag::SIGNALED)
            | flag(request.fenced, send_flag::FENCE)
            | flag(request.solicited, send_flag::SOLICITED)
            | flag(matches!(request.data, Data::Inline { .. }), send_flag::INLINE);
        let (address, key) = self.names.locate(&request.remote);
        let key = if is_empty_read(request) { 0 } else { key };
        let immediate = request.immediate.into();
        numbers.extend([request.id, opcode.into(), flags.into(), immediate, address, key.into()]);
        numbers.extend(operands.into_iter().flatten());
        match &request.data {
            &Data::Inline { len, first } => numbers.extend([u64::from(len), first.into()]),
            Data::Segments(segments) => self.spell_segments(segments, numbers),
        }
    }
}

impl Player for Vendor {
    fn open(&mut self, setup: &Setup, other: &Names) -> Result<Names> {
        let Names { address, buffers_address, buffers_stride, .. } = *other;
        let mtu_code = setup.mtu.ilog2() - 7;
        let mut numbers = vec![address, MEMORY, setup.cq_depth.into(), mtu_code.into()];
        let first_page = buffers_address & !0xfff;
        let len = other.buffer(setup.buffers) - first_page;
        numbers.extend([setup.srq_depth.unwrap_or(0).into(), first_page, len]);
        let it = setup.datagrams.unwrap_or_default();
        numbers.extend([
            u64::from(setup.datagrams.is_some()),
            it.qkeys[0].into(),
            it.qkeys[1].into(),
        ]);
        numbers.extend([
            u64::from(it.service_level),
            it.traffic_class.into(),
            it.flow_label.into(),
        ]);
        self.grh = setup.datagrams.map_or(0, |_| size_of::<Grh>() as u64);
        for (it, psn) in setup.limits.iter().zip(setup.first_psns) {
            let depths = [it.send_depth, it.receive_depth];
            let widths = [it.send_segments, it.receive_segments, it.inline];
            numbers.extend(depths.into_iter().chain(widths).chain([psn]).map(u64::from));
        }
        let [a, b, key, buffers_key, host] = self.ask("open", &numbers)?[..] else {
            bail!("no names came back")
        };
        let (key, buffers_key) = (key as u32, buffers_key as u32);
        self.names = Names {
            qps: [a as u32, b as u32],
            key,
            address,
            buffers_key,
            buffers_address,
            buffers_stride,
            host: host as u16,
        };
        Ok(self.names)
    }

    fn post(&mut self, posts: &[Post]) -> Result<()> {
        for post in posts {
            match post {
                Post::Send { qp, batch } => {
                    let mut numbers = vec![*qp as u64, batch.len() as u64];
                    batch.iter().for_each(|request| self.spell_request(request, &mut numbers));
                    self.order("send", &numbers)?;
                }
                &Post::BufferReceive { qp, id, buffer, len } => {
                    let (address, len) =
                        (self.names.buffer(buffer) - self.grh, u64::from(len) + self.grh);
                    self.order(
                        "receive",
                        &[qp as u64, id, 1, address, len, self.names.buffers_key.into()],
                    )?;
                }
                Post::Receive { qp, id, segments } => {
                    let mut numbers = vec![*qp as u64, *id];
                    self.spell_segments(segments, &mut numbers);
                    self.order("receive", &numbers)?;
                }
            }
        }
        self.answer().map(drop)
    }

    fn arm(&mut self, solicited_only: bool) -> Result<bool> {
        Ok(self.ask("arm", &[solicited_only.into()])? == [1])
    }

    fn poll(&mut self) -> Result<Vec<Completion>> {
        let numbers = self.ask("poll", &[])?;
        let read = |&[id, qp, status, opcode, len, flags, immediate, sender]: &[u64; 8]| {
            let qp = self.names.qps.iter().position(|&number| u64::from(number) == qp);
            let is_datagram = self.grh > 0 && opcode == wc_opcode::RECV.into();
            Ok(Completion {
                id,
                qp: qp.context("a completion names neither queue pair")?,
                status: status as u32,
                opcode: Some(opcode as u32),
                len: Some((len - if is_datagram { self.grh } else { 0 }) as u32),
                sender: is_datagram.then_some(sender as u32),
                immediate: (flags as u32 & wc_flag::WITH_IMM != 0).then_some(immediate as u32),
            })
        };
        numbers.as_chunks().0.iter().map(read).collect()
    }

    fn abort(&mut self) -> Result<()> {
        self.ask("abort", &[]).map(drop)
    }

    fn close(&mut self) -> Result<()> {
        self.ask("close", &[]).map(drop)
    }
}
