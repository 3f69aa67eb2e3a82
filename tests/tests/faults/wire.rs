//! One end of a control connection that follows the protocol only as far as a case wants.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use bellpull::{PeerOptions, Worker};
use bellpull_base::record::{self, Format, HEADER, Writer};
use bellpull_tests::{Outcome, PATIENCE};

pub const HELLO: u8 = 1;
pub const WELCOME: u8 = 2;
pub const OFFER: u8 = 3;
pub const READY: u8 = 4;
pub const REFUSAL: u8 = 5;
pub const LOOKUP: u8 = 6;
pub const MESSAGE: u8 = 10;

pub struct Wire(pub TcpStream);

pub fn frame(tag: u8, fields: &[&[u8]]) -> Vec<u8> {
    let mut writer = Writer::new(Format { kind: 4, version: 1, name: "control frame" }, 0);
    for byte in [tag].into_iter().chain(fields.concat()) {
        writer.put([byte]);
    }
    writer.finish()
}

/// A field of any length.
pub fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

pub fn hello() -> Vec<u8> {
    frame(HELLO, &[&[1, 0, 1, 0], &[0; 8 + 16]])
}

/// The frame that offers a queue pair of `worker`'s.
pub fn offer(worker: &mut Worker) -> Outcome<Vec<u8>> {
    let (_, record) = worker.offer(&PeerOptions::default())?;
    Ok(frame(OFFER, &[&counted(&record), &[0; 32]]))
}

impl Wire {
    pub fn new(stream: TcpStream) -> Outcome<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.set_nodelay(true)?;
        Ok(Self(stream))
    }

    pub fn connect(address: SocketAddr) -> Outcome<Self> {
        Self::new(TcpStream::connect(address)?)
    }

    /// A client that has been welcomed, and has sent `offer`.
    pub fn offering(address: SocketAddr, offer: &[u8]) -> Outcome<Self> {
        let mut wire = Self::connect(address)?;
        wire.send(&hello())?;
        wire.expect(WELCOME)?;
        wire.send(offer)?;
        Ok(wire)
    }

    /// A client that has finished its handshake.
    pub fn open(address: SocketAddr, offer: &[u8]) -> Outcome<Self> {
        let mut wire = Self::offering(address, offer)?;
        wire.expect(OFFER)?;
        wire.send(&frame(READY, &[]))?;
        Ok(wire)
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    /// The next frame with this tag.
    pub fn expect(&mut self, tag: u8) -> Outcome<Vec<u8>> {
        loop {
            let mut header = [0; HEADER];
            self.0.read_exact(&mut header)?;
            let mut body = vec![0; record::claimed_len(&header).expect("a frame") - HEADER];
            self.0.read_exact(&mut body)?;
            if body[0] == tag {
                return Ok(body);
            }
            assert_ne!(body[0], REFUSAL, "{}", String::from_utf8_lossy(&body));
        }
    }

    /// Checks that it is refused in these words, and then cut off.
    pub fn assert_refused(mut self, words: &str) -> Outcome {
        let refusal = self.expect(REFUSAL)?;
        let reason = String::from_utf8_lossy(&refusal);
        assert!(reason.contains(words), "{words:?} is not in: {reason}");
        let end = self.0.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(io::ErrorKind::ConnectionReset)), "{end:?}");
        Ok(())
    }
}
