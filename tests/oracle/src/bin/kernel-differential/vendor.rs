//! Each vendor's part of the commands, and its own methods, as its libraries fill them in.

use bellpull_hw_specs::uverbs::driver_id;
use bellpull_hw_specs::{bnxt, mlx5};
use bellpull_models::Model;

use crate::fields::Name::*;
use crate::fields::{Fields, Name};
use crate::message::{Message, Udata};

#[derive(Clone, Copy)]
pub struct Vendor(pub Model);

impl Vendor {
    pub fn is_mlx5(self) -> bool {
        self.0 == Model::Mlx5
    }

    pub fn has_toggle_pages(self) -> bool {
        self.0 == Model::BnxtP7
    }

    pub fn driver_id(self) -> u32 {
        if self.is_mlx5() { driver_id::MLX5 } else { driver_id::BNXT_RE }
    }

    pub fn context(self) -> Udata {
        if self.is_mlx5() {
            let request = Fields::of("mlx5_ib_alloc_ucontext_req_v2")
                .set("total_num_bfregs", 16)
                .set("num_low_latency_bfregs", 4)
                .set("max_cqe_version", 1)
                .set("lib_caps", mlx5::lib_cap::UAR_4K | mlx5::lib_cap::DYN_UAR);
            return (request, Fields::of("mlx5_ib_alloc_ucontext_resp"));
        }
        let asked = bnxt::uctx_support::POW2_SUPPORT | bnxt::uctx_support::VAR_WQE_SUPPORT;
        (
            Fields::of("bnxt_re_uctx_req").set("comp_mask", asked),
            Fields::of("bnxt_re_uctx_resp").set("dev_id", Other),
        )
    }

    pub fn query_device(self) -> Udata {
        self.only_mlx5(&[], &[("comp_mask", 4), ("response_length", 4)])
    }

    pub fn pd(self) -> Udata {
        let response = match self.is_mlx5() {
            true => Fields::of("mlx5_ib_alloc_pd_resp").set("pdn", Number),
            false => Fields::of("bnxt_re_pd_resp")
                .set("pdid", Number)
                .set("dpi", Other)
                .set("dbr", Offset),
        };
        (Fields::default(), response)
    }

    pub fn cq(self) -> Udata {
        if self.is_mlx5() {
            let request = mlx5_rings("mlx5_ib_create_cq")
                .set("cqe_size", 64)
                .set("flags", mlx5::cq_flag::UAR_PAGE_INDEX)
                .set("uar_page_index", Uar);
            return (request, Fields::of("mlx5_ib_create_cq_resp").set("cqn", Number));
        }
        (
            Fields::of("bnxt_re_cq_req").set("cq_va", Rings),
            Fields::of("bnxt_re_cq_resp").set("cqid", Number),
        )
    }

    pub fn resize_cq(self) -> Udata {
        let request = match self.is_mlx5() {
            true => Fields::of("mlx5_ib_resize_cq").set("buf_addr", Rings).set("cqe_size", 64),
            false => Fields::of("bnxt_re_resize_cq_req").set("cq_va", Rings),
        };
        (request, Fields::default())
    }

    pub fn srq(self) -> Udata {
        if self.is_mlx5() {
            let response = Fields::of("mlx5_ib_create_srq_resp").set("srqn", Number);
            return (mlx5_rings("mlx5_ib_create_srq"), response);
        }
        (
            Fields::of("bnxt_re_srq_req").set("srqva", Rings),
            Fields::of("bnxt_re_srq_resp").set("srqid", Number),
        )
    }

    pub fn qp(self, has_srq: bool) -> Udata {
        if self.is_mlx5() {
            let request = mlx5_rings("mlx5_ib_create_qp")
                .set("sq_wqe_count", 16)
                .set("rq_wqe_count", if has_srq { 0 } else { 8 })
                .set("rq_wqe_shift", if has_srq { 0 } else { 5 })
                .set("flags", mlx5::qp_flag::UAR_PAGE_INDEX)
                .set("uidx", 5)
                .set("bfreg_index", Uar);
            return (request, Fields::of("mlx5_ib_create_qp_resp"));
        }
        let request = Fields::of("bnxt_re_qp_req").set("qpsva", Rings).set("qprva", Rings);
        (request.set("sq_slots", 256), Fields::of("bnxt_re_qp_resp").set("qpid", Number))
    }

