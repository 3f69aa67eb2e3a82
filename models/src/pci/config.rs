//! The configuration space of a PCI Express endpoint. The names are those of `linux/pci_regs.h`.

use zerocopy::{Immutable, IntoBytes};

const VENDOR_ID: usize = 0x00;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const CLASS_REVISION: usize = 0x08;
const CACHE_LINE_SIZE: usize = 0x0c;
const BASE_ADDRESS_0: usize = 0x10;
const SUBSYSTEM_VENDOR_ID: usize = 0x2c;
const CAPABILITY_LIST: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;

const COMMAND_MASTER: u8 = 1 << 2;
/// Memory space, bus master, parity, SERR and the disabling of INTx.
const COMMAND_BITS: u16 = 0x0546;
const STATUS_CAP_LIST: u16 = 1 << 4;
const BASE_ADDRESS_MEM_TYPE_64: u64 = 1 << 2;
const BASE_ADDRESS_MEM_PREFETCH: u64 = 1 << 3;

/// Where the PCI Express capability is, and then its registers.
const EXP: usize = 0x40;
const EXP_FLAGS: usize = EXP + 0x02;
const EXP_DEVCAP: usize = EXP + 0x04;
const EXP_DEVCTL: usize = EXP + 0x08;
const EXP_LNKCAP: usize = EXP + 0x0c;
const EXP_LNKCTL: usize = EXP + 0x10;
const EXP_LNKSTA: usize = EXP + 0x12;
const EXP_DEVCTL2: usize = EXP + 0x28;
const EXP_LNKCAP2: usize = EXP + 0x2c;

const CAP_ID_EXP: u8 = 0x10;
const EXP_VERSION_2_ENDPOINT: u16 = 2;
/// Payloads of 512 bytes, extended tags, and role-based error reporting.
const DEVICE_CAPABILITIES: u32 = 0x8022;
/// Relaxed ordering, no snoop, and read requests of 512 bytes.
const DEVICE_CONTROL: u16 = 0x2810;
/// 16 GT/s on 16 lanes.
const LINK: u16 = 16 << 4 | 4;
const SPEEDS_UP_TO_16_GT: u32 = 0x1e;
const EXP_DEVCTL2_ATOMIC_REQ: u16 = 1 << 6;

/// Likewise for MSI-X.
const MSIX: usize = 0x80;
const MSIX_FLAGS: usize = MSIX + 0x02;
const MSIX_TABLE: usize = MSIX + 0x04;
const MSIX_PBA: usize = MSIX + 0x08;

const CAP_ID_MSIX: u8 = 0x11;
const MSIX_ENABLE_AND_MASK: u16 = 0xc000;

/// A 64-bit memory BAR, which takes two registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bar {
    /// 0, 2 or 4.
    pub(crate) index: u8,
    /// A power of two, and at least a page.
    pub(crate) size: u64,
    pub(crate) prefetchable: bool,
}

/// What a function shows of itself before its driver loads.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) vendor: u16,
    pub(crate) device: u16,
    pub(crate) subsystem: u16,
    /// The class, subclass and interface, such as 0x02_00_00 for Ethernet.
    pub(crate) class: u32,
    pub(crate) revision: u8,
    pub(crate) bars: Vec<Bar>,
    /// How many MSI-X vectors it has, from 1 to 2,048.
    pub(crate) vectors: u16,
    /// The BAR that holds their table and their pending bits, and the offset of each.
    pub(crate) msix_bar: u8,
    pub(crate) msix_table: u32,
    pub(crate) msix_pba: u32,
    /// Wires the enable bit of PCIe atomics to one. Linux would leave it clear, since QEMU's root
    /// port claims to complete none.
    pub(crate) requests_atomics: bool,
}

#[derive(Debug)]
pub(super) struct ConfigSpace {
    bytes: Vec<u8>,
    /// The bits that software can change.
    writable: Vec<u8>,
}

impl ConfigSpace {
    pub(super) const SIZE: usize = 4096;

