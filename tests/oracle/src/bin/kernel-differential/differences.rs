//! The one list of the ways in which a model may differ from Linux 6.12 on our virtual card.

use bellpull_models::Model;

/// One thing that differed.
#[derive(Clone, Copy)]
pub struct Difference<'a> {
    pub command: &'a str,
    pub change: &'a str,
    /// `FIELD: KERNEL'S vs MODEL'S`, where the field of an error number is `result`.
    pub outcome: &'a str,
}

/// It covers a difference whose command, change and outcome each hold one of these texts.
#[derive(Debug)]
pub struct Explanation {
    pub models: &'static [Model],
    commands: Texts,
    changes: Texts,
    outcomes: Texts,
    /// It covers none whose change or outcome holds one of these.
    exceptions: Texts,
}

/// Whether `text` holds one of `parts`. A number at the end of a part must be there whole.
fn holds(text: &str, parts: Texts) -> bool {
    parts.iter().any(|part| {
        let last_word = part.rsplit([' ', '+']).next().unwrap_or(part);
        let is_number = last_word.starts_with(|first: char| first.is_ascii_digit());
        let goes_on = |rest: &str| rest.starts_with(|next: char| next.is_ascii_hexdigit());
        text.match_indices(part).any(|(at, _)| !is_number || !goes_on(&text[at + part.len()..]))
    })
}

impl Explanation {
    const fn except(self, exceptions: Texts) -> Self {
        Self { exceptions, ..self }
    }

    pub fn covers(&self, Difference { command, change, outcome }: Difference<'_>) -> bool {
        holds(command, self.commands)
            && holds(change, self.changes)
            && holds(outcome, self.outcomes)
            && !holds(change, self.exceptions)
            && !holds(outcome, self.exceptions)
    }
}

type Texts = &'static [&'static str];

const fn entry(
    models: &'static [Model],
    commands: Texts,
    changes: Texts,
    outcomes: Texts,
) -> Explanation {
    Explanation { models, commands, changes, outcomes, exceptions: &[] }
}

const ALL: &[Model] = Model::ALL;
const MLX5: &[Model] = &[Model::Mlx5];
const BNXT: &[Model] = &[Model::BnxtP5, Model::BnxtP7];

const ANY: Texts = &[""];
const CONTEXT: Texts = &["get_context", "GET_CONTEXT"];
const DEVICE: Texts = &["query_device"];
const PORT: Texts = &["query_port", "QUERY_PORT"];
const NEW_QP: Texts = &["create_qp", "QP_CREATE"];
const NEW_SRQ: Texts = &["create_srq", "SRQ_CREATE"];
const PATH: Texts = &["create_ah", "RC INIT to RTR"];
/// Each of these is followed by a query of the queue pair, or is one.
const QUERIES: Texts = &["after ", "query_qp"];

/// A bnxt's query after this field was given a value that is too wide for it.
const fn high_bits(field: Texts) -> Explanation {
    entry(BNXT, &["after modify_qp"], field, field).except(&["= 0x0", "= 0x1", "= 0x2"])
}

