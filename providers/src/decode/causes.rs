//! What usually lies behind each status, whichever NIC and library reported it.

use crate::verbs::Status;

pub(super) fn of(status: Status) -> &'static [&'static str] {
    match status {
        Status::Success => &[],
        Status::LocalLength => &[
            "A message was longer than the receive that it landed in.",
            "A request is longer than the port allows, or an atomic's buffer is not 8 bytes.",
        ],
        Status::LocalOperation => &[
            "The WQE is malformed, or its opcode does not suit this kind of queue pair.",
            "Two threads posted to one queue, or the ring was overrun.",
        ],
        Status::LocalProtection => &[
            "The local key is wrong, or was deregistered while the request was outstanding.",
            "The address and length reach outside the key's registration.",
            "The key belongs to another protection domain or device.",
            "The NIC must write the memory, which was registered without local write access.",
        ],
        Status::Flushed => &[
            "The queue pair had already failed. The cause is in its first error, or in an event.",
            "The connection was being closed, in which case this is harmless.",
        ],
        Status::BadResponse => &[
            "The peer answered with the wrong packet: the two ends may disagree on the MTU.",
            "Packets of an earlier connection reached a queue pair whose number was reused.",
        ],
        Status::LocalAccess => &["A peer's write with immediate had a bad key, range or right."],
        Status::RemoteInvalidRequest => &[
            "A send was longer than the peer's receive.",
            "The peer's queue pair does not allow this operation.",
            "More reads and atomics were in flight than the peer's max_dest_rd_atomic.",
            "An atomic's address is not a multiple of 8, or the two ends disagree on the MTU.",
        ],
        Status::RemoteAccess => &[
            "The remote key is wrong or stale: the peer deregistered the memory, or restarted.",
            "The remote address and length reach outside the key's registration.",
            "The memory was registered without the remote right that this operation needs.",
            "The key belongs to another protection domain than the peer's queue pair.",
        ],
        Status::RemoteOperation => {
            &["The peer's receive has a bad local key or address. Its own completion says more."]
        }
        Status::RetriesExceeded => &[
            "The peer has gone, or its queue pair has failed or was never connected.",
            "If it never worked: a wrong GID, queue pair number or PSN, a firewall, or the MTU.",
            "If it fails under load: the fabric drops packets. Check PFC, ECN and traffic class.",
        ],
        Status::RnrRetriesExceeded => {
            &["The peer had no receive posted. Post them earlier, or raise rnr_retry."]
        }
        Status::Fatal => &["The NIC or its firmware gave up. The kernel's log may say why."],
    }
}

pub(super) const MEMORY_MANAGEMENT: &[&str] = &[
    "A bind, fast registration or invalidation named a key that is gone or in the wrong state.",
    "A window asks for a range or a right that its registration does not have.",
];
