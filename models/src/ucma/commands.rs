//! The commands that change an ID.

use std::mem::offset_of;
use std::net::SocketAddr;

use bellpull_hw_specs::ucma::*;
use bellpull_hw_specs::uverbs::{self, qp_type};
use bellpull_providers::seam::Protection;
use bellpull_roce::Mtu;
use bellpull_roce::cm::{self, Id, IdOptions, State, Terms, Transport, reason};
use nix::errno::Errno::*;
use zerocopy::{FromBytes, IntoBytes};

use super::{Call, Context, FileName, Refusal, Result, Route, ensure};

/// Linux lets them pile up for as long as it has memory.
const MOST_OUTCOMES_WAITING: u8 = 64;

impl Call<'_, '_> {
    pub(super) fn create_id(&mut self) -> Result<()> {
        self.need_room(size_of::<CreateIdResp>())?;
        let CreateId { uid, response, ps: space, qp_type, .. } = self.request()?;
        let transport = match (space, qp_type) {
            (port_space::TCP, _) | (port_space::IB, qp_type::RC) => Transport::Reliable,
            (port_space::UDP | port_space::IPOIB, _) | (port_space::IB, qp_type::UD) => {
                Transport::Datagram
            }
            (port_space::IB, _) => {
                return Err(Refusal(EOPNOTSUPP, "the model has RC and UD queue pairs only".into()));
            }
            _ => return Err(Refusal(EINVAL, format!("there is no port space {space:#x}"))),
        };
        let options = IdOptions {
            space,
            transport,
            max_mtu: Mtu::from_code(self.port.active_mtu).unwrap_or(Mtu::MIN),
            pkey: self.port.pkey(0),
            mutes_requests: true,
            ..IdOptions::default()
        };
        let id = self.cm.create_id(self.channel, options)?;
        self.respond(response, &CreateIdResp { id: id.0 })
            .inspect_err(|_| self.cm.destroy_id(id))?;
        self.tables.contexts.insert(id, Context { uid, ..Context::default() });
        Ok(())
    }

    pub(super) fn destroy_id(&mut self) -> Result<()> {
        self.need_room(size_of::<DestroyIdResp>())?;
        let DestroyId { response, id, .. } = self.request()?;
        let id = self.find(id, self.channel)?;
        let is_next = self.cm.peek_event(self.channel).is_some_and(|&(owner, _)| owner == id);
        ensure(!(is_next && self.spares_events), EBUSY, "its event may be about to be taken")?;
        self.cm.destroy_id(id);
        let events_reported = self.tables.contexts.remove(&id).map_or(0, |it| it.events_reported);
        self.respond(response, &DestroyIdResp { events_reported })
    }

    pub(super) fn migrate_id(&mut self) -> Result<()> {
        self.need_room(size_of::<MigrateResp>())?;
        let MigrateId { response, id, fd } = self.request()?;
        let name = FileName::of(self.caller, fd as i32)
            .map_err(|_| Refusal(ENOENT, format!("descriptor {fd} is not open")))?;
        let from = self.tables.channels.get(&name).copied();
        let from = from.ok_or_else(|| Refusal(EINVAL, format!("descriptor {fd} is no channel")))?;
        let id = self.find(id, from)?;
        self.cm.migrate(id, self.channel)?;
        let events_reported = self.context(id).events_reported;
        self.respond(response, &MigrateResp { events_reported })
    }

    pub(super) fn set_option(&mut self) -> Result<()> {
        let SetOption { optval, id, level, optname, optlen } = self.request()?;
        let id = self.id(id)?;
        let wanted = match (level, optname) {
            (level::ID, option::TOS | option::ACK_TIMEOUT) => size_of::<u8>(),
            (level::ID, option::REUSEADDR | option::AFONLY) => size_of::<i32>(),
            (level::IB, 1) => {
                return Err(Refusal(EOPNOTSUPP, "the model takes no path record".into()));
            }
            _ => return Err(Refusal(ENOSYS, format!("level {level} has no option {optname}"))),
        };
        ensure(optlen as usize == wanted, EINVAL, "its value has the wrong size")?;
        let value = self.caller.buffer(optval, wanted, Protection::Read);
        let value = value.map_err(|errno| Refusal(errno, "its value is not readable".into()))?;
        let (byte, is_on) = (value.get::<u8>(0), value.get::<u32>(0) != 0);

        let (is_bound, is_listening) = (self.cm.local_addr(id).is_some(), self.cm.is_listening(id));
        let is_in_use = is_listening || self.cm.peer_addr(id).is_some();
        let options = self.cm.options(id)?;
        match optname {
            option::TOS => options.traffic_class = byte,
            option::REUSEADDR => {
                ensure(
                    !is_bound || is_on && !is_listening,
                    EINVAL,
                    "it is too late for REUSEADDR",
                )?;
                options.reuse_address = is_on;
            }
            option::AFONLY => {
                ensure(!is_in_use, EINVAL, "it is too late for AFONLY")?;
                options.only_ipv6 = is_on;
            }
            _ => {
                let is_reliable = options.transport == Transport::Reliable;
                ensure(is_reliable, EINVAL, "datagrams have no ACK timeout")?;
                // Zero means "never" to this end's queue pair, but cannot be proposed to the peer.
                options.ack_timeout =
                    if byte == 0 { IdOptions::default().ack_timeout } else { byte };
                self.context(id).ack_timeout = Some(byte);
            }
        }
        Ok(())
    }

