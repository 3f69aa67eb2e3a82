//! rdma_cm on `soft`, whose connection manager runs beside its transport.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bellpull_base::ErrorExt;
use bellpull_base::os::Notifier;
use bellpull_roce as roce;
use bellpull_roce::cm::{self, Channel, Cm, Event, IdOptions, Terms, reason};

use super::context::Context;
use crate::provider::cm::{AgreedPath, CmEvent, CmId, Offer, Place, Route};
use crate::provider::{AddressVector, GlobalRoute};
use crate::verbs::{Mtu, PathSettings};
use crate::{Error, Result};

/// The event that ends a resolution, which here takes no time.
const RESOLVED: u32 = 0;

#[derive(Debug)]
pub(super) struct Id {
    /// Gone once it is closed, when their numbers may pass to others.
    open: Option<(Channel, cm::Id)>,
    notifier: Arc<Notifier>,
    context: Arc<Context>,
}

impl Id {
    pub fn create(context: Arc<Context>) -> Result<Self> {
        // As on a kernel device, so that a server which works here works there too.
        let options = IdOptions { mutes_requests: true, ..IdOptions::default() };
        let create = |cm: &mut Cm<'_>, channel| cm.create_id(channel, options);
        Self::on_new_channel(&context, create).map_err(|it| Error::os("create an rdma_cm id", it))
    }

