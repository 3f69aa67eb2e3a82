//! What a provider says to its kernel while it tears down, and what it makes of a refusal.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use bellpull::ErrorKind;
use bellpull::verbs::{Access, Device, DeviceOptions, Fault, QpOptions, Region, Remote, Request};
use bellpull_models::{Model, ModelOptions, boot};
use bellpull_providers::seam::{Kernel, Observer, Protection};
use bellpull_tests::{Outcome, PATIENCE};
use memmap2::MmapRaw;

use crate::events::is_readable;
use crate::rig::{End, Rig};

/// Stands between a provider and a model.
#[derive(Debug)]
pub struct Meddler {
    kernel: Arc<dyn Kernel>,
    /// How many of the next commands get EIO.
    pub to_refuse: AtomicU32,
    /// Whether the next command succeeds without being done. It must have no response, and the
    /// device no work.
    pub swallow: AtomicBool,
    /// How many commands the model has failed.
    failed: AtomicU32,
    pub doorbells: Arc<Doorbells>,
}

/// Carries doorbells to a model.
#[derive(Debug)]
pub struct Doorbells {
    model: Arc<dyn Observer>,
    /// The bits to set in the next one.
    pub noise: AtomicU64,
}

impl Observer for Doorbells {
    fn stored(&self, offset: u64, first: [u8; 8], len: usize) {
        let word = u64::from_le_bytes(first) | self.noise.swap(0, Relaxed);
        self.model.stored(offset, word.to_le_bytes(), len);
    }
}

// SAFETY: the model does all that is done, and a command that is refused here does nothing.
unsafe impl Kernel for Meddler {
    fn attribute(&self, path: &str) -> io::Result<String> {
        self.kernel.attribute(path)
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        if self.to_refuse.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if self.swallow.swap(false, Relaxed) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let result = unsafe { self.kernel.ioctl(message) };
        self.failed.fetch_add(result.is_err().into(), Relaxed);
        result
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        self.kernel.map(offset, len, protection)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        Some(self.doorbells.clone())
    }
}

pub fn open(rig: &Rig) -> Outcome<(Device, Arc<Meddler>)> {
    let model = Model::named(&rig.near.label).expect("a model");
    let kernel = boot(model, &ModelOptions::default(), false)?.open()?;
    let doorbells = Arc::new(Doorbells { model: kernel.observer().unwrap(), noise: 0.into() });
    let (to_refuse, swallow, failed) = Default::default();
    let meddler = Arc::new(Meddler { kernel, to_refuse, swallow, failed, doorbells });
    let (name, driver, options) = (model.name(), model.driver(), DeviceOptions::default());
    Ok((
        bellpull_providers::open_model(
            name,
            driver,
            Model::ABI_VERSION,
            meddler.clone(),
            &options,
        )?,
        meddler,
    ))
}

/// None names an object that is busy, or one that is gone and whose handle may be another's.
pub fn no_command_fails(rig: &Rig) -> Outcome {
    let (device, meddler) = open(rig)?;
    let (mut a, mut b) = (End::new(device, &QpOptions::default())?, rig.far.end(|_| {})?);
    a.connect(&mut b)?;
    meddler.failed.store(0, Relaxed);

    // The destruction is the first to see this failure.
    a.cq.arm()?;
    a.qp().post(Request::write(b"no key", Remote::default()))?;
    assert!(is_readable(&a.cq, PATIENCE));
    a.cq.destroy_qp(a.id)?;
    drop(a);
    assert_eq!((meddler.failed.load(Relaxed), Arc::strong_count(&meddler)), (0, 1));
    Ok(())
}

/// EIO comes from a firmware that refuses, from a device that is being removed, and from one that
/// has been. Only in the last case have the peers lost their rights.
pub fn refusal_is_not_removal(rig: &Rig) -> Outcome {
    let (device, meddler) = open(rig)?;
    let (domain, region) = (device.create_pd()?, Region::new(8)?);
    let [refused, begun, removed] = [(); 3].map(|()| domain.register(&region, .., Access::WRITE));
    meddler.to_refuse.store(1, Relaxed);
    assert_eq!(refused?.revoke().unwrap_err().kind(), ErrorKind::DeviceFailed);
    meddler.to_refuse.store(2, Relaxed);
    assert_eq!(begun?.revoke().unwrap_err().kind(), ErrorKind::DeviceFailed);
    meddler.kernel.inject(Fault::Removal)?;
    Ok(removed?.revoke()?)
}
