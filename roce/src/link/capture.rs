//! A record of a device's packets, in the pcap format.
//!
//! A UDP socket shows no headers, so they are rebuilt as the ICRC takes them to be. What the socket
//! hides of an arriving packet, its traffic class and IPv4 identification, is not the sender's.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddrV6;
use std::path::Path;
use std::time::SystemTime;

use bellpull_base::log;

use super::kernel_socket::Arrival;

/// Timestamps in microseconds, version 2.4, no time zone, whole packets, Ethernet.
const FILE_HEADER: [u32; 6] = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 1 << 18, 1];
const UDP: u8 = 17;
const HOP_LIMIT: u8 = 64;

/// Each datagram is written at once, so the file is whole however the process ends.
#[derive(Debug)]
pub struct Capture {
    /// Gone after a write has failed.
    file: Option<File>,
}

impl Capture {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = File::create(path)?;
        file.write_all(FILE_HEADER.map(u32::to_le_bytes).as_flattened())?;
        Ok(Self { file: Some(file) })
    }

    #[cold]
    pub fn record(&mut self, datagram: Arrival, traffic_class: u8, bytes: &[u8]) {
        let Some(file) = &mut self.file else { return };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut records = Vec::new();
        for (index, packet) in bytes.chunks(datagram.stride.max(1)).enumerate() {
            let Arrival { source, destination, .. } = datagram;
            let headers = headers(source, destination, traffic_class, index as u16, packet.len());
            let len = (headers.len() + packet.len()) as u32;
            let record = [now.as_secs() as u32, now.subsec_micros(), len, len];
            records
                .extend([record.map(u32::to_le_bytes).as_flattened(), &headers, packet].concat());
        }
        if let Err(error) = file.write_all(&records) {
            log!(ERROR, %error, "the capture ends here, as its file cannot be written");
            self.file = None;
        }
    }
}

/// The Ethernet, IP and UDP headers of a payload. As from a NIC, the UDP checksum is zero.
fn headers(from: SocketAddrV6, to: SocketAddrV6, class: u8, id: u16, payload: usize) -> Vec<u8> {
    let udp_len = payload as u16 + 8;
    let mac = |end: SocketAddrV6| [&[2, 0], &end.ip().octets()[12..]].concat();
    let ip = match from.ip().to_ipv4_mapped().zip(to.ip().to_ipv4_mapped()) {
        Some((from, to)) => {
            let ([len_high, len_low], [id_high, id_low]) =
                ((udp_len + 20).to_be_bytes(), id.to_be_bytes());
            let fixed = [0x45, class, len_high, len_low, id_high, id_low, 0x40, 0, HOP_LIMIT, UDP];
            let addresses = [from.octets(), to.octets()].concat();
            let sum = checksum(&[&fixed, &addresses[..]].concat());
            [&[0x08, 0x00][..], &fixed, &sum, &addresses].concat()
        }
        None => {
            let first = (6 << 28 | u32::from(class) << 20).to_be_bytes();
            let (from, to) = (from.ip().octets(), to.ip().octets());
            [&[0x86, 0xdd][..], &first, &udp_len.to_be_bytes(), &[UDP, HOP_LIMIT], &from, &to]
                .concat()
        }
    };
    let udp = [from.port(), to.port(), udp_len, 0].map(u16::to_be_bytes).concat();
    [mac(to), mac(from), ip, udp].concat()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    (!fold(fold(words.sum())) as u16).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_frame_has_its_lengths_and_a_sum_of_zero() {
        let end = |text: &str| text.parse().unwrap();
        let (from, to) = (end("[::ffff:192.0.2.1]:49153"), end("[::ffff:192.0.2.2]:4791"));
        let frame = headers(from, to, 0x68, 3, 100);
        assert_eq!(frame[12..22], [8, 0, 0x45, 0x68, 0, 128, 0, 3, 0x40, 0]);
        assert_eq!(checksum(&frame[14..34]), [0, 0]);
        assert_eq!(frame[34..], [0xc0, 1, 0x12, 0xb7, 0, 108, 0, 0]);
    }
}
