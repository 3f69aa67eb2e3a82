//! The calls of rdma_cm.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bellpull_base::clock;

use super::addressing::{Resolution, wildcard_like};
use super::agent::{Agent, Entry, MAX_IDS, Stage};
use super::channel::Queue;
use super::{
    Agreement, Channel, Error, Event, Handle, Id, IdOptions, Proposal, Readiness, Service, State,
    Terms, Transport,
};
use crate::LocalGid;
use crate::link::{Faulty, Udp};

/// Linux's default `max_backlog`.
const MAX_BACKLOG: u32 = 1024;
/// Linux's default range of ports for clients.
const CLIENT_PORTS: Range<u16> = 32_768..61_000;

type Result<T> = std::result::Result<T, Error>;

/// A device's connection manager, under the device's lock. No call blocks.
///
/// The MADs that its calls cause leave when it is dropped.
#[derive(Debug)]
pub struct Cm<'a> {
    agent: &'a mut Agent,
    link: &'a mut Faulty<Udp>,
    now: Instant,
}

impl<'a> Cm<'a> {
    pub(crate) fn new(agent: &'a mut Agent, link: &'a mut Faulty<Udp>) -> Self {
        Self { agent, link, now: clock::now() }
    }

    /// Sets the GUID that peers are told. By default it is random.
    pub fn set_guid(&mut self, guid: u64) {
        self.agent.manager.set_guid(guid);
    }

    /// Adds a channel. A [`Notifier`](bellpull_base::os::Notifier) makes it a descriptor.
    pub fn open_channel(&mut self, readiness: Arc<dyn Readiness>) -> Channel {
        Channel(self.agent.channels.insert(Queue::new(readiness)))
    }

    /// Removes a channel, and destroys its IDs.
    pub fn close_channel(&mut self, channel: Channel) {
        while self.next_event(channel).is_some() {}
        let ids: Vec<_> = self.ids().filter(|&id| self.channel(id) == Some(channel)).collect();
        ids.into_iter().for_each(|id| self.destroy_id(id));
        self.agent.channels.try_remove(channel.0);
    }

    /// The channel's oldest event, which stays there.
    pub fn peek_event(&self, channel: Channel) -> Option<&(Id, Event)> {
        self.agent.channels.get(channel.0)?.peek()
    }

    /// Takes the channel's oldest event.
    pub fn next_event(&mut self, channel: Channel) -> Option<(Id, Event)> {
        let next = self.agent.channels.get_mut(channel.0)?.pop()?;
        if let (_, Event::Request { listener, .. }) = next {
            self.make_room(listener);
        }
        Some(next)
    }

    /// Signals anew that the channel has events, if it does, for a [`Readiness`] whose signal wakes
    /// only one sleeper.
    pub fn wake_another(&self, channel: Channel) {
        self.agent.channels.get(channel.0).inspect(|queue| queue.signal_anew());
    }

    /// Queues an [`Event::Posted`] for an ID, behind its other events.
    pub fn post(&mut self, id: Id, kind: u32, status: i32) {
        self.agent.post(id, Event::Posted { kind, status });
    }

    /// Adds an ID, whose events go to `channel`.
    pub fn create_id(&mut self, channel: Channel, options: IdOptions) -> Result<Id> {
        self.agent.channels.get(channel.0).ok_or(Error::Unknown)?;
        if self.agent.ids.len() >= MAX_IDS {
            return Err(Error::Exhausted("IDs"));
        }
        Ok(Id(self.agent.ids.insert(Entry::new(channel, options)) as u32))
    }

    /// Removes an ID and its events. A connection is rejected or disconnected, as its state demands,
    /// and so is each request that a listener has yet to deliver.
    pub fn destroy_id(&mut self, id: Id) {
        self.abandon(id);
        let Some(entry) = self.agent.ids.try_remove(id.0 as usize) else { return };
        for (other, event) in self.agent.channels[entry.channel.0].extract(id) {
            match event {
                Event::Request { .. } if other != id => self.destroy_id(other),
                Event::Request { listener, .. } => self.make_room(listener),
                _ => {}
            }
        }
    }

    /// Lets go of an ID's connection and its port. The ID stays, with its events, but is of no use.
    pub fn abandon(&mut self, id: Id) {
        let Some(entry) = self.agent.ids.get_mut(id.0 as usize) else { return };
        if let Some(local) = entry.local {
            self.agent.ports.remove(&(entry.options.space, local.port(), id));
        }
        if let Stage::Connecting(handle) = std::mem::replace(&mut entry.stage, Stage::Abandoned) {
            self.agent.owners.remove(&handle);
            self.agent.manager.release(self.now, handle);
        }
        entry.port = None;
        entry.sockets.clear();
    }

