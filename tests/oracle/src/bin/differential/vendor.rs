//! rdma-core's side: gives orders to `player.c`.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use bellpull_hw_specs::uverbs::{send_flag, wc_flag, wr_opcode};
use bellpull_providers::Operation;

use crate::PATIENCE;
use crate::differences::is_empty_read;
use crate::player::{Completion, Names, Player};
use crate::script::{BUFFER, Data, MEMORY, Post, Request, Segment, Setup};

pub struct Vendor {
    orders: BufWriter<UnixStream>,
    answers: BufReader<UnixStream>,
    names: Names,
}

impl Vendor {
    pub fn new(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let orders = BufWriter::with_capacity(1 << 16, socket.try_clone()?);
        Ok(Self { orders, answers: BufReader::new(socket), names: Names::default() })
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
        let Names { address, buffers_address, .. } = *other;
        let mtu_code = setup.mtu.ilog2() - 7;
        let mut numbers = vec![address, MEMORY, setup.cq_depth.into(), mtu_code.into()];
        let srq_depth = setup.srq_depth.unwrap_or(0);
        numbers.extend([srq_depth.into(), buffers_address, (srq_depth * BUFFER).into()]);
        for (it, psn) in setup.limits.iter().zip(setup.first_psns) {
            let depths = [it.send_depth, it.receive_depth];
            let widths = [it.send_segments, it.receive_segments, it.inline];
            numbers.extend(depths.into_iter().chain(widths).chain([psn]).map(u64::from));
        }
        let [a, b, key, buffers_key] = self.ask("open", &numbers)?[..] else {
            bail!("no names came back")
        };
        let (key, buffers_key) = (key as u32, buffers_key as u32);
        self.names =
            Names { qps: [a as u32, b as u32], key, address, buffers_key, buffers_address };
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
                &Post::SharedReceive { id, buffer, len } => {
                    let address = self.names.buffers_address + u64::from(buffer * BUFFER);
                    self.order(
                        "share",
                        &[id, 1, address, len.into(), self.names.buffers_key.into()],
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
        let read = |&[id, qp, status, opcode, len, flags, immediate]: &[u64; 7]| {
            let qp = self.names.qps.iter().position(|&number| u64::from(number) == qp);
            Ok(Completion {
                id,
                qp: qp.context("a completion names neither queue pair")?,
                status: status as u32,
                opcode: Some(opcode as u32),
                len: Some(len as u32),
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
