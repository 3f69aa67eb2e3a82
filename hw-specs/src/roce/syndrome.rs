//! What a responder can say about a request.

use core::time::Duration;

/// The top byte of an AETH (9.7.5.2, `enum aeth_syndrome` in rxe).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Everything up to this PSN was executed. Credits are neither offered nor heeded.
    Ack,
    /// No receive was posted: try again after the delay.
    ReceiverNotReady(RnrTimer),
    /// Everything before this PSN was executed, and this one was not.
    Nak(Nak),
}

/// Why a request was not executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Nak {
    /// A later packet came in its place. This is the only NAK that a retry can cure.
    Sequence = 0,
    /// Its opcode, length or alignment is wrong, or it exceeds the read depth.
    InvalidRequest = 1,
    /// Its key does not grant it.
    RemoteAccess = 2,
    /// The responder failed by its own fault.
    RemoteOperation = 3,
}

impl Syndrome {
    /// The byte on the wire.
    #[inline]
    pub const fn encode(self) -> u8 {
        match self {
            Self::Ack => 0x1F,
            Self::ReceiverNotReady(timer) => 0x20 | timer.0,
            Self::Nak(nak) => 0x60 | nak as u8,
        }
    }

    /// The meaning of `byte`, unless it is reserved on a reliable connection.
    #[inline]
    pub const fn decode(byte: u8) -> Option<Self> {
        Some(match byte {
            0x00..=0x1F => Self::Ack,
            0x20..=0x3F => Self::ReceiverNotReady(RnrTimer::new(byte)),
            0x60 => Self::Nak(Nak::Sequence),
            0x61 => Self::Nak(Nak::InvalidRequest),
            0x62 => Self::Nak(Nak::RemoteAccess),
            0x63 => Self::Nak(Nak::RemoteOperation),
            _ => return None,
        })
    }
}

/// The five-bit code for the delay after an RNR NAK (9.7.5.2.8, `enum ib_rnr_timeout`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// In units of 10 µs. Code 0 is the longest.
    const DELAYS: [u32; 32] = [
        65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024,
        1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
    ];

    /// The low five bits of `code`.
    pub const fn new(code: u8) -> Self {
        Self(code & 0x1F)
    }

    /// The least time that the requester must wait.
    pub const fn delay(self) -> Duration {
        Duration::from_micros(Self::DELAYS[self.0 as usize] as u64 * 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_defined_syndrome_round_trips() {
        for byte in 0..=u8::MAX {
            let expected = match byte {
                0x00..=0x1F => Some(0x1F),
                0x20..=0x3F | 0x60..=0x63 => Some(byte),
                _ => None,
            };
            assert_eq!(Syndrome::decode(byte).map(Syndrome::encode), expected);
        }
    }

    #[test]
    fn rnr_delays_double_every_second_code() {
        let micros = |code| RnrTimer::new(code).delay().as_micros();
        assert_eq!([0, 1, 2, 3, 12, 31].map(micros), [655_360, 10, 20, 30, 640, 491_520]);
        (2..30).for_each(|code| assert_eq!(micros(code + 2), 2 * micros(code)));
    }
}
