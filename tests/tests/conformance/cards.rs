//! Cards that are full, have few doorbell pages, or run on an older kernel.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bellpull::verbs::{
    Access, CqOptions, Device, DeviceEvent, DeviceOptions, Fault, Operation, QpOptions, Region,
    Remote, Request, Sink, Status,
};
use bellpull::{Engine, EngineOptions, Error, ErrorKind};
use bellpull_hw_specs::uverbs::{Attr, CreateCq, IoctlHdr, attr, cmd, object};
use bellpull_models::{Machine, Model, ModelOptions, boot};
use bellpull_providers::seam::{Kernel, Observer, Protection};
use bellpull_tests::{Outcome, PATIENCE};
use memmap2::MmapRaw;
use zerocopy::FromBytes;

use crate::events::next_event;
use crate::rig::{ALL_RIGHTS, End, Rig};

/// One model, which several `Device`s share as processes share a card.
struct Card {
    model: Model,
    machine: Arc<dyn Machine>,
}

impl Card {
    fn boot(rig: &Rig, variants: &str) -> Outcome<Self> {
        let model = Model::named(&rig.near.label).expect("a model");
        let mut options = ModelOptions::default();
        options.vary(variants)?;
        Ok(Self { model, machine: boot(model, &options, false)? })
    }

    fn open(&self) -> bellpull::Result<Device> {
        self.open_filtered(|_| Ok(()))
    }

    /// Opens it through a kernel that asks `filter` before it runs each command.
    fn open_filtered(&self, filter: impl Filter) -> bellpull::Result<Device> {
        let kernel = self.machine.clone().open().expect("the model's node");
        let kernel = Arc::new(Filtered { kernel, filter: Box::new(filter) });
        let (name, driver) = (self.model.name(), self.model.driver());
        bellpull_providers::open_model(
            name,
            driver,
            Model::ABI_VERSION,
            kernel,
            &DeviceOptions::default(),
        )
    }
}

/// As much of a command as these cases look at.
#[derive(Clone, Copy)]
struct Command {
    /// The object of its ioctl method.
    object: u16,
    /// The interrupt vector, if it is the write-style command that creates a completion queue.
    cq_vector: Option<u32>,
}

/// Lets a command through, or refuses it with an errno.
trait Filter: Fn(Command) -> Result<(), i32> + Send + Sync + 'static {}

impl<F: Fn(Command) -> Result<(), i32> + Send + Sync + 'static> Filter for F {}

struct Filtered {
    kernel: Arc<dyn Kernel>,
    filter: Box<dyn Filter>,
}

impl std::fmt::Debug for Filtered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.kernel.fmt(f)
    }
}

