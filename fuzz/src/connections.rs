//! rdma_cm on a model, from both sides at once: ucma commands from a lawless program, and MADs from
//! a lawless peer.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use bellpull::verbs::Fault;
use bellpull_hw_specs::roce::mad::{GSI_QKEY, GSI_QP, MAD_LEN};
use bellpull_hw_specs::ucma::*;
use bellpull_models::Model;
use bellpull_providers::seam::Ucma;
use bellpull_roce::Psn;
use bellpull_roce::cm::{Body, MAX_SILENCE, Message, Proposal, Request, Service, Subject, Terms};
use bellpull_roce::icrc::Envelope;
use bellpull_roce::packet::DatagramHeader;
use nix::errno::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::support::world::{self, MODELS, Simulation};
use crate::support::{GUARD, Input, assert_guarded};

const VICTIM: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const SERVICE: u16 = 7471;
/// Where the peer listens: a service's port, RoCE's, and its device's own.
const PEER_PORTS: [u16; 3] = [SERVICE, 4791, 5001];

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    world::run(0, |world| {
        let variant = input.pick(&[MODELS[0], MODELS[2], (Model::Mlx5, "infiniband")]);
        let machine = world::start_model(variant, world::address(VICTIM.into(), 0));
        let node = machine.clone().open().unwrap();
        world.meanwhile(move || _ = machine.step());
        let open = || node.open_ucma().unwrap();
        let mut program = Program { channels: [open(), open()], ids: Vec::new() };
        let (mut peer, mut is_removed) = (Peer { world, heard: Vec::new() }, false);
        while input.more() {
            match input.below(32) {
                0..2 => _ = program.listen(input.pick(&[port_space::TCP, port_space::UDP])),
                2..5 => {
                    let space = input.pick(&[port_space::TCP, port_space::TCP, port_space::UDP]);
                    _ = program.connect(input.pick(&[PEER, VICTIM]), space, input.below(4) as u32);
                }
                5..10 => _ = program.next_event(input.below(2)),
                10..20 => program.improvise(input),
                20..27 => peer.speak(input),
                27..30 => world::wait(world, input),
                30 => program.channels[input.below(2)] = open(),
                _ => is_removed |= input.one_in(4) && node.inject(Fault::Removal).is_ok(),
            }
            world.idle();
            peer.listen();
        }

        // Whatever has happened, the port is free once the channels are closed, and still works.
        drop(program);
        let mut program = Program { channels: [open(), open()], ids: Vec::new() };
        assert_eq!(program.listen(port_space::TCP).is_err(), is_removed);
        if !is_removed {
            program.connect(VICTIM, port_space::TCP, 0xab_cdef).unwrap();
            // The peer's last MADs may still be ahead of the request in the listener's socket.
            let deadline = world.age() + MAX_SILENCE;
            while program.next_event(0).is_none_or(|it| it.event != event::CONNECT_REQUEST) {
                assert!(world.age() < deadline, "the listener hears no request");
                world.idle();
            }
        }
    });
}

struct Program {
    channels: [Box<dyn Ucma>; 2],
    ids: Vec<u32>,
}

impl Program {
    /// Points the request at a response of `room` bytes, and checks that no more are written.
    fn write(
        &self,
        channel: usize,
        cmd: u32,
        request: &[u8],
        room: u16,
    ) -> Result<[u8; 512], Errno> {
        let (mut response, mut request) = ([GUARD; 512], request.to_vec());
        let pointer = if cmd == cmd::CREATE_ID { 8..16 } else { 0..8 };
        let has_pointer = matches!(
            cmd,
            cmd::CREATE_ID
                | cmd::DESTROY_ID
                | cmd::QUERY_ROUTE
                | cmd::QUERY
                | cmd::INIT_QP_ATTR
                | cmd::GET_EVENT
                | cmd::SET_OPTION
                | cmd::MIGRATE_ID
        );
        if let Some(field) = request.get_mut(pointer).filter(|_| has_pointer) {
            field.copy_from_slice((response.as_mut_ptr().expose_provenance() as u64).as_bytes());
        }
        let header = CmdHdr { cmd, in_len: request.len() as u16, out_len: room };
        // SAFETY: the one pointer that the command has leads to more room than any response takes.
        let result =
            unsafe { self.channels[channel].write(&[header.as_bytes(), &request].concat()) };
        assert_guarded(response.get(room.into()..).unwrap_or_default());
        result
            .map(|()| response)
            .map_err(|it| Errno::from_raw(it.raw_os_error().expect("an errno")))
    }

