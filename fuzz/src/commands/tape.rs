//! Records what a provider says to its model, from opening it to closing it.

use std::io;
use std::mem::offset_of;
use std::sync::{Arc, Mutex};

use bellpull::verbs::{Access, CqOptions, Region};
use bellpull_hw_specs::uverbs::{Attr, CreateCq, IoctlHdr, attr, cmd, method, object};
use bellpull_providers::seam::{Kernel, Observer, Protection};
use memmap2::MmapRaw;
use zerocopy::{FromBytes, IntoBytes};

use super::arena::{self, LONGEST};
use crate::support::world::{self, HOME, Variant};
use crate::support::{Input, traffic};

/// An ioctl, apart from any memory. Its header's length and count are added to the true ones.
#[derive(Clone, Debug)]
pub struct Call {
    pub header: IoctlHdr,
    pub arguments: Vec<Argument>,
}

#[derive(Clone, Debug)]
pub struct Argument {
    pub attr: Attr,
    /// What it points to, if that is more than the eight bytes that travel in place of a pointer.
    pub bytes: Vec<u8>,
}

impl Call {
    /// A call to the same driver as `like`.
    pub fn new(like: &Self, object_id: u16, method_id: u16) -> Self {
        Self { header: IoctlHdr { object_id, method_id, ..like.header }, arguments: Vec::new() }
    }
}

impl Argument {
    pub fn new(attr_id: u16, value: &[u8]) -> Self {
        let mut attr = Attr { attr_id, len: value.len() as u16, ..Attr::default() };
        let inline = attr.data.as_mut_bytes().get_mut(..value.len());
        let is_inline = inline.map(|data| data.copy_from_slice(value)).is_some();
        Self { attr, bytes: if is_inline { Vec::new() } else { value.into() } }
    }
}

pub fn record(variant: Variant) -> Vec<Call> {
    let calls = Arc::new(Mutex::default());
    world::run(0, |_| {
        let node = world::start_model(variant, world::address(HOME, 0)).open().unwrap();
        let device = world::provide(variant.0, Arc::new(Recorder { node, calls: calls.clone() }));
        let domain = device.create_pd().unwrap();
        let _memory = domain.register(&Region::new(4096).unwrap(), .., Access::WRITE).unwrap();
        let mut cq = device.create_cq(&CqOptions::with_depth(8)).unwrap();
        let id = cq.create_qp(&domain, &traffic::qp_options(&mut Input::new(&[]))).unwrap();
        let mut qp = cq.qp(id).unwrap();
        qp.connect(&qp.endpoint().clone()).unwrap();
        qp.abort().unwrap();
    });
    std::mem::take(&mut calls.lock().unwrap())
}

#[derive(Debug)]
struct Recorder {
    node: Arc<dyn Kernel>,
    calls: Arc<Mutex<Vec<Call>>>,
}

// SAFETY: it passes each command on as it is.
unsafe impl Kernel for Recorder {
    fn attribute(&self, path: &str) -> io::Result<String> {
        self.node.attribute(path)
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (header, attrs) = IoctlHdr::read_from_prefix(message).unwrap();
        let copy = |attr| {
            let mut attr = Attr::read_from_bytes(attr).unwrap();
            let (start, len) = (std::ptr::with_exposed_provenance(attr.data as usize), attr.len);
            let mut bytes = match usize::from(len) {
                ..=8 => Vec::new(),
                // SAFETY: the caller promises that a pointer is valid for its length.
                len => unsafe { std::slice::from_raw_parts(start, len.min(LONGEST)) }.to_vec(),
            };
            arena::relocate(&mut bytes);
            arena::relocate(attr.data.as_mut_bytes());
            Argument { attr, bytes }
        };
        let mut arguments = Vec::from_iter(attrs.chunks(size_of::<Attr>()).map(copy));
        // A replay has other descriptors, so its completion queue goes without a channel.
        if (header.object_id, header.method_id) == (object::DEVICE, method::INVOKE_WRITE)
            && let [command, request, ..] = &mut arguments[..]
            && (command.attr.data, request.attr.attr_id) == (cmd::CREATE_CQ.into(), attr::CORE_IN)
        {
            request.bytes[offset_of!(CreateCq, comp_channel)..][..4].fill(0xff);
        }
        let call = Call { header: IoctlHdr { length: 0, num_attrs: 0, ..header }, arguments };
        // SAFETY: the caller's promise.
        unsafe { self.node.ioctl(message) }.map(|()| self.calls.lock().unwrap().push(call))
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        self.node.map(offset, len, protection)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        self.node.observer()
    }
}
