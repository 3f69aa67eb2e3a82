//! Kernels that are older or newer than the one that the models play.

use std::io;
use std::sync::Arc;

use bellpull::verbs::{Access, Device, DeviceEvent, DeviceOptions, Fault};
use bellpull::verbs::{Operation, QpOptions, Request};
use bellpull_hw_specs::uverbs::{Attr, CreateQp, IoctlHdr, attr, cmd, method, object};
use bellpull_models::{Model, ModelOptions, boot};
use bellpull_providers::open_model;
use bellpull_providers::seam::{Kernel, Observer, Protection};
use bellpull_tests::{Outcome, pattern};
use memmap2::MmapRaw;
use zerocopy::FromBytes;

use crate::events::next_event;
use crate::rig::{End, Rig};

/// Gives the errno for a method and its attributes, if that kernel refuses them.
type Refusal = fn((u16, u16), &[Attr]) -> Option<i32>;

#[derive(Debug)]
struct Vintage(Arc<dyn Kernel>, Refusal);

// SAFETY: the model does all that is done, and a command that is refused here does nothing.
unsafe impl Kernel for Vintage {
    fn attribute(&self, path: &str) -> io::Result<String> {
        self.0.attribute(path)
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (header, attrs) = IoctlHdr::read_from_prefix(message).expect("a header");
        let attrs = Vec::from_iter(attrs.chunks(size_of::<Attr>()).flat_map(Attr::read_from_bytes));
        match self.1((header.object_id, header.method_id), &attrs) {
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            // SAFETY: the caller's promise.
            None => unsafe { self.0.ioctl(message) },
        }
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        self.0.map(offset, len, protection)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        self.0.observer()
    }
}

fn open(rig: &Rig, refusal: Refusal) -> Outcome<(Device, Arc<dyn Kernel>)> {
    let model = Model::named(&rig.near.label).expect("a model");
    let kernel = boot(model, &ModelOptions::default(), false)?.open()?;
    let (vintage, options) = (Arc::new(Vintage(kernel.clone(), refusal)), DeviceOptions::default());
    Ok((open_model(model.name(), model.driver(), Model::ABI_VERSION, vintage, &options)?, kernel))
}

/// Whether a call is this write-style command.
fn is_command(called: (u16, u16), attrs: &[Attr], command: u32) -> bool {
    called == (object::DEVICE, method::INVOKE_WRITE)
        && attrs.iter().any(|it| (it.attr_id, it.data) == (attr::WRITE_CMD, command.into()))
}

fn opens_and_hears_events(rig: &Rig, refusal: Refusal) -> Outcome {
    let (device, kernel) = open(rig, refusal)?;
    kernel.inject(Fault::PortDown)?;
    assert_eq!(next_event(&device)?, DeviceEvent::PortDown(1));
    Ok(())
}

pub fn linux_5_4_has_no_method_for_a_context(rig: &Rig) -> Outcome {
    opens_and_hears_events(rig, |called, _| {
        let is_later = called == (object::DEVICE, method::GET_CONTEXT)
            || called == (object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC);
        is_later.then_some(libc::EPROTONOSUPPORT)
    })
}

pub fn linux_6_15_refuses_the_command_for_a_context(rig: &Rig) -> Outcome {
    opens_and_hears_events(rig, |called, attrs| {
        is_command(called, attrs, cmd::GET_CONTEXT).then_some(libc::EBADF)
    })
}

pub fn linux_6_16_allows_a_bnxt_96_inline_bytes(rig: &Rig) -> Outcome {
    let (device, _) = open(rig, |called, attrs| {
        let request = attrs.iter().find(|it| it.attr_id == attr::CORE_IN);
        let request = request.filter(|_| is_command(called, attrs, cmd::CREATE_QP))?;
        // SAFETY: the provider lends this command's request for the call.
        let request = unsafe { (request.data as *const CreateQp).read_unaligned() };
        (request.max_inline_data > 96).then_some(libc::EINVAL)
    })?;
    let mut options = QpOptions::default();
    (options.limits.send_depth, options.limits.inline) = (8, device.capabilities().max_inline);
    let bytes = pattern(1, options.limits.inline as usize);
    let (mut a, mut b) = (End::new(device, &options)?, rig.far.end(|_| {})?);
    a.connect(&mut b)?;
    let target = b.memory(&vec![0; bytes.len()], Access::NONE)?;
    b.qp().post_receive(0, target.sink(..)?)?;
    a.qp().post(Request::send(&bytes[..]))?;
    b.expect(0, Operation::Receive, bytes.len());
    assert_eq!(target.bytes(), bytes);
    Ok(())
}