    /// Only libmlx5 sends any, with the extended command.
    pub fn modify_qp(self) -> Udata {
        self.only_mlx5(
            &[
                ("comp_mask", 4),
                ("max_burst_sz", 4),
                ("typical_pkt_sz", 2),
                ("reserved", 2),
                ("ece_options", 4),
            ],
            &[("response_length", 4), ("dctn", 4), ("ece_options", 4), ("reserved", 4)],
        )
    }

    pub fn ah(self) -> Udata {
        let response = || Fields::of("mlx5_ib_create_ah_resp").set("dmac", Other);
        (Fields::default(), self.is_mlx5().then(response).unwrap_or_default())
    }

    /// For structs that hw-specs lacks, since our providers never send them.
    fn only_mlx5(self, request: &[(&str, usize)], response: &[(&str, usize)]) -> Udata {
        if self.is_mlx5() {
            (Fields::new(request), Fields::new(response))
        } else {
            Udata::default()
        }
    }
}

fn mlx5_rings(tag: &str) -> Fields {
    Fields::of(tag).set("buf_addr", Rings).set("db_addr", Record)
}

pub fn alloc_uar() -> Message {
    use mlx5::attr::*;
    Message::method(mlx5::object::UAR, mlx5::method::UAR_OBJ_ALLOC)
        .creating(UAR_OBJ_ALLOC_HANDLE, New)
        .constant(UAR_OBJ_ALLOC_TYPE, "type", mlx5::uar_type::NC)
        .naming(UAR_OBJ_ALLOC_MMAP_OFFSET, "mmap_offset", 8, Offset)
        .output(UAR_OBJ_ALLOC_MMAP_LENGTH, "mmap_length", 4)
        .naming(UAR_OBJ_ALLOC_PAGE_ID, "page_id", 4, Number)
}

pub fn destroy_uar(handle: Name) -> Message {
    let message = Message::method(mlx5::object::UAR, mlx5::method::UAR_OBJ_DESTROY);
    message.object(mlx5::attr::UAR_OBJ_DESTROY_HANDLE, "handle", handle)
}

pub fn alloc_page() -> Message {
    use bnxt::attr::*;
    Message::method(bnxt::object::ALLOC_PAGE, bnxt::method::ALLOC_PAGE)
        .creating(ALLOC_PAGE_HANDLE, New)
        .constant(ALLOC_PAGE_TYPE, "type", bnxt::page_type::WC_PAGE)
        .naming(ALLOC_PAGE_MMAP_OFFSET, "mmap_offset", 8, Offset)
        .output(ALLOC_PAGE_MMAP_LENGTH, "mmap_length", 4)
        .output(ALLOC_PAGE_DPI, "dpi", 4)
}

pub fn destroy_page(handle: Name) -> Message {
    let message = Message::method(bnxt::object::ALLOC_PAGE, bnxt::method::DESTROY_PAGE);
    message.object(bnxt::attr::DESTROY_PAGE_HANDLE, "handle", handle)
}

/// `queue` is [`Cqn`] or [`Srqn`].
pub fn get_toggle(queue: Name) -> Message {
    use bnxt::attr::*;
    use bnxt::toggle_mem::{CQ_TOGGLE_MEM, SRQ_TOGGLE_MEM};
    let kind = if queue == Cqn { CQ_TOGGLE_MEM } else { SRQ_TOGGLE_MEM };
    Message::method(bnxt::object::GET_TOGGLE_MEM, bnxt::method::GET_TOGGLE_MEM)
        .creating(TOGGLE_MEM_HANDLE, New)
        .constant(TOGGLE_MEM_TYPE, "toggle_type", kind)
        .input(TOGGLE_MEM_RES_ID, "res_id", queue)
        .naming(TOGGLE_MEM_MMAP_PAGE, "mmap_page", 8, Offset)
        .output(TOGGLE_MEM_MMAP_OFFSET, "mmap_offset", 4)
        .output(TOGGLE_MEM_MMAP_LENGTH, "mmap_length", 4)
}

pub fn release_toggle(handle: Name) -> Message {
    let message = Message::method(bnxt::object::GET_TOGGLE_MEM, bnxt::method::RELEASE_TOGGLE_MEM);
    message.object(bnxt::attr::RELEASE_TOGGLE_MEM_HANDLE, "handle", handle)
}

pub fn notify_driver() -> Message {
    Message::method(bnxt::object::NOTIFY_DRV, bnxt::method::NOTIFY_DRV)
}
