//! A NIC that skips, repeats or reorders completions, played by editing a model's ring.

use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bellpull::verbs::{
    CqOptions, Device, DeviceOptions, Fault, QpOptions, Remote, Request, Status,
};
use bellpull::{Engine, ErrorKind};
use bellpull_base::racy;
use bellpull_hw_specs::mlx5::{CQE_OPCODE_SHIFT, Cqe64, cqe_opcode};
use bellpull_hw_specs::uverbs::{Attr, IoctlHdr, attr, cmd};
use bellpull_models::{Model, ModelOptions, boot};
use bellpull_providers::seam::{Kernel, Observer, Protection};
use bellpull_tests::{Outcome, PATIENCE, cases};
use memmap2::MmapRaw;
use zerocopy::FromBytes;

use crate::Cases;
use crate::rig::{Setting, Visit, assert_error, until};

/// A bnxt's entries say how far it has come, so for it a skip or a repeat is no fault.
pub const MLX5: Cases = cases![
    an_entry_out_of_turn_ends_every_operation_with_its_own_buffer,
    a_repeat_does_not_pass_for_the_request_that_took_its_place,
];

type Entry = [u8; size_of::<Cqe64>()];

/// Stands before a model, and learns where the latest completion ring lies.
#[derive(Debug)]
struct Spy {
    kernel: Arc<dyn Kernel>,
    ring: AtomicUsize,
}

// SAFETY: the model does all that is done.
unsafe impl Kernel for Spy {
    fn attribute(&self, path: &str) -> io::Result<String> {
        self.kernel.attribute(path)
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let data = |id| {
            let attrs = message[size_of::<IoctlHdr>()..].chunks(size_of::<Attr>());
            let mut attrs = attrs.flat_map(Attr::read_from_bytes);
            attrs.find(|attr| attr.attr_id == id).map(|attr| attr.data as usize)
        };
        if data(attr::WRITE_CMD) == Some(cmd::CREATE_CQ as usize)
            && let Some(request) = data(attr::UHW_IN)
        {
            let request = std::ptr::with_exposed_provenance::<usize>(request);
            // SAFETY: the caller vouches for the request, which starts with the ring's address.
            self.ring.store(unsafe { request.read_unaligned() }, Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { self.kernel.ioctl(message) }
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        self.kernel.map(offset, len, protection)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        self.kernel.observer()
    }
}

impl Spy {
    fn open() -> Outcome<(Device, Arc<Self>)> {
        let (model, options) = (Model::Mlx5, DeviceOptions::default());
        let kernel = boot(model, &ModelOptions::default(), false)?.open()?;
        let spy = Arc::new(Self { kernel, ring: 0.into() });
        let (name, driver) = (model.name(), model.driver());
        Ok((
            bellpull_providers::open_model(
                name,
                driver,
                Model::ABI_VERSION,
                spy.clone(),
                &options,
            )?,
            spy,
        ))
    }

    fn place(&self, index: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.ring.load(Relaxed) + index * size_of::<Entry>())
    }

    /// The entries that the NIC has written.
    fn entries(&self) -> Vec<Entry> {
        let read = |index| {
            let mut entry = [0; _];
            // SAFETY: each case keeps its ring alive, and fills only the start of it.
            unsafe { racy::read(self.place(index), &mut entry) };
            entry
        };
        let opcode = |entry: Entry| entry[offset_of!(Cqe64, op_own)] >> CQE_OPCODE_SHIFT;
        let count = (0..).take_while(|&index| opcode(read(index)) != cqe_opcode::INVALID).count();
        (0..count).map(read).collect()
    }

    fn forge(&self, index: usize, entry: &Entry) {
        // SAFETY: as in `entries`.
        unsafe { racy::write(self.place(index), entry) };
    }
}

fn an_entry_out_of_turn_ends_every_operation_with_its_own_buffer(setting: &Setting) -> Outcome {
    let site = setting.site()?;
    site.memory.write(0, &[10, 11, 12])?;
    // The order in which three gets are reported, and how many of them can be believed.
    for (order, believed) in [([1, 2, 2], 0), ([0, 2, 1], 1), ([0, 1, 1], 2), ([0, 1, 2], 3)] {
        let (device, spy) = Spy::open()?;
        let mut worker = Engine::with_devices(vec![device], &setting.options())?.worker()?;
        let (visit, pool) =
            (Visit::new(&mut worker, site.address())?, worker.engine().create_buffers(3, 1)?);
        visit.assert_works(&mut worker)?;
        let (first, mut gets) = (spy.entries().len(), Vec::new());
        while let Some(buffer) = pool.take() {
            let (address, mut peer) = (buffer.as_ptr(), worker.peer(visit.id)?);
            gets.push((address, peer.get(&visit.key, gets.len(), buffer).start()?));
        }
        until("the NIC has reported them", || spy.entries().len() == first + 3);
        let honest = spy.entries().split_off(first);
        (first..).zip(order).for_each(|(index, get)| spy.forge(index, &honest[get]));

        for (index, (address, request)) in gets.into_iter().enumerate() {
            let buffer = match worker.wait(request) {
                Ok(buffer) => {
                    assert_eq!((index < believed, buffer[0]), (true, 10 + index as u8));
                    Some(buffer)
                }
                Err(failed) => {
                    assert_error(&failed.error, ErrorKind::DeviceFailed, &["out of turn"]);
                    assert!(index >= believed && failed.error.may_have_applied(), "{order:?}");
                    failed.buffer
                }
            };
            assert_eq!(buffer.map(|buffer| buffer.as_ptr()), Some(address), "{order:?}");
        }
        assert_eq!((pool.available(), worker.flush().is_ok()), (3, believed == 3));
        site.assert_serves(&mut worker)?;
    }
    Ok(())
}

/// The ring has one entry, so the two requests differ only in their laps.
fn a_repeat_does_not_pass_for_the_request_that_took_its_place(_: &Setting) -> Outcome {
    let ((device, spy), mut options) = (Spy::open()?, QpOptions::default());
    (options.limits.send_depth, options.limits.receive_depth, options.limits.inline) = (1, 0, 0);
    let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
    let id = cq.create_qp(&domain, &options)?;
    let itself = cq.qp(id)?.endpoint().clone();
    cq.qp(id)?.connect(&itself)?;
    cq.qp(id)?.post(Request::write((), Remote::default()))?;
    assert_eq!(cq.wait(PATIENCE)?.map(|done| done.status), Some(Status::Success));

    // Nothing can complete from here on.
    spy.kernel.inject(Fault::PortDown)?;
    cq.qp(id)?.post(Request::send(domain.create_buffers(1, 8)?.take().unwrap()).id(2))?;
    spy.forge(1, &spy.entries()[0]);
    assert_error(&cq.poll().unwrap_err(), ErrorKind::DeviceFailed, &["out of turn"]);
    let done = cq.poll()?.expect("a flush");
    assert_eq!((done.id, done.status, done.buffer.is_some()), (2, Status::Flushed, true));
    assert!(cq.poll()?.is_none());
    Ok(())
}