    fn tell(&self, cmd: u32, request: &[u8]) -> Result<(), Errno> {
        self.write(0, cmd, request, 0).map(drop)
    }

    fn create(&mut self, ps: u16) -> Result<u32, Errno> {
        let request = CreateId { uid: 1, ps, ..Default::default() };
        let response = self.write(0, cmd::CREATE_ID, request.as_bytes(), 4)?;
        self.ids.push(u32::read_from_prefix(&response).unwrap().0);
        Ok(self.ids[self.ids.len() - 1])
    }

    fn listen(&mut self, space: u16) -> Result<(), Errno> {
        let (id, addr) = (self.create(space)?, SocketAddr::from((VICTIM, SERVICE)).into());
        self.tell(cmd::BIND_IP, BindIp { response: 0, addr, id }.as_bytes())?;
        self.tell(cmd::LISTEN, Listen { id, backlog: 0 }.as_bytes())
    }

    fn connect(&mut self, ip: Ipv4Addr, space: u16, qp_num: u32) -> Result<(), Errno> {
        let id = self.create(space)?;
        let dst_addr = SocketAddr::from((ip, SERVICE)).into();
        self.tell(cmd::RESOLVE_IP, ResolveIp { dst_addr, id, ..Default::default() }.as_bytes())?;
        self.tell(cmd::RESOLVE_ROUTE, ResolveRoute { id, timeout_ms: 1 }.as_bytes())?;
        let conn_param = ConnParam { qp_num, valid: 1, ..Default::default() };
        self.tell(cmd::CONNECT, Connect { conn_param, id, ..Default::default() }.as_bytes())
    }

    /// A channel is readable exactly while it has an event.
    fn next_event(&mut self, channel: usize) -> Option<EventResp> {
        let was_readable = self.is_readable(channel);
        let outcome = self.write(channel, cmd::GET_EVENT, &[0; 8], size_of::<EventResp>() as u16);
        let Ok(response) = outcome else {
            assert!(outcome == Err(Errno::EAGAIN) && !self.is_readable(channel));
            return None;
        };
        let record = EventResp::read_from_prefix(&response).unwrap().0;
        assert!(was_readable && record.event <= event::TIMEWAIT_EXIT);
        self.ids.extend((record.event == event::CONNECT_REQUEST).then_some(record.id));
        Some(record)
    }

    fn is_readable(&self, channel: usize) -> bool {
        let fd = self.channels[channel].as_fd().as_raw_fd();
        // SAFETY: the kernel is given one `pollfd`.
        unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1 }
    }

    /// Sends any command, which is well formed until it is altered.
    fn improvise(&mut self, input: &mut Input<'_>) {
        let id = input.among(&mut self.ids).map_or(0, |id| *id);
        let address = |input: &mut Input<'_>| {
            let ip = input.pick(&[VICTIM, PEER, Ipv4Addr::UNSPECIFIED]);
            SockAddr::from(SocketAddr::from((ip, input.pick(&[SERVICE, 0]))))
        };
        let (response, option) = (0, input.below(4) as u32);
        let conn_param =
            ConnParam { qp_num: 2, valid: 1 - input.below(2) as u8, ..Default::default() };
        let cmd = input.below(24) as u32;
        macro_rules! bytes {
            ($type:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
                $type { $($field $(: $value)?,)* ..Default::default() }.as_bytes().to_vec()
            };
        }
        let mut request = match cmd {
            cmd::CREATE_ID => {
                bytes!(CreateId { uid: option.into(), ps: port_space::IB, qp_type: 2 })
            }
            cmd::DESTROY_ID => bytes!(DestroyId { id }),
            cmd::BIND_IP => bytes!(BindIp { id, addr: address(input) }),
            cmd::BIND => bytes!(Bind { id, addr_size: 16, addr: address(input).to_storage() }),
            cmd::RESOLVE_IP => bytes!(ResolveIp { id, dst_addr: address(input) }),
            cmd::RESOLVE_ADDR => {
                bytes!(ResolveAddr { id, dst_size: 16, dst_addr: address(input).to_storage() })
            }
            cmd::QUERY_ROUTE | cmd::QUERY | cmd::INIT_QP_ATTR => {
                Query { response, id, option }.as_bytes().to_vec()
            }
            cmd::CONNECT => bytes!(Connect { id, conn_param }),
            cmd::ACCEPT => bytes!(Accept { uid: 1, id, conn_param }),
            cmd::REJECT => bytes!(Reject { id }),
            cmd::SET_OPTION => {
                bytes!(SetOption { id, optname: option, optlen: input.pick(&[1, 4]) })
            }
            cmd::MIGRATE_ID => {
                let fd = self.channels[input.below(2)].as_fd().as_raw_fd() as u32;
                MigrateId { response, id, fd }.as_bytes().to_vec()
            }
            // The others have an ID and at most one more number, for which `COMM_EST` will do.
            _ => [id, 4].as_bytes().to_vec(),
        };
        if input.one_in(3) {
            input.edit(&mut request);
        }
        let room = if input.one_in(8) { input.below(400) as u16 } else { 400 };
        _ = self.write(input.pick(&[0, 0, 0, 1]), cmd, &request, room);
    }
}

