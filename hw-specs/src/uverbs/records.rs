//! What the kernel reports: GIDs, events and completions.

use zerocopy::big_endian::U32;

use crate::layout::layouts;

layouts! {
    /// One entry of a port's GID table.
    struct GidEntry = "ib_uverbs_gid_entry", 32 {
        gid: [u8; 16],
        gid_index: u32 = 16,
        port_num: u32,
        gid_type: u32,
        /// Zero if the entry has no network interface.
        netdev_ifindex: u32,
    }

    /// What a read of the asynchronous event file yields.
    struct AsyncEventDesc = "ib_uverbs_async_event_desc", 16 {
        /// The object's `user_handle`, or the port's number.
        element: u64,
        event_type: u32 = 8,
        reserved: u32,
    }

    /// What a read of a completion channel yields.
    struct CompEventDesc = "ib_uverbs_comp_event_desc", 8 {
        /// The queue's `user_handle`, despite the name.
        cq_handle: u64,
    }

    /// A completion, as software devices write it.
    struct Wc = "ib_uverbs_wc", 48 {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: U32 = 24 => "ex.imm_data",
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32 = 36,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
        port_num: u8,
        reserved: u8,
    }
}