    /// Opens a channel for the id that `place` puts on it.
    fn on_new_channel(
        context: &Arc<Context>,
        place: impl FnOnce(&mut Cm<'_>, Channel) -> Result<cm::Id, cm::Error>,
    ) -> io::Result<Self> {
        let notifier = Arc::new(Notifier::new().map_err(|error| match error.raw_os_error() {
            Some(errno) => io::Error::from_raw_os_error(errno),
            None => error.into(),
        })?);
        let mut nic = context.lock()?;
        let mut cm = nic.cm();
        let channel = cm.open_channel(notifier.clone());
        let id = place(&mut cm, channel).inspect_err(|_| cm.close_channel(channel));
        Ok(Self {
            open: Some((channel, id.map_err(as_linux)?)),
            notifier,
            context: context.clone(),
        })
    }

    /// Makes a call under the device's lock.
    fn call<T>(
        &self,
        call: impl FnOnce(&mut Cm<'_>, cm::Id) -> Result<T, cm::Error>,
    ) -> io::Result<T> {
        let (_, id) = self.open.ok_or(io::ErrorKind::NotConnected)?;
        call(&mut self.context.lock()?.cm(), id).map_err(as_linux)
    }

    /// Moves the id of a request from this listener's channel to one of its own.
    fn adopt(&self, id: cm::Id) -> io::Result<Box<dyn CmId>> {
        let adopted = Self::on_new_channel(&self.context, |cm, to| cm.migrate(id, to).map(|()| id));
        if adopted.is_err() {
            self.context.lock()?.cm().destroy_id(id);
        }
        Ok(Box::new(adopted?))
    }

    /// `None` for an event that asks nothing of us.
    fn translate(&self, id: cm::Id, event: Event) -> Option<CmEvent> {
        Some(match event {
            Event::Posted { kind: RESOLVED, .. } => CmEvent::Resolved(Ok(())),
            Event::Request { terms, .. } => CmEvent::Request(self.adopt(id), offer_in(terms)),
            Event::Reply(terms) => CmEvent::Reply(offer_in(terms)),
            Event::Established => CmEvent::Established,
            Event::Rejected { reason, private_data } => CmEvent::Rejected { reason, private_data },
            Event::Unreachable(why) => CmEvent::Unanswered(why.to_string()),
            Event::Disconnected { timed_out: false } => CmEvent::Disconnected,
            Event::Disconnected { timed_out: true } => {
                CmEvent::Unanswered(cm::Unreachable::Silent.to_string())
            }
            _ => return None,
        })
    }
}

impl CmId for Id {
    fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        self.call(|cm, id| cm.bind(id, address))
    }

    fn listen(&mut self) -> io::Result<()> {
        self.call(|cm, id| cm.listen(id, 0))
    }

    fn resolve(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        settings: &PathSettings,
    ) -> io::Result<()> {
        self.call(|cm, id| {
            let options = cm.options(id)?;
            options.traffic_class = settings.traffic_class.unwrap_or(0);
            options.ack_timeout = settings.timeout_code();
            let cap = settings.mtu.and_then(|mtu| roce::Mtu::from_code(mtu.code()));
            options.max_mtu = cap.unwrap_or(options.max_mtu);
            cm.resolve(id, source, peer)?;
            cm.post(id, RESOLVED, 0);
            Ok(())
        })
    }

    fn route(&self) -> io::Result<Route> {
        self.call(|cm, id| {
            let local = cm.local_addr(id).ok_or(cm::Error::Unknown)?;
            let (peer, path) =
                (cm.peer_addr(id).unwrap_or(local), cm.agreement(id).map(|it| it.path));
            let place = cm.gid(id).map_or(Place::EveryDevice, |_| Place::Port {
                number: 1,
                mtu: path.and_then(|path| Mtu::from_code(path.mtu.code())),
            });
            Ok(Route { local, peer, place })
        })
    }

    fn path(&self) -> io::Result<AgreedPath> {
        let (agreed, own) = self.call(|cm, id| {
            let is_due =
                matches!(cm.state(id), Some(cm::State::ReqReceived | cm::State::RepReceived));
            let known = cm.agreement(id).zip(cm.gid(id).cloned()).filter(|_| is_due);
            known.ok_or(cm::Error::WrongState("has ended"))
        })?;
        let index = self.context.device.gids().iter().position(|local| *local == own);
        let route = GlobalRoute {
            local_index: (index.and_then(|index| index.try_into().ok()))
                .ok_or_else(|| io::Error::other("the GID table lacks the path's address"))?,
            local: agreed.path.source.octets().into(),
            remote: agreed.path.destination.octets().into(),
            traffic_class: agreed.path.traffic_class,
            flow_label: agreed.flow_label,
        };
        Ok(AgreedPath {
            vector: AddressVector {
                port: 1,
                remote_lid: agreed.path.dlid,
                route: Some(route),
                service_level: 0,
                source_path_bits: 0,
                static_rate: 0,
                resolve_timeout: Duration::ZERO,
            },
            local: route.local,
            remote: route.remote,
            mtu: Mtu::from_code(agreed.path.mtu.code())
                .ok_or_else(|| io::Error::other("the path has no valid MTU"))?,
            remote_number: agreed.path.dest_qp,
            send_psn: agreed.send_psn.get(),
            receive_psn: agreed.recv_psn.get(),
            timeout: agreed.ack_timeout,
            partition_key: agreed.path.pkey,
            partition_index: 0,
        })
    }

    fn connect(&mut self, offer: &Offer) -> io::Result<()> {
        self.call(|cm, id| cm.connect(id, &terms_of(offer)))
    }

    fn accept(&mut self, offer: &Offer) -> io::Result<()> {
        self.call(|cm, id| cm.accept(id, &terms_of(offer)))
    }

    fn confirm(&mut self) -> io::Result<()> {
        self.call(|cm, id| cm.establish(id))
    }

    fn notify(&mut self) -> io::Result<()> {
        self.confirm()
    }

    fn reject(&mut self, private_data: &[u8]) -> io::Result<()> {
        self.call(|cm, id| cm.reject(id, reason::CONSUMER_DEFINED, private_data))
    }

    fn disconnect(&mut self) -> io::Result<()> {
        self.call(|cm, id| cm.disconnect(id))
    }

    fn close(&mut self) {
        if let Some((channel, _)) = self.open.take()
            && !self.context.device.is_inherited()
        {
            self.context.device.lock().cm().close_channel(channel);
        }
    }

    fn next_event(&mut self) -> io::Result<Option<CmEvent>> {
        let Some((channel, _)) = self.open else { return Ok(None) };
        if self.context.device.progress() == roce::Progress::Manual {
            self.context.device.poll();
        }
        while let Some((id, event)) = self.call(|cm, _| Ok(cm.next_event(channel)))? {
            if let Some(event) = self.translate(id, event) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn sleep(&self, timeout: Duration) -> io::Result<()> {
        self.context.device.sleep(self.as_fd(), timeout);
        Ok(())
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.close();
    }
}

fn as_linux(error: cm::Error) -> io::Error {
    io::Error::from_raw_os_error(match error {
        cm::Error::Unknown | cm::Error::WrongState(_) | cm::Error::TooLong(_) => libc::EINVAL,
        cm::Error::InUse { .. } => libc::EADDRINUSE,
        cm::Error::NotLocal(_) => libc::EADDRNOTAVAIL,
        cm::Error::NoRoute(_) => libc::ENETUNREACH,
        cm::Error::Exhausted(_) => libc::ENOMEM,
        cm::Error::Socket(_, cause) => return cause,
        cm::Error::BadAddress(_) => return error.into(),
    })
}

fn terms_of(offer: &Offer) -> Terms {
    Terms {
        qpn: offer.qp_number,
        qkey: 0,
        responder_resources: offer.reads_in,
        initiator_depth: offer.reads_out,
        retries: offer.retries,
        rnr_retries: offer.rnr_retries,
        flow_control: false,
        srq: offer.has_srq,
        private_data: offer.private_data.clone(),
    }
}

fn offer_in(terms: Terms) -> Offer {
    Offer {
        qp_number: terms.qpn,
        has_srq: terms.srq,
        reads_in: terms.responder_resources,
        reads_out: terms.initiator_depth,
        retries: terms.retries,
        rnr_retries: terms.rnr_retries,
        private_data: terms.private_data,
    }
}