    pub(super) fn bind_ip(&mut self) -> Result<()> {
        let BindIp { addr, id, .. } = self.request()?;
        let address = ip_address(addr)?;
        self.bind_to(self.id(id)?, address)
    }

    pub(super) fn bind(&mut self) -> Result<()> {
        let Bind { id, addr_size, reserved, addr } = self.request()?;
        ensure(reserved == 0, EINVAL, "a reserved field is set")?;
        let (native, _) = SockAddrIb::read_from_prefix(&addr).unwrap_or_default();
        // With this, librdmacm asks whether the kernel is recent enough for `BIND` and `QUERY`.
        if (native.family, native.address, addr_size)
            == (family::IB, [0; 16], size_of::<SockAddrIb>() as u16)
        {
            let id = self.id(id)?;
            self.check_unbound(id)?;
            self.context(id).is_native = true;
            return Ok(());
        }
        let address = sized_address(&addr, addr_size)?;
        self.bind_to(self.id(id)?, address)
    }

    fn bind_to(&mut self, id: Id, address: SocketAddr) -> Result<()> {
        self.check_unbound(id)?;
        let is_served = !self.is_removed || address.ip().is_unspecified();
        ensure(is_served, ENODEV, "the device has been removed")?;
        Ok(self.cm.bind(id, address)?)
    }

    fn check_unbound(&mut self, id: Id) -> Result<()> {
        let is_bound = self.cm.local_addr(id).is_some() || self.context(id).is_native;
        ensure(!is_bound, EINVAL, "the ID is bound already")
    }

    pub(super) fn listen(&mut self) -> Result<()> {
        let Listen { id, backlog } = self.request()?;
        let id = self.id(id)?;
        ensure(!self.context(id).is_native, EAFNOSUPPORT, NO_NATIVE_ADDRESSES)?;
        Ok(self.cm.listen(id, backlog)?)
    }

    pub(super) fn resolve_ip(&mut self) -> Result<()> {
        let ResolveIp { src_addr, dst_addr, id, .. } = self.request()?;
        let source = (src_addr.family != family::UNSPEC).then(|| ip_address(src_addr));
        self.resolve(id, source.transpose()?, ip_address(dst_addr)?)
    }

    pub(super) fn resolve_addr(&mut self) -> Result<()> {
        let ResolveAddr { id, src_size, dst_size, reserved, src_addr, dst_addr, .. } =
            self.request()?;
        ensure(reserved == 0, EINVAL, "a reserved field is set")?;
        let source = (src_size != 0).then(|| sized_address(&src_addr, src_size));
        self.resolve(id, source.transpose()?, sized_address(&dst_addr, dst_size)?)
    }