pub const EXPLAINED: &[Explanation] = &[
    // ---- What the model lacks.

    // Queue pairs of the types UC, raw packet and XRC. Linux refuses these too, for reasons of its
    // own: the firmware lacks them, or they need an XRC domain or `CAP_NET_RAW`.
    entry(
        ALL,
        NEW_QP,
        &["qp_type = 0x3", "qp_type = 0x8", "qp_type = 0x9", "qp_type = 0xa"],
        &["EINVAL vs EOPNOTSUPP", "EPERM vs EOPNOTSUPP"],
    ),
    // A source QPN, for which `create_qp` asks `CAP_NET_RAW`.
    entry(ALL, &["ex_create_qp"], &["create_flags bit 10"], &["EPERM vs EOPNOTSUPP"]),
    // SRQs for XRC and tag matching. The method's handler misses the CQ that they need.
    entry(ALL, &["SRQ_CREATE"], &["srq_type = 0x1", "srq_type = 0x2"], &["ENOENT vs EOPNOTSUPP"]),
    // RoCE v1. Linux leaves it to the firmware, which an mlx5's address handle never reaches.
    entry(ALL, PATH, &["sgid_index = GidV1"], &["vs EOPNOTSUPP"]),
    // Multicast, and a routing table: `ib_resolve_eth_dmac` works out a group's MAC address, and
    // takes 0.0.0.0 to the loopback interface, which is not the GID's.
    entry(ALL, PATH, &["dgid ="], &["ok vs ENETUNREACH", "ENODEV vs ENETUNREACH"]),
    // Memory windows, fast registration, XRC and the like, which both drivers advertise.
    entry(MLX5, DEVICE, ANY, &["flags: 0x24301c20 vs 0x1c00", "flags_ex: 0x24301c20 vs 0x1c00"]),
    entry(BNXT, DEVICE, ANY, &["flags: 0x1225d81 vs 0x1c80", "flags_ex: 0x1225d81 vs 0x1c80"]),
    // Multicast, on-demand paging, RSS, work queues and CQ moderation. `rss_caps` is all that
    // follows the flags.
    entry(MLX5, DEVICE, ANY, &["max_mcast_grp", "odp_caps", "rss_caps"]),
    entry(MLX5, &["reg_mr"], &["access_flags bit 6"], &["ok vs EOPNOTSUPP"]),
    // Offloads, of which `mlx5_ib_query_device` describes as many as there is room for.
    entry(MLX5, &["ex_query_device"], &["udata response is long"], &["udata"]),
    // The clock's pages, the updating of a key's tag, and raw Ethernet's inline headers.
    entry(
        MLX5,
        CONTEXT,
        ANY,
        &["udata.comp_mask: 0x21 vs 0x0", "udata.clock_info_versions", "udata.eth_min_inline"],
    ),
    entry(MLX5, &["mmap page 0x500", "mmap page 0x700"], ANY, &["ok vs EINVAL", "EPERM vs EINVAL"]),
    // The static UARs of libraries that are older than Linux 5.7.
    entry(
        MLX5,
        CONTEXT,
        &["lib_caps bit 1", "udata request is short by half"],
        &["ok vs EOPNOTSUPP"],
    ),
    // DEVX and WQE signatures, which the virtual card lacks too.
    entry(
        MLX5,
        &["get_context", "create_qp", "create_srq"],
        &["udata.flags bit 0"],
        &["EINVAL vs EOPNOTSUPP"],
    ),
    // The state SQD, which the virtual card lacks too.
    entry(BNXT, &["RTS to SQD"], ANY, &["EIO vs EOPNOTSUPP"]),
    // ---- Where the model is stricter, since Linux lets a library's mistake pass.

    // `ib_copy_from_udata` and `ib_copy_to_udata` heed no length, so a driver that does not check it
    // goes beyond the buffer. The model refuses, or stays within it.
    entry(MLX5, &["alloc_pd"], &["udata response is short"], &["ok vs EFAULT"]),
    entry(BNXT, NEW_QP, &["udata response is short"], &["ok vs EFAULT"]),
    entry(BNXT, NEW_SRQ, &["udata response is short"], &["udata.comp_mask"]),
    entry(
        BNXT,
        &["_cq", "CQ_CREATE", "create_srq", "SRQ_CREATE"],
        &["udata request is short"],
        &["ok vs EFAULT"],
    ),
    // `bnxt_re` gives the NIC the pages of a ring, and drops its offset in the first.
    entry(BNXT, &["create_", "resize_cq"], &["va = Rings+"], &["ok vs EINVAL"])
        .except(&["Rings+4096"]),
    // Its method `ALLOC_PAGE` offers the pages for pacing even where they do not exist.
    entry(BNXT, &["ALLOC_PAGE"], &["type = 0x1", "type = 0x2"], &["ok vs EOPNOTSUPP"]),
    // `set_rq_size` checks a receive ring only for overflow. The firmware gets the low bits of its
    // logarithms, and only after it is pinned.
    entry(
        MLX5,
        &["create_qp"],
        &["udata.rq_wqe_count", "udata.rq_wqe_shift"],
        &["EFAULT vs EINVAL", "ok vs EINVAL"],
    )
    .except(&["count = 0x1", "count = 0x2", "shift = 0x4", "shift = 0x9"]),
    // `resize_user` pins for any size of CQE, and the firmware is told 128 for each but 64.
    entry(MLX5, &["resize_cq"], &["udata.cqe_size"], &["EFAULT vs EINVAL", "ok vs EINVAL"])
        .except(&["= 0x80"]),
    // ---- Which of two faults is found, or who finds it.

    // The model checks all buffers first, so that it never has an object to undo. Linux finds a bad
    // one when it gets to it, and `check_ucmd_data` takes one that it cannot read for one with
    // unknown fields.
    entry(
        ALL,
        &["REG_DMABUF_MR", "ALLOC_PAGE", "poll_cq", "GET_TOGGLE_MEM"],
        &["dangles"],
        &["EINVAL vs EFAULT", "EOPNOTSUPP vs EFAULT"],
    ),
    entry(MLX5, NEW_QP, &["udata request dangles"], &["EINVAL vs EFAULT"]),
    // `uverbs_process_attr` looks a handle up as it meets it, and the model after all attributes.
    entry(BNXT, &["DESTROY_PAGE"], &["comes twice", "unknown mandatory"], &["ENOENT vs"]),
    // Without `IB_QP_STATE`, `bnxt_re_modify_qp` leaves the mask to the firmware.
    entry(BNXT, &["modify_qp"], &["attr_mask bit 0"], &["EIO vs EINVAL"]),
    // ---- What the model keeps otherwise, and no library reads.

    // A model's LID is its UDP port, on Ethernet too.
    entry(ALL, PORT, ANY, &["lid: 0x0 vs"]).except(&["sm_lid"]),
    // The kernel remembers a count that is no power of two. The model reports what the NIC uses.
    entry(MLX5, &["after create_qp"], &["udata.rq_wqe_count"], &["max_recv_wr"]),
    // `bnxt_re_query_qp` takes the GID's index from its own record, which a reset does not clear.
    entry(BNXT, &["to RESET"], ANY, &["dest.sgid_index: Gid vs 0x0"]),
    // `ib_uverbs_poll_cq` alone does not clear the rest of its response.
    entry(BNXT, &["poll_cq"], &["response is long"], &["response's tail"]),
    // `bnxt_re_alloc_pd` gives each domain an offset of its own for the one doorbell page, and takes
    // it back with the domain. The model has one offset for all.
    entry(BNXT, &["mmap a PD's doorbells once released"], ANY, &["EINVAL vs ok"]),
    // ---- What Linux passes on from the firmware, where that of the virtual card is not the model's.

    // How many interrupts and objects the card has, and its revision.
    entry(ALL, CONTEXT, ANY, &["num_comp_vectors"]),
    entry(MLX5, DEVICE, ANY, &["max_cq:", "max_mr:", "max_pd:", "max_srq:"]),
    entry(BNXT, DEVICE, ANY, &["max_cq:", "max_qp:", "max_srq:", "hw_ver"]),
    entry(
        BNXT,
        CONTEXT,
        ANY,
        &["udata.max_qp", "chip_id0: 0x1750 vs 0x1011750", "chip_id0: 0x1760 vs 0x1011760"],
    ),
    entry(BNXT, PORT, ANY, &["gid_tbl_len"]),
    // Until a read depth is set the firmware has no slots for it, which Linux turns into -1.
    entry(BNXT, QUERIES, ANY, &["rd_atomic: 0xff vs 0x0"]),
    // The firmware gives back the flow label, and bits that the silicon ignores. The model gives back
    // what is in effect.
    entry(BNXT, &["after modify_qp"], &["flow_label"], &["flow_label"]),
    high_bits(&["dest_qp_num"]),
    high_bits(&["min_rnr_timer"]),
    high_bits(&["retry_cnt"]),
    high_bits(&["rnr_retry"]),
    high_bits(&["timeout"]),
    // The firmware refuses a zero-based registration. The model ignores that flag, as `mlx5_ib` does.
    entry(BNXT, &["reg_mr"], &["access_flags bit 5"], &["EIO vs ok"]),
];

/// Whether a command is not sent, because it would harm the kernel.
pub fn is_left_out(model: Model, command: &str, change: &str) -> bool {
    let is_p7 = model == Model::BnxtP7;
    match (command, change) {
        // `alloc_cacheable_mr` warns if the IOVA range wraps around.
        ("reg_mr", "hca_va = 0xfffffffffffff000") => model == Model::Mlx5,
        // The method's handler follows the error pointer that it gets in place of a context.
        ("NOTIFY_DRV", "with no context") => true,
        // If `bnxt_re_create_cq` or `bnxt_re_create_srq` cannot write its response, the queue is freed
        // but stays in the hash table of those that have toggle pages.
        ("create_cq" | "ex_create_cq" | "CQ_CREATE", "udata response dangles") => is_p7,
        ("create_srq" | "SRQ_CREATE", "udata response dangles" | "udata response is missing") => {
            is_p7
        }
        _ => false,
    }
}