// SAFETY: the model does all that is done, and a command that is refused here does nothing.
unsafe impl Kernel for Filtered {
    fn attribute(&self, path: &str) -> io::Result<String> {
        self.kernel.attribute(path)
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (header, attrs) = IoctlHdr::read_from_prefix(message).expect("a header");
        let data = |id| {
            let mut attrs = attrs.chunks(size_of::<Attr>()).flat_map(Attr::read_from_bytes);
            attrs.find(|attr| attr.attr_id == id).map(|attr| attr.data as usize)
        };
        let creates_cq = header.object_id == object::DEVICE
            && data(attr::WRITE_CMD) == Some(cmd::CREATE_CQ as usize);
        let cq_vector = data(attr::CORE_IN).filter(|_| creates_cq).map(|request| {
            let request = std::ptr::with_exposed_provenance::<CreateCq>(request);
            // SAFETY: the caller vouches for the pointers in the message.
            unsafe { request.read_unaligned() }.comp_vector
        });
        (self.filter)(Command { object: header.object_id, cq_vector })
            .map_err(io::Error::from_raw_os_error)?;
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

/// Checks that an error names what ran out, and gives none of the remedies for other shortages.
#[track_caller]
fn assert_exhausted(error: &Error, words: &str) {
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{text}");
    assert!(text.contains(words), "{text}");
    assert!(!["ulimit", "max_peers"].iter().any(|wrong| text.contains(wrong)), "{text}");
}

fn worker_error(device: Device) -> Error {
    let engine = Engine::with_devices(vec![device], &EngineOptions::default());
    engine.and_then(|engine| engine.worker()).map(drop).unwrap_err()
}

/// Connects two new queue pairs, and has a send wake the receiver.
fn assert_talk(near: &Device, far: &Device) -> Outcome<[End; 2]> {
    let options = QpOptions::default();
    let (mut a, mut b) = (End::new(near.clone(), &options)?, End::new(far.clone(), &options)?);
    a.connect(&mut b)?;
    b.qp().post_receive(1, ())?;
    b.cq.arm()?;
    a.qp().post(Request::send(()))?;
    assert!(crate::events::is_readable(&b.cq, bellpull_tests::PATIENCE));
    assert_eq!([a.next().status, b.next().status], [Status::Success; 2]);
    Ok([a, b])
}

pub fn a_full_card_names_what_ran_out(rig: &Rig) -> Outcome {
    let device = Card::boot(rig, "objects=2")?.open()?;
    let (domain, region) = (device.create_pd()?, Region::new(8)?);

    let create_cq = || device.create_cq(&CqOptions::default());
    let (mut cq, spare) = (create_cq()?, create_cq()?);
    assert_exhausted(&create_cq().unwrap_err(), "2 completion queues");
    assert_exhausted(&worker_error(device.clone()), "2 completion queues");
    drop(spare);
    create_cq()?;

    let options = QpOptions::default();
    let [_, spare] = [cq.create_qp(&domain, &options)?, cq.create_qp(&domain, &options)?];
    assert_exhausted(&cq.create_qp(&domain, &options).unwrap_err(), "2 queue pairs");
    cq.destroy_qp(spare)?;
    cq.create_qp(&domain, &options)?;

    let register = || domain.register(&region, .., Access::WRITE);
    let (_kept, spare) = (register()?, register()?);
    assert_exhausted(&register().unwrap_err(), "2 memory registrations");
    spare.revoke()?;
    Ok(register().map(drop)?)
}

/// A full bnxt and a removed card both answer EIO.
pub fn a_removed_card_says_that_it_has_failed(rig: &Rig) -> Outcome {
    let device = rig.near.open()?;
    assert!(device.failure().is_none());
    device.inject(Fault::Removal)?;
    assert_eq!(device.next_event()?, Some(DeviceEvent::DeviceFailed));
    assert_eq!(device.failure().map(|error| error.kind()), Some(ErrorKind::DeviceFailed));
    Ok(())
}

pub fn strong_ordering_keeps_a_flag_behind_its_data(rig: &Rig) -> Outcome {
    let card = Card::boot(rig, "adaptive-routing")?;
    let end = || End::new(card.open()?, &QpOptions::default());
    let (mut a, mut b) = (end()?, end()?);
    a.connect(&mut b)?;
    assert!(a.device.capabilities().strong_order);
    let target = b.memory(&[0; 16], Access::WRITE)?;
    for round in 1..=64u64 {
        let (word, start) = (round.to_ne_bytes(), Instant::now());
        a.qp().post(Request::write(&word, target.remote()).signaled(false))?;
        a.qp().post(Request::write(&word, target.remote().at(8)).strongly_ordered())?;
        a.expect(0, Operation::Write, 8);
        while target.word(1) != round {
            assert!(start.elapsed() < PATIENCE, "the flag never lands");
            std::thread::yield_now();
        }
        assert_eq!(target.word(0), round);
    }
    Ok(())
}

pub fn a_removed_card_is_not_called_full(rig: &Rig) -> Outcome {
    let card = Card::boot(rig, "")?;
    let (device, region) = (card.open()?, Region::new(8)?);
    let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
    card.machine.clone().open()?.inject(Fault::Removal)?;
    let errors = [
        device.create_pd().unwrap_err(),
        device.create_cq(&CqOptions::default()).unwrap_err(),
        cq.create_qp(&domain, &QpOptions::default()).unwrap_err(),
        domain.register(&region, .., Access::WRITE).unwrap_err(),
    ];
    assert_eq!(errors.each_ref().map(Error::kind), [ErrorKind::DeviceFailed; 4], "{errors:?}");
    Ok(())
}

pub fn one_doorbell_page_serves_one_process(rig: &Rig) -> Outcome {
    let card = Card::boot(rig, "doorbell-pages=1")?;
    let first = card.open()?;
    let ends = assert_talk(&first, &first)?;

    let second = card.open()?;
    let error = second.create_cq(&CqOptions::default()).unwrap_err();
    assert_exhausted(&error, "no doorbell page");
    assert_exhausted(&worker_error(second.clone()), "no doorbell page");
    drop((first, ends));
    assert_talk(&second, &second).map(drop)
}

pub fn many_queues_leave_doorbell_pages_for_others(rig: &Rig) -> Outcome {
    let card = Card::boot(rig, "doorbell-pages=10")?;
    let greedy = card.open()?;
    let queues: Result<Vec<_>, _> =
        (0..20).map(|_| greedy.create_cq(&CqOptions::with_depth(1))).collect();
    let _queues = queues?;
    assert_talk(&greedy, &card.open()?).map(drop)
}

pub fn completion_queues_spread_over_the_vectors(rig: &Rig) -> Outcome {
    let used = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = used.clone();
    let card = Card::boot(rig, "")?;
    let device = card.open_filtered(move |command: Command| {
        seen.lock().unwrap().extend(command.cq_vector);
        Ok(())
    })?;
    (0..4).try_for_each(|_| device.create_cq(&CqOptions::default()).map(drop))?;
    let used = used.lock().unwrap().clone();
    assert_eq!(used, BTreeSet::from([0, 1, 2, 3]));

    // mlx5 gets a vector's interrupt when it is first used, and the host may have none left.
    let device = card.open_filtered(|command: Command| match command.cq_vector {
        Some(1..) => Err(libc::ENOSPC),
        _ => Ok(()),
    })?;
    (0..2).try_for_each(|_| assert_talk(&device, &device).map(drop))
}

pub fn the_advertised_limits_can_be_had(rig: &Rig) -> Outcome {
    let device = rig.near.open()?;
    let (capabilities, domain) = (device.capabilities(), device.create_pd()?);
    let mut cq = device.create_cq(&CqOptions::with_depth(4 * capabilities.max_queue_depth))?;
    let [mut deepest, mut widest] = [(); 2].map(|()| QpOptions::default());
    deepest.limits.send_depth = capabilities.max_queue_depth;
    deepest.limits.receive_depth = capabilities.max_queue_depth;
    widest.limits.send_segments = capabilities.max_segments;
    widest.limits.receive_segments = capabilities.max_segments;
    widest.limits.inline = capabilities.max_inline;
    for options in [deepest, widest] {
        let id = cq.create_qp(&domain, &options)?;
        assert_eq!(cq.qp(id)?.limits(), options.limits);
    }
    Ok(())
}

/// The attribute for a UAR index beyond 16 bits came with Linux 6.11.
pub fn a_high_uar_on_an_older_kernel_is_explained(rig: &Rig) -> Outcome {
    let older_kernel = |command: Command| match command.object {
        object::CQ => Err(libc::EPROTONOSUPPORT),
        _ => Ok(()),
    };
    let device = Card::boot(rig, "high-uars")?.open_filtered(older_kernel)?;
    assert_exhausted(&worker_error(device), "Linux 6.11");

    let device = Card::boot(rig, "")?.open_filtered(older_kernel)?;
    assert_talk(&device, &device).map(drop)
}

/// A ConnectX looks at the lkey of a read or an atomic only when the response arrives.
pub fn a_local_protection_error_may_have_applied(rig: &Rig) -> Outcome {
    for (rights, status, word) in
        [(ALL_RIGHTS, Status::LocalProtection, 5), (Access::READ, Status::RemoteAccess, 0)]
    {
        let (mut a, b) = rig.pair()?;
        let (local, target) = (a.memory(&[1; 8], Access::NONE)?, b.memory(&[0; 8], rights)?);
        // SAFETY: the key is that of no memory, so the device writes none.
        let sink = unsafe { Sink::from_raw(local.remote().address, 8, !local.local_key()) };
        a.qp().post(Request::fetch_add(sink, target.remote(), 5))?;
        assert_eq!((a.next().status, target.word(0), local.bytes()), (status, word, vec![1; 8]));
        let text = a.qp().failure().expect("a failure").to_string();
        assert_eq!(text.contains("may have been applied"), word == 5, "{text}");
    }
    Ok(())
}

pub fn a_hidden_msn_table_is_refused(rig: &Rig) -> Outcome {
    let card = Card::boot(rig, "hidden-msn-table")?;
    if card.model == Model::BnxtP5 {
        // On such a kernel a Thor has the PSN table.
        let device = card.open()?;
        return assert_talk(&device, &device).map(drop);
    }
    let refusal = card.open().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    let text = refusal.to_string();
    assert!(text.contains("MSN table") && text.contains("use Linux 6.11"), "{text}");
    Ok(())
}

/// bnxt_re raises `QP_ACCESS_ERR` when retries run out, as it does when a peer uses a bad key.
pub fn a_timeout_is_not_called_an_access_error(rig: &Rig) -> Outcome {
    for polled_first in [false, true] {
        let (mut a, b) = rig.pair_with(|options| {
            options.path_settings.ack_timeout = Some(std::time::Duration::from_millis(1));
        })?;
        drop(b);
        a.qp().post(Request::write((), Remote::default()))?;
        if polled_first {
            assert_eq!(a.next().status, Status::RetriesExceeded);
        }
        let expected = DeviceEvent::QueuePairFailed(a.id, Status::RetriesExceeded);
        assert_eq!(next_event(&a.device)?, expected);
    }
    Ok(())
}

/// The failed request and the terminal entry fill this ring to its last place, and none is lost.
pub fn the_smallest_ring_is_not_called_overrun(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (rig.near.end(|_| {})?, rig.far.end(|_| {})?);
    let mut options = QpOptions::default();
    (options.limits.send_depth, options.limits.receive_depth) = (1, 0);
    a.cq = a.device.create_cq(&CqOptions::with_depth(1))?;
    a.id = a.cq.create_qp(&a.domain, &options)?;
    a.connect(&mut b)?;
    a.qp().post(Request::write(b"no key", Remote::default()))?;
    next_event(&a.device)?;
    a.qp().abort()?;
    assert_eq!(a.next().status, Status::RemoteAccess);
    a.expect_nothing();
    Ok(())
}
