//! What a NIC does to frames for its host: checksums, segmentation and VLAN tags.

const MAC_HEADER: usize = 14;
const ETHER_TYPE: usize = 12;
const VLAN_TAG: usize = 4;
const VLAN: u16 = 0x8100;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const IPV6_HEADER: usize = 40;
const TCP: u8 = 6;
const UDP: u8 = 17;
/// Without its frame check sequence.
const SHORTEST_FRAME: usize = 60;

fn word(frame: &[u8], at: usize) -> Option<u16> {
    frame.get(at..)?.first_chunk().map(|&bytes| u16::from_be_bytes(bytes))
}

/// Changes the `N` bytes at an offset, if the frame has them.
fn edit<const N: usize>(frame: &mut [u8], at: usize, change: impl FnOnce([u8; N]) -> [u8; N]) {
    if let Some(bytes) = frame.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
        *bytes = change(*bytes);
    }
}

fn set_word(frame: &mut [u8], at: usize, value: u16) {
    edit(frame, at, |_| value.to_be_bytes());
}

/// The one's complement sum of `start` and some bytes, as in RFC 1071.
fn sum(start: u64, bytes: &[u8]) -> u16 {
    let (words, odd) = bytes.as_chunks();
    let whole: u64 = words.iter().map(|&word| u64::from(u16::from_be_bytes(word))).sum();
    let total = start + whole + odd.first().map_or(0, |&byte| u64::from(byte) << 8);
    total.checked_sub(1).map_or(0, |less| (less % 0xffff + 1) as u16)
}

/// The sum of all that follows the MAC header, from which the host verifies any checksum.
pub(crate) fn payload_sum(frame: &[u8]) -> u16 {
    sum(0, frame.get(MAC_HEADER..).unwrap_or_default())
}

pub(crate) fn strip_vlan(frame: &mut Vec<u8>) -> Option<u16> {
    let tag = Headers::of(frame).vlan?;
    frame.drain(ETHER_TYPE..ETHER_TYPE + VLAN_TAG);
    Some(tag)
}

/// Where a frame's headers are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Headers {
    pub(crate) vlan: Option<u16>,
    /// The type of what follows any tag.
    pub(crate) ether_type: u16,
    network: usize,
    /// The protocol above IP, and where its header starts.
    pub(crate) transport: Option<(u8, usize)>,
}

impl Headers {
    pub(crate) fn of(frame: &[u8]) -> Self {
        let vlan = word(frame, MAC_HEADER).filter(|_| word(frame, ETHER_TYPE) == Some(VLAN));
        let network = MAC_HEADER + vlan.map_or(0, |_| VLAN_TAG);
        let ether_type = word(frame, network - 2).unwrap_or(0);
        let transport = Self::transport(frame, ether_type, network);
        Self { vlan, ether_type, network, transport }
    }

    fn transport(frame: &[u8], ether_type: u16, network: usize) -> Option<(u8, usize)> {
        /// The IPv6 headers that Linux puts before an offloaded one: hop-by-hop, and destination.
        const OPTIONS: [u8; 2] = [0, 60];
        let byte = |at: usize| frame.get(at).copied();
        let (mut protocol, mut start) = match ether_type {
            IPV4 => (byte(network + 9)?, network + 4 * usize::from(byte(network)? & 0xf).max(5)),
            IPV6 => (byte(network + 6)?, network + IPV6_HEADER),
            _ => return None,
        };
        while ether_type == IPV6 && OPTIONS.contains(&protocol) {
            (protocol, start) = (byte(start)?, start + 8 + 8 * usize::from(byte(start + 1)?));
        }
        (start <= frame.len()).then_some((protocol, start))
    }
}

/// What a send entry asks for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offloads {
    pub(crate) ip_checksum: bool,
    pub(crate) l4_checksum: bool,
    /// How long the headers are that each segment repeats, and the payload of each, which is not 0.
    pub(crate) segments: Option<(usize, usize)>,
}

impl Offloads {
    /// Turns what an entry has gathered into frames.
    pub(crate) fn apply(self, packet: Vec<u8>, mut send: impl FnMut(Vec<u8>)) {
        let Some((header_len, mss)) = self.segments.filter(|it| it.0 < packet.len()) else {
            return send(self.finish(packet));
        };
        let (header, payload) = packet.split_at(header_len);
        for (index, part) in payload.chunks(mss).enumerate() {
            let mut frame = [header, part].concat();
            renumber(&mut frame, index, mss, (index + 1) * mss >= payload.len());
            send(self.finish(frame));
        }
    }

