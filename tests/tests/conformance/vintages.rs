//! Kernels that are older or newer than the one that the models play.

use std::io;
use std::sync::Arc;

use bellpull::verbs::{DeviceEvent, DeviceOptions, Fault};
use bellpull_hw_specs::uverbs::{Attr, IoctlHdr, attr, cmd, method, object};
use bellpull_models::{Model, ModelOptions, boot};
use bellpull_providers::open_model;
use bellpull_providers::seam::{Kernel, Observer, Protection};
use bellpull_tests::Outcome;
use memmap2::MmapRaw;
use zerocopy::FromBytes;

use crate::events::next_event;
use crate::rig::Rig;

/// Gives the errno for a method and its first attribute, if that kernel refuses them.
type Refusal = fn((u16, u16), Attr) -> Option<i32>;

#[derive(Debug)]
struct Vintage(Arc<dyn Kernel>, Refusal);

// SAFETY: the model does all that is done, and a command that is refused here does nothing.
unsafe impl Kernel for Vintage {
    fn attribute(&self, path: &str) -> io::Result<String> {
        self.0.attribute(path)
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (header, attrs) = IoctlHdr::read_from_prefix(message).expect("a header");
        let (first, _) = Attr::read_from_prefix(attrs).expect("an attribute");
        match self.1((header.object_id, header.method_id), first) {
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

fn opens_and_hears_events(rig: &Rig, refusal: Refusal) -> Outcome {
    let model = Model::named(&rig.near.label).expect("a model");
    let kernel = boot(model, &ModelOptions::default(), false)?.open()?;
    let (vintage, options) = (Arc::new(Vintage(kernel.clone(), refusal)), DeviceOptions::default());
    let device = open_model(model.name(), model.driver(), Model::ABI_VERSION, vintage, &options)?;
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
    opens_and_hears_events(rig, |called, first| {
        let is_command = called == (object::DEVICE, method::INVOKE_WRITE);
        let asks = (first.attr_id, first.data) == (attr::WRITE_CMD, cmd::GET_CONTEXT.into());
        (is_command && asks).then_some(libc::EBADF)
    })
}
