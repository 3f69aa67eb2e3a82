//! Internal: private parsers, for the targets in `fuzz/`.

use bellpull_base::error;

use crate::pool::handle::{Handle, Ticket};
use crate::share::wire::Message;
use crate::team::launcher::RankInfo;
use crate::wire::{Frame, Key, Note, Offer};
use crate::{Result, TeamOptions};

/// Reads a record as one of the `kind` that `docs/formats.md` gives, and writes it out again.
pub fn repack(kind: u8, bytes: &[u8]) -> Result<Vec<u8>> {
    match kind {
        1 => crate::verbs::Endpoint::from_bytes(bytes).map(|endpoint| endpoint.to_bytes()),
        2 => Key::from_bytes(bytes).map(|key| key.to_bytes()),
        3 => Offer::from_bytes(bytes).map(|offer| offer.to_bytes()),
        4 => first_frame(bytes)?.map(|(frame, _)| frame).ok_or_else(|| error!(Malformed, "short")),
        5 | 6 | 10 => Message::unpack(bytes).map(|message| message.pack(0)),
        7 => Handle::from_bytes(bytes).map(Handle::to_bytes),
        8 => Ticket::from_bytes(bytes).map(Ticket::to_bytes),
        9 => Note::from_bytes(bytes).map(|note| note.to_bytes()),
        _ => Err(error!(Unsupported, "no record is of kind {kind}")),
    }
}

/// The first frame of a stream, written out again, and how much of the stream it took.
pub fn first_frame(stream: &[u8]) -> Result<Option<(Vec<u8>, usize)>> {
    Ok(Frame::decode(stream)?.map(|(frame, len)| (frame.encode(), len)))
}

/// The rank, the size, and rank 0's hosts and port that these variables give. It resolves no name.
pub fn place(
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<(usize, usize, Vec<String>, Option<u16>)> {
    let RankInfo { rank, size, venue, .. } =
        RankInfo::find(&TeamOptions::default(), &|name| Ok(variable(name)))?;
    Ok((rank, size, venue.hosts, venue.port))
}
