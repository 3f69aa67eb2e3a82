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

use super::frame;
use super::kernel_socket::Arrival;
use crate::{MacHeader, Route};

/// Timestamps in microseconds, version 2.4, no time zone, whole packets, Ethernet.
const FILE_HEADER: [u32; 6] = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 1 << 18, 1];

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

    /// Records the packets of a UDP datagram.
    #[cold]
    pub fn record(&mut self, datagram: Arrival, traffic_class: u8, bytes: &[u8]) {
        let Arrival { source, destination, stride, .. } = datagram;
        let mac = |end: SocketAddrV6| {
            let [.., a, b, c, d] = end.ip().octets();
            [2, 0, a, b, c, d]
        };
        let mac_header = MacHeader { destination: mac(destination), source: mac(source), vlan: 0 };
        let route = Route { source, destination, traffic_class, mac_header };
        let packets = bytes.chunks(stride.max(1)).zip(0..);
        self.record_frames(packets.map(|(packet, id)| frame::wrap(&route, id, packet)));
    }

    #[cold]
    pub fn record_frames(&mut self, frames: impl IntoIterator<Item: AsRef<[u8]>>) {
        let Some(file) = &mut self.file else { return };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut records = Vec::new();
        for frame in frames {
            let len = frame.as_ref().len() as u32;
            let record = [now.as_secs() as u32, now.subsec_micros(), len, len];
            records.extend(record.map(u32::to_le_bytes).as_flattened());
            records.extend(frame.as_ref());
        }
        if let Err(error) = file.write_all(&records) {
            log!(ERROR, %error, "the capture ends here, as its file cannot be written");
            self.file = None;
        }
    }
}