    fn make_room(&mut self, listener: Id) {
        if let Ok(Entry { stage: Stage::Listening { room, .. }, .. }) = self.entry_mut(listener) {
            *room += 1;
        }
    }

    /// Moves an ID to another channel, with its events and the requests that it has yet to deliver.
    pub fn migrate(&mut self, id: Id, to: Channel) -> Result<()> {
        self.agent.channels.get(to.0).ok_or(Error::Unknown)?;
        let from = std::mem::replace(&mut self.entry_mut(id)?.channel, to);
        for (owner, event) in self.agent.channels[from.0].extract(id) {
            self.entry_mut(owner)?.channel = to;
            self.agent.channels[to.0].push(owner, event);
        }
        Ok(())
    }

    /// Binds an address of the device, or a wildcard. Port 0 picks a free one.
    pub fn bind(&mut self, id: Id, address: SocketAddr) -> Result<()> {
        let mut address = checked(address)?;
        let gid = self.check_binding(id, address)?;
        let only_ipv6 = self.entry(id)?.options.only_ipv6;
        // A port that the kernel finds free may still be that of one of our clients.
        let mut passed_over = Vec::new();
        let port = loop {
            let port = self.agent.addressing.claim(self.link.inner_mut(), address, only_ipv6)?;
            let space = self.entry(id)?.options.space;
            if address.port() != 0 || self.agent.on_port(space, port.port()).next().is_none() {
                break port;
            }
            passed_over.push(port);
        };
        address.set_port(port.port());
        self.record_binding(id, address, gid)?.port = Some(port);
        Ok(())
    }

    /// Returns the GID that an ID would be tied to, if it may bind `address`.
    fn check_binding(&self, id: Id, address: SocketAddr) -> Result<Option<LocalGid>> {
        let entry = self.entry(id)?;
        if !matches!(entry.stage, Stage::Idle) {
            return Err(Error::WrongState("is bound already"));
        }
        let is_wildcard = address.ip().is_unspecified();
        let gid = (!is_wildcard).then(|| self.agent.addressing.translate(address.ip()));
        self.check_port(id, address, entry.options.reuse_address)?;
        Ok(gid.transpose()?.cloned())
    }

    /// As Linux's `cma_check_port`, among the IDs of this device.
    fn check_port(&self, id: Id, address: SocketAddr, may_share: bool) -> Result<()> {
        let options = self.entry(id)?.options;
        let keeps_to_family = |address: SocketAddr, only_ipv6| address.is_ipv4() || only_ipv6;
        for (_, other) in self.agent.on_port(options.space, address.port()).filter(|it| it.0 != id)
        {
            let Some(theirs) = other.local else { continue };
            let by_wildcard = address.ip().is_unspecified() || theirs.ip().is_unspecified();
            let are_apart = address.is_ipv4() != theirs.is_ipv4()
                && keeps_to_family(address, options.only_ipv6)
                && keeps_to_family(theirs, other.options.only_ipv6);
            let are_sharing = may_share && other.options.reuse_address;
            if !are_apart && !are_sharing && (by_wildcard || address.ip() == theirs.ip()) {
                return Err(Error::InUse { address, by_wildcard, by_udp: false });
            }
        }
        Ok(())
    }

    fn record_binding(
        &mut self,
        id: Id,
        address: SocketAddr,
        gid: Option<LocalGid>,
    ) -> Result<&mut Entry> {
        self.agent.ports.insert((self.entry(id)?.options.space, address.port(), id));
        let entry = self.entry_mut(id)?;
        (entry.stage, entry.local, entry.gid) = (Stage::Bound, Some(address), gid);
        Ok(entry)
    }

