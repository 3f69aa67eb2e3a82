//! What programs may rely on, though no signature shows it.

use std::io;

use bellpull::verbs::{self, DeviceKind, DeviceOptions};
use bellpull::*;

macro_rules! each_is {
    ($($bound:path),+: $($type:ty),+) => {
        const _: () = {
            const fn check<T: $($bound +)+ 'static>() {}
            $(check::<$type>();)+
        };
    };
}

each_is!(Send, Sync: Engine, Memory, DmaBufMemory, Grant, RemoteKey, Listener, Server, Pool);
each_is!(Send, Sync: Allocation, Error, BufferError, Buffer, BufferPool, PeerId, Counter);
each_is!(Send, Sync: verbs::Device, verbs::ProtectionDomain, verbs::Region, verbs::Registration);
each_is!(Send, Sync: verbs::FrozenBuffer, verbs::DmaBuf, verbs::Endpoint, verbs::Completion);
each_is!(Send, Sync: View<'static>, Span<'static>);
each_is!(Clone, Send, Sync: Interrupter);
#[cfg(feature = "tokio")]
each_is!(Clone, Send, Sync: bellpull::tokio::SharedWorker);
each_is!(Send, Sync: Request<PeerId>, Request<RemoteKey>);
each_is!(Send: Peer<'static>);
each_is!(Send: Worker, Incoming, Team, Symmetric, Request<Buffer>, verbs::CompletionQueue);

#[test]
fn an_error_survives_being_an_io_error() {
    let error = io::Error::from(verbs::open(&DeviceOptions::named("nothing")).unwrap_err());
    assert_eq!(error.kind(), io::ErrorKind::NotFound);
    assert_eq!(error.downcast::<Error>().unwrap().kind(), ErrorKind::NotFound);
}

#[test]
fn a_listing_heeds_its_options() {
    let soft = |change: fn(&mut DeviceOptions)| {
        let mut options = DeviceOptions::default();
        change(&mut options);
        let mut devices = verbs::devices(&options).map_err(|error| error.kind())?.into_iter();
        let soft = devices.find(|device| device.kind == DeviceKind::Embedded).unwrap();
        Ok(soft.unusable.map(|why| why.kind()))
    };
    assert_eq!(soft(|_| {}), Ok(None));
    assert_eq!(soft(|it| it.capture = Some("/dev/null/never.pcap".into())), Ok(None));
    assert_eq!(soft(|it| it.require_hardware = true), Ok(Some(ErrorKind::Unsupported)));
    assert_eq!(soft(|it| it.loss = Some(2.0)), Err(ErrorKind::InvalidInput));
}