    pub(super) fn new(identity: &Identity) -> Self {
        let &Identity { vendor, device, subsystem, class, revision, vectors, .. } = identity;
        let mut space = Self { bytes: vec![0; Self::SIZE], writable: vec![0; Self::SIZE] };
        space.fixed(VENDOR_ID, [vendor, device]);
        space.register(COMMAND, 0, COMMAND_BITS);
        space.fixed(STATUS, STATUS_CAP_LIST);
        space.fixed(CLASS_REVISION, class << 8 | u32::from(revision));
        space.register(CACHE_LINE_SIZE, 0, u8::MAX);
        for &Bar { index, size, prefetchable } in &identity.bars {
            let kind =
                BASE_ADDRESS_MEM_TYPE_64 | if prefetchable { BASE_ADDRESS_MEM_PREFETCH } else { 0 };
            space.register(BASE_ADDRESS_0 + 4 * usize::from(index), kind, !(size - 1));
        }
        space.fixed(SUBSYSTEM_VENDOR_ID, [vendor, subsystem]);
        space.fixed(CAPABILITY_LIST, EXP as u8);
        space.register(INTERRUPT_LINE, 0, u8::MAX);

        space.fixed(EXP, [CAP_ID_EXP, MSIX as u8]);
        space.fixed(EXP_FLAGS, EXP_VERSION_2_ENDPOINT);
        space.fixed(EXP_DEVCAP, DEVICE_CAPABILITIES);
        space.register(EXP_DEVCTL, DEVICE_CONTROL, 0x7fff);
        space.fixed(EXP_LNKCAP, LINK);
        space.register(EXP_LNKCTL, 0, 0x0fcb_u16);
        space.fixed(EXP_LNKSTA, LINK);
        let atomics = if identity.requests_atomics { EXP_DEVCTL2_ATOMIC_REQ } else { 0 };
        space.register(EXP_DEVCTL2, atomics, 0x7fff & !EXP_DEVCTL2_ATOMIC_REQ);
        space.fixed(EXP_LNKCAP2, SPEEDS_UP_TO_16_GT);

        space.fixed(MSIX, [CAP_ID_MSIX, 0]);
        space.register(MSIX_FLAGS, vectors - 1, MSIX_ENABLE_AND_MASK);
        space.fixed(MSIX_TABLE, identity.msix_table | u32::from(identity.msix_bar));
        space.fixed(MSIX_PBA, identity.msix_pba | u32::from(identity.msix_bar));
        space
    }

    /// PCI is little-endian, as is every host that Bellpull runs on.
    fn fixed<T: IntoBytes + Immutable>(&mut self, at: usize, value: T) {
        self.bytes[at..][..size_of::<T>()].copy_from_slice(value.as_bytes());
    }

    fn register<T: IntoBytes + Immutable>(&mut self, at: usize, value: T, writable: T) {
        self.fixed(at, value);
        self.writable[at..][..size_of::<T>()].copy_from_slice(writable.as_bytes());
    }

    /// Like [`write`](Self::write), it stops at the end of the space.
    pub(super) fn read(&self, offset: usize, to: &mut [u8]) {
        to.iter_mut().zip(self.bytes.iter().skip(offset)).for_each(|(to, byte)| *to = *byte);
    }

    pub(super) fn write(&mut self, offset: usize, from: &[u8]) {
        let bytes = self.bytes.iter_mut().zip(&self.writable).skip(offset);
        for ((byte, writable), new) in bytes.zip(from) {
            *byte = *byte & !writable | new & writable;
        }
    }

    pub(super) fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & COMMAND_MASTER != 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::pci::tests::identity;

    fn word(space: &ConfigSpace, offset: usize) -> u32 {
        let mut word = 0;
        space.read(offset, u32::as_mut_bytes(&mut word));
        word
    }

    #[test]
    fn a_bar_shows_its_size_and_an_absent_one_none() {
        let mut space = ConfigSpace::new(&identity());
        space.write(0x10, &[0xff; 24]);
        let registers = [0x10, 0x14, 0x18, 0x1c, 0x20].map(|at| word(&space, at));
        assert_eq!(registers, [0, 0, 0xffff_000c, u32::MAX, 0]);
    }

    proptest! {
        #[test]
        fn no_write_changes_the_identity_or_the_capabilities(
            writes in vec((prop_oneof![0..0x90usize, 4080..4100usize], vec(any::<u8>(), 0..32)), 0..40),
        ) {
            let mut space = ConfigSpace::new(&identity());
            writes.iter().for_each(|(offset, bytes)| space.write(*offset, bytes));
            assert_eq!([0, 8].map(|at| word(&space, at)), [0x5678_1234, 0x0200_0001]);
            let express = word(&space, 0x34) as usize;
            let [0x10, msix, 2, 0] = word(&space, express).to_le_bytes() else { panic!("no endpoint") };
            assert_ne!(word(&space, express + 0x28) & 0x40, 0, "atomics");
            let msix = [0, 4, 8].map(|at| word(&space, usize::from(msix) + at) & 0x3fff_ffff);
            assert_eq!(msix, [0x0003_0011, 0x2002, 0x3002]);
        }
    }
}
