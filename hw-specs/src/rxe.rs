//! Soft-RoCE's mapped queues, from `rdma/rdma_user_rxe.h`, in host byte order.
//!
//! A completion queue's entries are [`crate::uverbs::Wc`].

use zerocopy::big_endian::U32;

use crate::layout::layouts;

/// The least `wqe_size` that `POST_SEND` accepts: the size of `struct ib_uverbs_send_wr`.
pub const POST_SEND_WQE_SIZE: u32 = 56;

layouts! {
    /// Opens every mapped queue. The entries follow.
    struct QueueBuf = "rxe_queue_buf", 384 {
        log2_elem_size: u32,
        index_mask: u32 = 4,
        pad_1: [u32; 30],
        producer_index: u32 = 128,
        pad_2: [u32; 31],
        consumer_index: u32 = 256,
        pad_3: [u32; 31],
    }

    /// Where to map a queue.
    struct Mminfo = "mminfo", 16 {
        offset: u64,
        size: u32,
        pad: u32,
    }

    /// Comes back from `CREATE_CQ`.
    struct CreateCqResp = "rxe_create_cq_resp", 16 {
        mi: Mminfo,
    }

    /// Comes back from `CREATE_QP`.
    struct CreateQpResp = "rxe_create_qp_resp", 32 {
        rq_mi: Mminfo,
        sq_mi: Mminfo = 16,
    }

    /// Comes back from `CREATE_AH`. Before Linux 5.16 it stays zero.
    struct CreateAhResp = "rxe_create_ah_resp", 8 {
        ah_num: u32,
        reserved: u32,
    }

    /// Comes back from `CREATE_SRQ`.
    struct CreateSrqResp = "rxe_create_srq_resp", 24 {
        mi: Mminfo,
        srq_num: u32 = 16,
        reserved: u32,
    }

    /// Goes with `MODIFY_SRQ`.
    struct ModifySrqCmd = "rxe_modify_srq_cmd", 8 {
        /// Where a resize reports the new ring.
        mmap_info_addr: u64,
    }

    /// A piece of local memory.
    struct Sge = "rxe_sge", 16 {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    /// Ends an entry's header. Its [`Sge`]s or inline data follow.
    struct DmaInfo = "rxe_dma_info", 24 {
        length: u32,
        /// Starts equal to `length`.
        resid: u32,
        cur_sge: u32,
        num_sge: u32 = 12,
        sge_offset: u32,
        reserved: u32,
    }

    /// A send request, with the RC members of its union laid over each other.
    struct SendWr = "rxe_send_wr", 144 {
        wr_id: u64,
        reserved: u32,
        opcode: u32 = 12,
        send_flags: u32,
        imm_data: U32 = 20 => "ex.imm_data",
        remote_addr: u64 = 24 => "wr.atomic.remote_addr",
        /// For a write or a read, `wr.rdma.rkey` is the first four bytes of this field.
        compare_add: u64 = 32 => "wr.atomic.compare_add",
        swap: u64 = 40 => "wr.atomic.swap",
        /// The key of an atomic only.
        atomic_rkey: u32 = 48 => "wr.atomic.rkey",
        /// The rest of the union, which only a datagram for a kernel before Linux 5.16 uses.
        unused: [u32; 23] => "wr.atomic.reserved",
    }

    /// The header of a send queue entry. The kernel uses most of it as scratch space.
    struct SendWqe = "rxe_send_wqe", 208 {
        wr: SendWr,
        status: u32 = 144,
        state: u32,
        iova: u64 = 152,
        mask: u32,
        first_psn: u32,
        last_psn: u32,
        ack_length: u32,
        ssn: u32,
        has_rd_atomic: u32,
        dma: DmaInfo = 184,
    }

    /// The header of a receive queue entry.
    struct RecvWqe = "rxe_recv_wqe", 40 {
        wr_id: u64,
        reserved: u32,
        padding: u32,
        dma: DmaInfo = 16,
    }
}

impl SendWr {
    /// Sets `wr.rdma.rkey`, the key of a write or a read.
    #[inline]
    pub fn set_rdma_rkey(&mut self, rkey: u32) {
        self.compare_add = zerocopy::transmute!([rkey, 0]);
    }

    /// Sets `wr.ud`: `remote_qpn`, `remote_qkey`, a `pkey_index` of 0, and `ah_num`.
    #[inline]
    pub fn set_ud(&mut self, remote_qpn: u32, remote_qkey: u32, ah_num: u32) {
        self.remote_addr = zerocopy::transmute!([remote_qpn, remote_qkey]);
        self.compare_add = zerocopy::transmute!([0, ah_num]);
    }
}
