//! The silicon's terms, from those of uverbs and back.

use bellpull_hw_specs::uverbs::{QueryQpResp, QuerySrqResp, access, qp_state};
use bellpull_roce::{DatagramSettings, Psn, Receiving, Rights, RnrTimer, Sending};
use nix::errno::Errno;

use crate::nic::{Cause, Permissions, QpAttributes, Refused, SrqAttributes, State};
use crate::user::refuse;

/// Logs the reason, which an errno cannot carry.
impl From<Refused> for Errno {
    fn from(Refused { cause, reason }: Refused) -> Self {
        let errno = match cause {
            Cause::BadParameter | Cause::NoSuchObject | Cause::WrongState => Self::EINVAL,
            Cause::Exhausted => Self::ENOMEM,
            Cause::Unsupported => Self::EOPNOTSUPP,
            Cause::Unreachable => Self::EADDRNOTAVAIL,
            Cause::Busy => Self::EBUSY,
            Cause::QueueFull => Self::EIO,
        };
        refuse(errno, reason)
    }
}

impl From<SrqAttributes> for QuerySrqResp {
    fn from(SrqAttributes { max_wr, max_sge, limit }: SrqAttributes) -> Self {
        Self { max_wr, max_sge, srq_limit: limit, reserved: 0 }
    }
}

fn remote_rights(flags: u32) -> Rights {
    Rights {
        read: flags & access::REMOTE_READ != 0,
        write: flags & access::REMOTE_WRITE != 0,
        atomic: flags & access::REMOTE_ATOMIC != 0,
    }
}

pub(super) fn permissions(flags: u32) -> Permissions {
    Permissions {
        local_write: flags & access::LOCAL_WRITE != 0,
        remote: remote_rights(flags),
        relaxed: flags & access::RELAXED_ORDERING != 0,
    }
}

/// The attributes of a queue pair whose transition has been approved.
pub(super) fn qp_attributes(qp: &QueryQpResp, datagrams: Option<DatagramSettings>) -> QpAttributes {
    QpAttributes {
        state: match qp.qp_state {
            qp_state::RESET => State::Reset,
            qp_state::INIT => State::Init,
            qp_state::RTR => State::Rtr,
            qp_state::RTS => State::Rts,
            _ => State::Error,
        },
        receiving: Receiving {
            psn: Psn::new(qp.rq_psn),
            read_depth: qp.max_dest_rd_atomic,
            rnr_timer: RnrTimer::new(qp.min_rnr_timer),
            rights: remote_rights(qp.qp_access_flags),
        },
        sending: Sending {
            psn: Psn::new(qp.sq_psn),
            read_depth: qp.max_rd_atomic,
            timeout: qp.timeout,
            retries: qp.retry_cnt,
            rnr_retries: qp.rnr_retry,
        },
        datagrams,
    }
}
