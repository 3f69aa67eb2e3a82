//! A command's input, what many commands have in it, and how one fails.

use std::fmt::Display;

use bellpull_hw_specs::mlx5::ifc::{Field, mbox_in, mbox_out, op, status, wq};

use crate::mlx5::Record;
use crate::mlx5::umr::{self, LOG_PAGE};
use crate::nic::{Cause, Dma, GuestMemory, PageList, Refused};

pub(super) type Outcome<T = ()> = Result<T, Failure>;

/// A command that has changed nothing.
#[derive(Debug)]
pub(super) struct Failure {
    status: u8,
    reason: String,
}

impl Failure {
    pub(super) fn new(status: u8, reason: impl Display) -> Self {
        Self { status, reason: reason.to_string() }
    }

    pub(super) fn bad_parameter(reason: impl Display) -> Self {
        Self::new(status::BAD_PARAM_ERR, reason)
    }

    pub(super) fn injected() -> Self {
        Self::new(status::LIM_ERR, "it was chosen to fail")
    }
}

impl From<Refused> for Failure {
    fn from(Refused { cause, reason }: Refused) -> Self {
        let status = match cause {
            Cause::BadParameter | Cause::Unsupported | Cause::Unreachable => status::BAD_PARAM_ERR,
            Cause::NoSuchObject => status::BAD_RES_ERR,
            Cause::WrongState => status::BAD_RES_STATE_ERR,
            Cause::Exhausted => status::LIM_ERR,
            Cause::Busy => status::RES_BUSY,
            Cause::QueueFull => status::BAD_SIZE_OUTS_CQES_ERR,
        };
        Self { status, reason }
    }
}

pub(super) fn require(condition: bool, status: u8, reason: impl Display) -> Outcome {
    if condition { Ok(()) } else { Err(Failure::new(status, reason)) }
}

/// Requires something of a parameter.
pub(super) fn check(condition: bool, reason: impl Display) -> Outcome {
    require(condition, status::BAD_PARAM_ERR, reason)
}

/// Sets several fields of a struct.
pub(super) fn fill(to: &mut [u8], fields: &[(Field, u32)]) {
    fields.iter().for_each(|&(field, value)| field.set(to, value));
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Command<'a> {
    pub(super) opcode: u32,
    pub(super) modifier: u32,
    /// The object that it names, if it is one of the many commands that name one here.
    pub(super) number: u32,
    pub(super) input: &'a [u8],
}

impl<'a> Command<'a> {
    pub(super) fn new(input: &'a [u8]) -> Self {
        let [opcode, modifier, number] =
            [mbox_in::OPCODE, mbox_in::OP_MOD, mbox_in::NUMBER].map(|field| field.get(input));
        Self { opcode, modifier, number, input }
    }

    /// The input, which must be at least the `size` of its struct.
    pub(super) fn body(self, size: usize) -> Outcome<&'a [u8]> {
        let reason = format_args!("it has {} bytes of the {size} that it needs", self.input.len());
        require(self.input.len() >= size, status::BAD_INP_LEN_ERR, reason).map(|()| self.input)
    }

    pub(super) fn unknown(self) -> Failure {
        let Self { opcode, modifier, .. } = self;
        let reason =
            format_args!("the firmware has no opcode {opcode:#x} with modifier {modifier}");
        Failure::new(status::BAD_OP_ERR, reason)
    }

    /// Runs it, and puts how that went in the output and in the log.
    pub(super) fn answer(self, output: &mut [u8], run: impl FnOnce(Self, &mut [u8]) -> Outcome) {
        let name = op::ALL.iter().find(|it| it.0 == self.opcode).map_or("a command", |it| it.1);
        match run(self, output) {
            Ok(()) => crate::log!(TRACE, self.modifier, self.number, "{name} is done"),
            Err(Failure { status, reason }) => {
                crate::log!(WARN, "{name} is refused with status {status:#x}: {reason}");
                output.fill(0);
                mbox_out::STATUS.set(output, status);
            }
        }
    }
}

/// Where a command says that a ring is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer<'a> {
    pub(super) list: &'a [u8],
    /// Counted from 4 KiB.
    pub(super) log_page_size: u32,
    /// Where the ring starts in the first page, in 64ths of it.
    pub(super) page_offset: u32,
}

impl<'a> Buffer<'a> {
    pub(super) fn of_wq(context: &'a [u8]) -> Self {
        Self {
            list: wq::PAS.of(context),
            log_page_size: wq::LOG_WQ_PG_SZ.get(context),
            page_offset: wq::PAGE_OFFSET.get(context),
        }
    }

    /// Its first `len` bytes. It keeps no more of the list than those need.
    pub(super) fn ring(self, memory: &GuestMemory, len: usize) -> Outcome<Dma> {
        let log = LOG_PAGE + self.log_page_size;
        let start = u64::from(self.page_offset) << (log - 6);
        let needed = (start + len as u64).div_ceil(1 << log) as usize;
        let pages = PageList::new(log, umr::pages(self.list).take(needed).collect())?;
        Ok(Dma::paged(memory, pages, start, len)?)
    }
}

/// The doorbell record at a bus address.
pub(super) fn record(memory: &GuestMemory, address: u64) -> Outcome<Record> {
    check(address.is_multiple_of(8), "the doorbell record is not aligned to 8 bytes")?;
    Ok(Record(Dma::contiguous(memory, address, 8)))
}
