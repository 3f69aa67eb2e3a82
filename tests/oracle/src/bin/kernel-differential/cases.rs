//! The commands that are tried, each with what must come before it and what follows it.

use bellpull_hw_specs::uverbs::cmd;
use bellpull_hw_specs::uverbs::qp_type::{RC, UD};

use crate::commands::*;
use crate::fields::Name::*;
use crate::fields::{Fields, Name};
use crate::message::Message;
use crate::vendor::{self, Vendor};

/// How far a command is changed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breadth {
    /// Not at all.
    Alone,
    /// In each field that varies.
    Fields,
    /// Also in each attribute as a whole, and in when it is sent.
    Attributes,
    /// Also in its header.
    Header,
}

pub struct Case {
    pub name: String,
    pub command: Message,
    pub breadth: Breadth,
    /// Whether the kernel must accept it as it is. If it did not, the changes would show little.
    pub is_good: bool,
    /// Whether it goes to a node that has just been opened, and not to the fixture.
    pub opens: bool,
    /// Makes the [`Subject`], anew for each change.
    pub before: Vec<Message>,
    /// Follows if the command succeeds, and is compared too.
    pub then: Vec<Message>,
    /// Destroys the subject, if it is still there.
    pub after: Option<Message>,
}

impl Case {
    pub fn new(name: impl Into<String>, command: Message) -> Self {
        let (before, then, after) = Default::default();
        let (name, breadth) = (name.into(), Breadth::Attributes);
        Self { name, command, breadth, is_good: true, opens: false, before, then, after }
    }

    /// Its subject is of this kind, and is made by `creation`.
    pub fn on(self, kind: Name, creation: Message) -> Self {
        let before = vec![creation.defining(New, Subject)];
        Self { before, after: Some(destroy(kind, Subject)), ..self }
    }

    pub fn then(self, then: impl Into<Vec<Message>>) -> Self {
        Self { then: then.into(), ..self }
    }

    /// It creates an object of this kind, which is then queried and destroyed.
    pub fn creates(self, kind: Name) -> Self {
        match kind {
            Qp => self.then([query_qp(New), destroy(kind, New)]),
            Srq => self.then([query_srq(New), destroy(kind, New)]),
            _ => self.then([destroy(kind, New)]),
        }
    }

    /// Changes only the fields whose names start with one of these.
    pub fn varying(self, names: &[&str]) -> Self {
        Self { command: self.command.varying(names), breadth: Breadth::Fields, ..self }
    }

    pub fn bad(self) -> Self {
        Self { is_good: false, ..self }
    }

    pub fn alone(self) -> Self {
        Self { breadth: Breadth::Alone, ..self }
    }
}

/// All but the transitions of a queue pair.
pub fn all(vendor: Vendor) -> Vec<Case> {
    [device, creations, uses, destructions, vendors_own].iter().flat_map(|it| it(vendor)).collect()
}

fn device(vendor: Vendor) -> Vec<Case> {
    let opening = |name, command| Case { opens: true, ..Case::new(name, command) };
    let extended = query_device("ex_query_device").udata(vendor.query_device());
    let mut cases = vec![
        opening("get_context", get_context(vendor)),
        opening("GET_CONTEXT", get_context_method(vendor).varying(&[])).then([alloc_async_event()]),
        Case::new("ASYNC_EVENT_ALLOC", alloc_async_event()),
        Case::new("query_device", query_device("query_device")),
        Case::new("ex_query_device", extended),
        Case::new("query_port", query_port()),
        Case { breadth: Breadth::Header, ..Case::new("QUERY_PORT", query_port_method()) },
        Case::new("QUERY_GID_TABLE", query_gid_table()),
        Case::new("QUERY_GID_ENTRY", query_gid_entry()),
    ];
    // Commands that only software devices have, and numbers that are no command's.
    for number in [cmd::POST_SEND, 6, 0xff, 0x100, cmd::FLAG_EXTENDED, cmd::FLAG_EXTENDED | 0xff] {
        let blank = Fields::new(&[("blank", size_of::<u128>())]);
        let command = Message::command(number, blank.clone(), blank);
        cases.push(Case::new(format!("command {number:#x}"), command).bad().alone());
    }
    cases
}