    /// Fills in the checksums, and pads.
    fn finish(self, mut frame: Vec<u8>) -> Vec<u8> {
        let Headers { ether_type, network, transport, .. } = Headers::of(&frame);
        if let Some((protocol, start)) = transport {
            if self.ip_checksum && ether_type == IPV4 {
                set_word(&mut frame, network + 10, 0);
                let checksum = !sum(0, &frame[network..start]);
                set_word(&mut frame, network + 10, checksum);
            }
            if self.l4_checksum && matches!(protocol, TCP | UDP) {
                let place = start + if protocol == TCP { 16 } else { 6 };
                set_word(&mut frame, place, 0);
                let addresses = if ether_type == IPV4 { 12..20 } else { 8..IPV6_HEADER };
                let end = ip_end(&frame, ether_type, network).clamp(start, frame.len());
                let rest = u64::from(protocol) + (end - start) as u64;
                let pseudo_header = sum(rest, &frame[network..][addresses]);
                let checksum = !sum(pseudo_header.into(), &frame[start..end]);
                // To UDP, zero means that there is none.
                let is_ambiguous = checksum == 0 && protocol == UDP;
                set_word(&mut frame, place, if is_ambiguous { 0xffff } else { checksum });
            }
        }
        frame.resize(frame.len().max(SHORTEST_FRAME), 0);
        frame
    }
}

/// Where an IP packet says that it ends. A driver may have padded the frame beyond that.
fn ip_end(frame: &[u8], ether_type: u16, network: usize) -> usize {
    let (field, uncounted) = if ether_type == IPV4 { (2, 0) } else { (4, IPV6_HEADER) };
    network + uncounted + usize::from(word(frame, network + field).unwrap_or(0))
}

/// Makes the headers of a whole packet those of its segment number `index`.
fn renumber(frame: &mut [u8], index: usize, mss: usize, is_last: bool) {
    const FIN_AND_PSH: u8 = 0x09;
    const CWR: u8 = 0x80;
    let (Headers { ether_type, network, transport, .. }, len) = (Headers::of(frame), frame.len());
    let Some((protocol, start)) = transport else { return };
    if ether_type == IPV4 {
        set_word(frame, network + 2, (len - network) as u16);
        edit(frame, network + 4, |id| {
            u16::from_be_bytes(id).wrapping_add(index as u16).to_be_bytes()
        });
    } else {
        set_word(frame, network + 4, (len - network - IPV6_HEADER) as u16);
    }
    if protocol == TCP {
        let sent = (index * mss) as u32;
        edit(frame, start + 4, |number| {
            u32::from_be_bytes(number).wrapping_add(sent).to_be_bytes()
        });
        let cleared = if is_last { 0 } else { FIN_AND_PSH } | if index == 0 { 0 } else { CWR };
        edit(frame, start + 13, |[flags]| [flags & !cleared]);
    } else if protocol == UDP {
        set_word(frame, start + 4, (len - start) as u16);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[test]
    fn a_checksum_leaves_out_the_drivers_padding() {
        let ip = [8, 0, 0x45, 0, 0, 29, 0, 0, 0, 0, 64, UDP, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
        let packet = [&[2; 12][..], &ip, &[0, 1, 0, 2, 0, 9, 0, 0, 7]].concat();
        for padding in [0, 9] {
            let (offloads, mut sums) =
                (Offloads { l4_checksum: true, ..Offloads::default() }, vec![]);
            let padded = [packet.clone(), vec![0; padding]].concat();
            offloads.apply(padded, |frame| sums.push(word(&frame, 40)));
            assert_eq!(sums, [Some(0x74d5)]);
        }
    }

    proptest! {
        #[test]
        fn any_bytes_are_cut_into_segments_of_the_right_size(
            mut packet in vec(prop_oneof![select(&[0, TCP, UDP, 60, 0x45][..]), any::<u8>()], 1..200),
            ether_type in select(&[IPV4, IPV6, VLAN][..]),
            (header_len, mss) in (0..100_usize, 1..100_usize),
        ) {
            set_word(&mut packet, ETHER_TYPE, ether_type);
            let payload = packet.len().saturating_sub(header_len);
            let segments = Some((header_len, mss));
            let (offloads, mut lens) = (Offloads { ip_checksum: true, l4_checksum: true, segments }, vec![]);
            offloads.apply(packet.clone(), |frame| lens.push(frame.len()));
            assert_eq!(lens.len(), payload.div_ceil(mss).max(1));
            assert_eq!(lens[0], packet.len().min(header_len + mss).max(SHORTEST_FRAME));
        }
    }
}
