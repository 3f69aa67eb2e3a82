//! The one list of the ways in which Bellpull's drivers may differ from rdma-core 65.

use std::collections::BTreeMap;
use std::fmt;

use bellpull_hw_specs::bnxt;
use bellpull_hw_specs::mlx5::qp_flag;
use bellpull_providers::Operation;

use crate::script::Request;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Difference {
    /// Each NIC draws its own queue pair numbers, keys and addresses. Where rdma-core has its own, Bellpull
    /// must have the matching one.
    Names,
    /// Ring addresses, handles, user indices and UAR pages are each driver's own choice. The rings
    /// are read at those addresses, and the model refuses a UAR that is not the driver's.
    Choices,
    /// rdma-core leaves stale what the NIC ignores. Bellpull stores whole words where that takes
    /// fewer instructions, so it may put zeroes there, and nothing else.
    Zeroes,
    /// On a P7, a WQE that may wrap is built apart and copied in whole slots, so the padding of its
    /// inline data holds leftovers of that stage and not of the ring.
    StagedPadding,
    /// rdma-core lets an mlx5 put small payloads into the CQE, from where software copies them.
    /// Bellpull has data land where they were sent, so that polling never touches them.
    ScatterToCqe,
    /// Both tell a bnxt what they have consumed about twice a lap. Bellpull does so a little
    /// sooner, to keep room for each queue pair's terminal entry. The rest of that doorbell is
    /// compared, and so is the index whenever a queue is armed, relative to the NIC's own.
    ConsumerCadence,
    /// rdma-core keeps its handle on a P7's toggle page until the device is closed. Bellpull
    /// releases it with the completion queue, so that a long-lived process does not pile them up.
    ToggleRelease,
    /// When a bnxt reports a failure together with earlier successes, rdma-core blames the oldest
    /// request and flushes the others. Bellpull completes them and blames the one that failed, as
    /// the kernel's `bnxt_qplib_cq_process_req` does.
    Blame,
    /// rdma-core writes the caller's rkey into an empty read. Bellpull writes 0, since rxe answers
    /// such a read again after a loss only then. So rdma-core is given 0 and Bellpull the real key,
    /// and their bytes must be the same.
    EmptyReadKey,
    /// rdma-core maps the toggle page of a P7's shared receive queue, so as to arm the queue once
    /// more after the kernel has. Bellpull leaves arming to the kernel, and needs no such page.
    SrqToggle,
    /// rdma-core keeps a retransmission table behind a bnxt's UD send ring, which the kernel does
    /// not give to the NIC. Bellpull keeps none.
    DatagramTable,
    /// On a bnxt, rdma-core gets the top 8 bits of a datagram's source queue pair wrong. Bellpull
    /// reads them as the kernel's `bnxt_qplib_cq_process_res_ud` does.
    SenderNumber,
}

/// Whether [`Difference::EmptyReadKey`] applies to a request.
pub fn is_empty_read(request: &Request) -> bool {
    request.operation == Operation::Read && request.remote.len == 0
}

/// Explains why a field of a command's driver data differs.
pub fn of_field(name: &str, field: &str, theirs: u64, ours: u64) -> Option<Difference> {
    match (name, field) {
        ("mlx5_ib_create_cq", "buf_addr" | "db_addr" | "uar_page_index")
        | ("mlx5_ib_create_qp", "buf_addr" | "db_addr" | "uidx" | "bfreg_index")
        | ("mlx5_ib_create_srq", "buf_addr" | "db_addr")
        | ("bnxt_re_srq_req", "srqva" | "srq_handle")
        | ("bnxt_re_cq_req", "cq_va" | "cq_handle")
        | ("bnxt_re_qp_req", "qpsva" | "qprva" | "qp_handle") => Some(Difference::Choices),
        ("mlx5_ib_create_qp", "flags") if theirs == ours | u64::from(qp_flag::SCATTER_CQE) => {
            Some(Difference::ScatterToCqe)
        }
        _ => None,
    }
}

/// Explains why only Bellpull calls a vendor's method.
pub fn of_method(is_mlx5: bool, object: u16, method: u16) -> Option<Difference> {
    let release = (bnxt::object::GET_TOGGLE_MEM, bnxt::method::RELEASE_TOGGLE_MEM);
    (!is_mlx5 && (object, method) == release).then_some(Difference::ToggleRelease)
}

/// Explains why only rdma-core calls a vendor's method.
pub fn of_their_method(
    is_mlx5: bool,
    method: (u16, u16),
    inputs: &BTreeMap<u16, Vec<u8>>,
) -> Option<Difference> {
    let get = (bnxt::object::GET_TOGGLE_MEM, bnxt::method::GET_TOGGLE_MEM);
    let kind = inputs.get(&bnxt::attr::TOGGLE_MEM_TYPE);
    let is_for_srq = kind.is_some_and(|it| *it == bnxt::toggle_mem::SRQ_TOGGLE_MEM.to_ne_bytes());
    (!is_mlx5 && method == get && is_for_srq).then_some(Difference::SrqToggle)
}

/// How often each was met.
#[derive(Debug, Default)]
pub struct Tally(BTreeMap<Difference, u64>);

impl Tally {
    pub fn note(&mut self, difference: Difference) {
        *self.0.entry(difference).or_default() += 1;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(difference, count)| write!(f, " {difference:?} {count}"))
    }
}