    /// Takes requests, of which `backlog` may wait in the channel. 0 stands for the most. An ID that
    /// is not bound gets a free port of `0.0.0.0`.
    pub fn listen(&mut self, id: Id, backlog: u32) -> Result<()> {
        if matches!(self.entry(id)?.stage, Stage::Idle) {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let &Entry { stage: Stage::Bound, local: Some(address), .. } = self.entry(id)? else {
            return Err(Error::WrongState("is listening or connecting already"));
        };
        self.check_port(id, address, false)?;
        let sockets = self.agent.addressing.advertise(self.link.inner_mut(), address);
        let entry = self.entry_mut(id)?;
        let room = if (1..=MAX_BACKLOG).contains(&backlog) { backlog } else { MAX_BACKLOG };
        entry.stage = Stage::Listening { room, logged: Default::default() };
        entry.options.reuse_address = false;
        entry.sockets = sockets;
        Ok(())
    }

    /// Finds the way to `destination`, at once. An ID that is not bound is first bound to `source`,
    /// and stays so even if no way is found.
    pub fn resolve(
        &mut self,
        id: Id,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<Resolution> {
        let mut destination = checked(destination)?;
        if destination.ip().is_unspecified() {
            destination.set_ip(match destination {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        if matches!(self.entry(id)?.stage, Stage::Idle) {
            self.bind_client(id, source.unwrap_or(wildcard_like(destination)))?;
        }
        let &Entry { stage: Stage::Bound, local: Some(mut local), .. } = self.entry(id)? else {
            return Err(Error::WrongState("is listening, or has its destination already"));
        };
        if local.is_ipv4() != destination.is_ipv4() {
            return Err(Error::BadAddress("the two addresses must both be IPv4, or both IPv6"));
        }
        let resolution = self.agent.addressing.resolve(local.ip(), destination)?;
        local.set_ip(resolution.source);
        let entry = self.entry_mut(id)?;
        (entry.local, entry.remote) = (Some(local), Some(destination));
        entry.gid = Some(resolution.gid.clone());
        entry.stage = Stage::Resolved(resolution.clone());
        Ok(resolution)
    }

    /// Nothing is ever sent to a client's port, so one that we pick takes no socket.
    fn bind_client(&mut self, id: Id, address: SocketAddr) -> Result<()> {
        if address.port() != 0 {
            return self.bind(id, address);
        }
        let mut address = checked(address)?;
        let (gid, space) = (self.check_binding(id, address)?, self.entry(id)?.options.space);
        let start = self.agent.manager.random() as usize % CLIENT_PORTS.len();
        let mut ports = CLIENT_PORTS.cycle().skip(start).take(CLIENT_PORTS.len());
        let free = ports.find(|&port| self.agent.on_port(space, port).next().is_none());
        address.set_port(free.ok_or(Error::Exhausted("ports"))?);
        self.record_binding(id, address, gid).map(drop)
    }

    /// Sends the request. It ends in [`Event::Reply`], [`Event::Rejected`] or [`Event::Unreachable`].
    /// For a datagram service, [`Event::Resolved`] takes the place of the first.
    pub fn connect(&mut self, id: Id, terms: &Terms) -> Result<()> {
        let entry = self.agent.ids.get_mut(id.0 as usize).ok_or(Error::Unknown)?;
        let (Stage::Resolved(resolution), Some(source), Some(destination)) =
            (&entry.stage, entry.local, entry.remote)
        else {
            return Err(Error::WrongState("has no route, or has used it"));
        };
        let IdOptions { space, transport, traffic_class, ack_timeout, max_mtu, pkey, .. } =
            entry.options;
        let (search, prober) = resolution.search(self.link.inner_mut())?;
        let service = Service { space, source, destination };
        let mtu = resolution.mtu.min(max_mtu).code();
        let path =
            Proposal { mtu, ack_timeout: ack_timeout.min(31), traffic_class, flow_label: 0, pkey };
        let manager = &mut self.agent.manager;
        let handle = match transport {
            Transport::Reliable => manager.connect(self.now, search, service, path, terms)?,
            Transport::Datagram => {
                manager.look_up(self.now, search, service, path, &terms.private_data)?
            }
        };
        entry.stage = Stage::Connecting(handle);
        entry.sockets.push(prober);
        self.agent.owners.insert(handle, id);
        Ok(())
    }

    /// Accepts a request, once the queue pair is ready. For a reliable connection, that ends in
    /// [`Event::Established`], [`Event::Rejected`] or [`Event::Unreachable`].
    pub fn accept(&mut self, id: Id, terms: &Terms) -> Result<()> {
        self.agent.manager.accept(self.now, self.handle(id)?, terms)?;
        self.entry_mut(id)?.is_muted = false;
        Ok(())
    }

    /// Confirms an [`Event::Reply`], once the queue pair is ready. At the end that accepted, it says
    /// that the peer's first packet has come, which is as good as its confirmation.
    pub fn establish(&mut self, id: Id) -> Result<()> {
        self.agent.manager.establish(self.now, self.handle(id)?)
    }

    /// Rejects a request or a reply, usually with [`CONSUMER_DEFINED`](super::reason::CONSUMER_DEFINED).
    pub fn reject(&mut self, id: Id, reason: u16, private_data: &[u8]) -> Result<()> {
        self.agent.manager.reject(self.now, self.handle(id)?, reason, private_data)
    }

    /// Asks to disconnect, which ends in [`Event::Disconnected`]; or answers that event. Like Linux,
    /// it does nothing to a connection in any other state.
    pub fn disconnect(&mut self, id: Id) -> Result<()> {
        self.agent.manager.disconnect(self.now, self.handle(id)?);
        Ok(())
    }

    /// Every ID.
    pub fn ids(&self) -> impl Iterator<Item = Id> {
        self.agent.ids.iter().map(|(index, _)| Id(index as u32))
    }

    /// The channel of an ID.
    pub fn channel(&self, id: Id) -> Option<Channel> {
        Some(self.entry(id).ok()?.channel)
    }

    /// An ID's settings. Binding and connecting read them; `space` must not change once it is bound.
    pub fn options(&mut self, id: Id) -> Result<&mut IdOptions> {
        Ok(&mut self.entry_mut(id)?.options)
    }

    /// Whether an ID listens.
    pub fn is_listening(&self, id: Id) -> bool {
        matches!(self.entry(id), Ok(Entry { stage: Stage::Listening { .. }, .. }))
    }

    /// The address that an ID is bound to.
    pub fn local_addr(&self, id: Id) -> Option<SocketAddr> {
        self.entry(id).ok()?.local
    }

    /// The address of its peer.
    pub fn peer_addr(&self, id: Id) -> Option<SocketAddr> {
        self.entry(id).ok()?.remote
    }

    /// The GID that it sends from. An ID that is bound to a wildcard has none.
    pub fn gid(&self, id: Id) -> Option<&LocalGid> {
        self.entry(id).ok()?.gid.as_ref()
    }

    /// How far its connection has come, if it has one.
    pub fn state(&self, id: Id) -> Option<State> {
        self.agent.manager.state(self.handle(id).ok()?)
    }

    /// What its queue pair needs. It is whole from [`Event::Request`] or [`Event::Reply`] on.
    pub fn agreement(&self, id: Id) -> Option<Agreement> {
        self.agent.manager.agreement(self.handle(id).ok()?)
    }

    /// See [`Manager::peer_udp_port`](super::Manager::peer_udp_port).
    pub fn peer_udp_port(&self, address: Ipv6Addr, qpn: u32) -> Option<u16> {
        self.agent.manager.peer_udp_port(address, qpn)
    }

    /// Whether any peer has yet to answer our asking to disconnect.
    pub fn is_disconnecting(&self) -> bool {
        self.agent.manager.is_disconnecting()
    }

    /// Whether it holds no ID, and remembers no connection.
    pub fn is_empty(&self) -> bool {
        let Agent { ids, ports, owners, manager, .. } = &*self.agent;
        ids.is_empty() && ports.is_empty() && owners.is_empty() && manager.is_empty()
    }

    fn entry(&self, id: Id) -> Result<&Entry> {
        self.agent.ids.get(id.0 as usize).ok_or(Error::Unknown)
    }

    fn entry_mut(&mut self, id: Id) -> Result<&mut Entry> {
        self.agent.ids.get_mut(id.0 as usize).ok_or(Error::Unknown)
    }

    fn handle(&self, id: Id) -> Result<Handle> {
        match self.entry(id)?.stage {
            Stage::Connecting(handle) => Ok(handle),
            _ => Err(Error::WrongState("has no connection")),
        }
    }
}

impl Drop for Cm<'_> {
    fn drop(&mut self) {
        self.agent.flush(self.now, self.link);
    }
}

/// Turns `::ffff:a.b.c.d` into IPv4, and refuses what no connection can have as an end.
fn checked(mut address: SocketAddr) -> Result<SocketAddr> {
    address.set_ip(address.ip().to_canonical());
    match address {
        _ if address.ip().is_multicast() => Err(Error::BadAddress("multicast is not supported")),
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            Err(Error::BadAddress("a link-local address needs its interface"))
        }
        _ => Ok(address),
    }
}