    /// A bad binding fails the command. That there is no route comes as an event.
    fn resolve(
        &mut self,
        id: u32,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<()> {
        let id = self.id(id)?;
        let context = self.context(id);
        ensure(!context.is_native, EINVAL, NO_NATIVE_ADDRESSES)?;
        let has_room = context.outcomes_waiting < MOST_OUTCOMES_WAITING;
        ensure(has_room, ENOMEM, "too many of the ID's events are unread")?;
        let outcome = match self.is_removed {
            true => Err(Refusal(ENODEV, "the device has been removed".into())),
            false => match self.cm.resolve(id, source, destination) {
                Ok(way) if self.port.index_of(&way.gid).is_some() => Ok(way.mtu),
                Ok(_) => Err(Refusal(ENODEV, "the GID table lacks the source address".into())),
                Err(error @ cm::Error::NoRoute(_)) => Err(error.into()),
                Err(error) => return Err(error.into()),
            },
        };
        match outcome {
            Ok(mtu) => {
                self.context(id).route = Route::Address(mtu.min(self.cm.options(id)?.max_mtu));
                self.report(id, event::ADDR_RESOLVED, 0);
            }
            Err(Refusal(errno, why)) => {
                crate::log!(WARN, "rdma_cm cannot resolve {destination}: {why}");
                self.report(id, event::ADDR_ERROR, -(errno as i32));
            }
        }
        Ok(())
    }

    pub(super) fn resolve_route(&mut self) -> Result<()> {
        let ResolveRoute { id, timeout_ms } = self.request()?;
        let id = self.id_on_device(id)?;
        ensure(timeout_ms != 0, EINVAL, "the timeout is 0")?;
        let Route::Address(mtu) = self.context(id).route else {
            return Err(Refusal(EINVAL, "the address is not resolved, or the route is too".into()));
        };
        self.context(id).route = Route::Path(mtu);
        self.report(id, event::ROUTE_RESOLVED, 0);
        Ok(())
    }

    fn report(&mut self, id: Id, event: u32, status: i32) {
        self.context(id).outcomes_waiting += 1;
        self.cm.post(id, event, status);
    }

    /// A request that ends in ECE options, which an older library leaves out. The model has none to
    /// offer, and so carries none.
    fn request_with_ece<T: FromBytes + IntoBytes>(&self, ece_offset: usize) -> Result<T> {
        let is_whole = usize::from(self.header.in_len) >= ece_offset;
        ensure(is_whole, EINVAL, "the request is cut short")?;
        let mut request = T::new_zeroed();
        request.as_mut_bytes()[..ece_offset].copy_from_slice(&self.request[..ece_offset]);
        Ok(request)
    }

    pub(super) fn connect(&mut self) -> Result<()> {
        let Connect { conn_param, id, .. } = self.request_with_ece(offset_of!(Connect, ece))?;
        ensure(conn_param.valid != 0, EINVAL, "its parameters are not marked valid")?;
        let id = self.id_on_device(id)?;
        let has_route = matches!(self.context(id).route, Route::Path(_));
        ensure(has_route, EINVAL, "the route is not resolved")?;
        Ok(self.cm.connect(id, &terms(&conn_param))?)
    }

    /// Without parameters, it is the connecting end's confirmation.
    pub(super) fn accept(&mut self) -> Result<()> {
        let Accept { uid, conn_param, id, .. } = self.request_with_ece(offset_of!(Accept, ece))?;
        let id = self.id_on_device(id)?;
        let is_datagram = self.cm.options(id)?.transport == Transport::Datagram;
        let outcome = if conn_param.valid != 0 || is_datagram {
            self.cm.accept(id, &terms(&conn_param)).inspect(|()| self.context(id).uid = uid)
        } else if self.cm.state(id) == Some(State::RepReceived) {
            self.cm.establish(id)
        } else {
            Err(cm::Error::WrongState("has no reply to confirm"))
        };
        // `rdma_accept` rejects what it cannot accept.
        Ok(outcome.inspect_err(|_| _ = self.cm.reject(id, reason::CONSUMER_DEFINED, &[]))?)
    }

    pub(super) fn notify(&mut self) -> Result<()> {
        let Notify { id, event } = self.request()?;
        let id = self.id_on_device(id)?;
        ensure(event == uverbs::event::COMM_EST, EINVAL, "only COMM_EST means anything to it")?;
        match self.cm.state(id) {
            Some(State::RepSent) => Ok(self.cm.establish(id)?),
            Some(State::Established) => Err(Refusal(EISCONN, "the RTU has come already".into())),
            _ => Err(Refusal(EINVAL, "the ID awaits no RTU".into())),
        }
    }

    pub(super) fn reject(&mut self) -> Result<()> {
        let Reject { id, private_data_len, reason, private_data, .. } = self.request()?;
        let reason = if reason == 0 { reason::CONSUMER_DEFINED } else { reason.into() };
        let is_allowed =
            [reason::CONSUMER_DEFINED, reason::VENDOR_OPTION_NOT_SUPPORTED].contains(&reason);
        ensure(is_allowed, EINVAL, "an application may give only the reasons 28 and 35")?;
        let id = self.id_on_device(id)?;
        Ok(self.cm.reject(id, reason, &private_data[..private_data_len.into()])?)
    }

    pub(super) fn disconnect(&mut self) -> Result<()> {
        let Disconnect { id } = self.request()?;
        Ok(self.cm.disconnect(self.id_on_device(id)?)?)
    }
}

const NO_NATIVE_ADDRESSES: &str = "the model has no AF_IB addresses; give an IP address";

fn ip_address(address: SockAddr) -> Result<SocketAddr> {
    address.get().ok_or_else(|| match address.family {
        family::IB => Refusal(EAFNOSUPPORT, NO_NATIVE_ADDRESSES.into()),
        family => Refusal(EINVAL, format!("address family {family} is neither IPv4 nor IPv6")),
    })
}

fn sized_address(storage: &[u8; 128], size: u16) -> Result<SocketAddr> {
    let address = ip_address(SockAddr::from_storage(storage))?;
    ensure(
        size == size_of_address(address),
        EINVAL,
        "an address has the wrong size for its family",
    )?;
    Ok(address)
}

pub(super) fn size_of_address(address: SocketAddr) -> u16 {
    (if address.is_ipv4() { size_of::<libc::sockaddr_in>() } else { size_of::<SockAddr>() }) as u16
}

/// As `ucma_copy_conn_param`, which lets only an `AF_IB` address choose its Q_Key.
fn terms(param: &ConnParam) -> Terms {
    Terms {
        qpn: param.qp_num & 0xff_ffff,
        qkey: UDP_QKEY,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        retries: param.retry_count,
        rnr_retries: param.rnr_retry_count,
        flow_control: param.flow_control & 1 != 0,
        srq: param.srq != 0,
        private_data: param.private_data().into(),
    }
}