fn creations(vendor: Vendor) -> Vec<Case> {
    let qp = |kind, has_srq| create_qp(vendor, "create_qp", kind, has_srq);
    let extended_qp = create_qp(vendor, "ex_create_qp", RC, false);
    let extended_qp = extended_qp.varying(&["comp_mask", "create_flags", "reserved", "source_qpn"]);
    let extended_cq = create_cq(vendor, "ex_create_cq").varying(&["comp_", "flags", "reserved"]);
    let cq_method = create_cq_method(vendor).varying(&["cqe", "comp_", "flags", "event", "uar"]);
    let qp_method = |has_srq| {
        let fields = ["pd", "send_cq", "recv_cq", "srq", "qp_type", "create_flags", "event"];
        create_qp_method(vendor, has_srq).varying(&fields)
    };
    let srq_method = create_srq_method(vendor).varying(&["pd", "srq", "max", "event"]);
    vec![
        Case::new("alloc_pd", alloc_pd(vendor)).creates(Pd),
        Case::new("reg_mr", reg_mr()).creates(Mr),
        Case::new("reg_mr to read", reg_mr().set("access_flags", 0))
            .creates(Mr)
            .varying(&["start"]),
        Case::new("REG_DMABUF_MR", reg_dmabuf_mr()).creates(Mr).bad(),
        Case::new("create_comp_channel", create_comp_channel()),
        Case::new("create_cq", create_cq(vendor, "create_cq")).creates(Cq),
        Case::new("ex_create_cq", extended_cq).creates(Cq),
        Case::new("CQ_CREATE", cq_method).creates(Cq),
        Case::new("create_srq", create_srq(vendor)).creates(Srq),
        Case::new("SRQ_CREATE", srq_method).creates(Srq),
        Case::new("create_qp", qp(RC, false)).creates(Qp),
        Case::new("create_qp UD", qp(UD, false)).creates(Qp).varying(&["max_"]),
        Case::new("create_qp with SRQ", qp(RC, true)).creates(Qp).varying(&[
            "srq",
            "max_recv",
            "udata.rq",
            "udata.qprva",
        ]),
        Case::new("ex_create_qp", extended_qp).creates(Qp),
        Case::new("QP_CREATE", qp_method(false)).creates(Qp),
        Case::new("QP_CREATE UD", qp_method(false).set("qp_type", UD))
            .creates(Qp)
            .varying(&["create_flags"]),
        Case::new("QP_CREATE with SRQ", qp_method(true)).creates(Qp).varying(&["srq"]),
        Case::new("create_ah", create_ah(vendor)).creates(Ah),
    ]
}

fn uses(vendor: Vendor) -> Vec<Case> {
    let cq = || create_cq(vendor, "create_cq");
    let poll = written(cmd::POLL_CQ, "poll_cq").set("cq_handle", Cq).set("ne", 1);
    // A library arms a queue by doorbell, and neither driver takes the command.
    let arm = written(cmd::REQ_NOTIFY_CQ, "req_notify_cq").set("cq_handle", Cq);
    vec![
        Case::new("resize_cq", resize_cq(vendor)).on(Cq, cq()),
        Case { is_good: !vendor.is_mlx5(), ..Case::new("poll_cq", poll) },
        Case::new("req_notify_cq", arm).bad().alone(),
        Case::new("query_srq", query_srq(Srq)),
        Case::new("modify_srq", modify_srq())
            .on(Srq, create_srq(vendor))
            .then([query_srq(Subject)]),
        Case::new("query_qp", query_qp(Qp)),
    ]
}

fn destructions(vendor: Vendor) -> Vec<Case> {
    let creations = [
        (Pd, alloc_pd(vendor)),
        (Mr, reg_mr()),
        (Cq, create_cq(vendor, "create_cq")),
        (Srq, create_srq(vendor)),
        (Qp, create_qp(vendor, "create_qp", RC, false)),
        (Ah, create_ah(vendor)),
    ];
    let both = |(kind, creation): (Name, Message)| {
        let name = format!("{kind:?}").to_uppercase();
        [
            Case::new(format!("destroy {name}"), destroy(kind, Subject)),
            Case::new(format!("{name}_DESTROY"), destroy_method(kind, Subject)),
        ]
        .map(|case| case.on(kind, creation.clone()))
    };
    creations.into_iter().flat_map(both).collect()
}

fn vendors_own(vendor: Vendor) -> Vec<Case> {
    let release = |name, creation: Message, release: fn(Name) -> Message| Case {
        before: vec![creation.defining(New, Subject)],
        after: Some(release(Subject)),
        ..Case::new(name, release(Subject))
    };
    if vendor.is_mlx5() {
        return vec![
            Case::new("UAR_OBJ_ALLOC", vendor::alloc_uar()).then([vendor::destroy_uar(New)]),
            release("UAR_OBJ_DESTROY", vendor::alloc_uar(), vendor::destroy_uar),
        ];
    }
    let toggle = |name, queue| Case {
        is_good: vendor.has_toggle_pages(),
        ..Case::new(name, vendor::get_toggle(queue)).then([vendor::release_toggle(New)])
    };
    let mut cases = vec![
        // The card has neither push nor pacing, which are what its pages are for.
        Case::new("ALLOC_PAGE", vendor::alloc_page()).then([vendor::destroy_page(New)]).bad(),
        Case::new("DESTROY_PAGE", vendor::destroy_page(Stale)).bad(),
        Case::new("NOTIFY_DRV", vendor::notify_driver()),
        toggle("GET_TOGGLE_MEM of a CQ", Cqn),
        toggle("GET_TOGGLE_MEM of an SRQ", Srqn).varying(&["res_id"]),
    ];
    if vendor.has_toggle_pages() {
        cases.push(release("RELEASE_TOGGLE_MEM", vendor::get_toggle(Cqn), vendor::release_toggle));
    }
    cases
}
