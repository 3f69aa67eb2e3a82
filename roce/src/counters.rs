//! What a device has seen and done.

/// Totals over all of a device's queue pairs, since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets given to the link.
    pub packets_sent: u64,
    /// Packets that arrived with a good ICRC.
    pub packets_received: u64,
    /// Request packets sent again, for whatever reason.
    pub retransmitted: u64,
    /// Times that a NAK or a hole among the responses sent a requester back.
    pub rewinds: u64,
    /// Silences longer than the measured round trip allows. They spend no retry, and a peer that
    /// is merely slow causes some.
    pub probes: u64,
    /// Expiries of a queue pair's own timeout, each of which spends a retry.
    pub timeouts: u64,
    /// RNR NAKs that a requester waited out or failed on.
    pub rnr_naks: u64,
    /// Requests that had been executed before.
    pub duplicates: u64,
    /// Requests that came ahead of their turn.
    pub out_of_sequence: u64,
    /// Packets dropped as malformed, or for their queue pair, address or keys, and datagrams that
    /// found no receive.
    pub rejected: u64,
    /// Packets dropped for their ICRC.
    pub bad_icrc: u64,
    /// Packets that the kernel refused to send.
    pub send_errors: u64,
    /// Packets dropped on purpose, as [`Faults`](crate::Faults) asked.
    pub injected_losses: u64,
}