struct Peer<'a> {
    world: &'a Simulation,
    /// What the victim has sent it, which tells it the victim's IDs.
    heard: Vec<Message>,
}

impl Peer<'_> {
    fn speak(&mut self, input: &mut Input<'_>) {
        let terms = Terms { qpn: input.below(4) as u32, ..Terms::default() };
        let service = |space| {
            Some(Service { space, source: (PEER, 1).into(), destination: (VICTIM, SERVICE).into() })
        };
        let (psn, guid, pkey) = (Psn::new(0), 2, 0xffff);
        let subject = input.pick(&[Subject::Req, Subject::Rep, Subject::Other]);
        let body = match input.below(10) {
            0 | 1 => Body::Req(Request {
                service: service(port_space::TCP),
                guid,
                lid: PEER_PORTS[2],
                gids: [PEER, VICTIM].map(|ip| ip.to_ipv6_mapped()),
                is_reliable: true,
                psn,
                path: Proposal { mtu: 3, ack_timeout: 14, traffic_class: 0, flow_label: 0, pkey },
                terms,
            }),
            2 => Body::Rep { guid, psn, terms },
            3 => Body::Rtu,
            4 => Body::Mra { subject, service_timeout: input.below(32) as u8 },
            5 => Body::Rej {
                subject,
                reason: input.pick(&[28, 8, 4]),
                guid,
                private_data: Vec::new(),
            },
            6 => Body::Dreq { remote_qpn: terms.qpn },
            7 => Body::Drep,
            8 => {
                Body::SidrReq { service: service(port_space::UDP), pkey, private_data: Vec::new() }
            }
            _ => Body::SidrRep { service_id: 0, status: input.below(3) as u8, terms },
        };
        let (transaction, receiver) =
            input.among(&mut self.heard).map_or((0, 0), |it| (it.transaction, it.sender));
        let sender = 1 + input.below(3) as u32;
        let mut mad = Message { transaction, sender, receiver, body }.emit();
        if input.one_in(3) {
            input.patch(&mut mad);
        }

        let (dest_qp, source_qp, qkey) = (GSI_QP, GSI_QP, GSI_QKEY);
        let header = DatagramHeader {
            pkey,
            dest_qp,
            psn,
            solicited: false,
            qkey,
            source_qp,
            immediate: None,
        };
        let mut packet = vec![0; header.packet_len(MAD_LEN)];
        header.emit(&mut packet, MAD_LEN).copy_from_slice(&mad);
        let from = end(PEER, input.pick(&[5001, 4791]));
        let to = end(VICTIM, input.pick(&[5000, SERVICE, 4791]));
        Envelope::new(from, to, packet.len()).seal(0, &mut packet);
        self.world.send(from, to, &packet);
    }

    fn listen(&mut self) {
        for here in PEER_PORTS.map(|port| end(PEER, port)) {
            while let Some((source, packet)) = self.world.receive(here) {
                assert!(Envelope::new(source, here, packet.len()).verify(0, &packet));
                let message =
                    DatagramHeader::parse(&packet).and_then(|(_, mad)| Message::parse(mad));
                let message = message.expect("the victim sent rubbish");
                if self
                    .heard
                    .iter()
                    .all(|it| (it.transaction, it.sender) != (message.transaction, message.sender))
                {
                    self.heard.push(message);
                }
            }
        }
    }
}

fn end(ip: Ipv4Addr, port: u16) -> SocketAddrV6 {
    SocketAddrV6::new(ip.to_ipv6_mapped(), port, 0, 0)
}
