//! An open device node, and memory to give it.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellpull_base::racy;
use bellpull_hw_specs::mlx5;
use bellpull_hw_specs::uverbs::qp_mask::*;
use bellpull_hw_specs::uverbs::{
    self, Attr, IoctlHdr, ModifyQp, QpDest, access, attr, attr_flag, cmd, method, object, qp_state,
};
use bellpull_models::{Machine, Model, ModelOptions, boot};
use bellpull_providers::seam::Kernel;
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub type Result<T> = std::result::Result<T, Errno>;

pub const RIGHTS: u32 =
    access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC;

/// Zeroed pages that the device may share.
pub struct Pages(pub MmapRaw);

impl Pages {
    pub fn new(len: usize) -> Self {
        Self(MmapOptions::new().len(len).map_anon().unwrap().into())
    }

    pub fn address(&self, offset: usize) -> u64 {
        (self.0.as_mut_ptr().expose_provenance() + offset) as u64
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        assert!(offset + size_of::<T>() <= self.0.len());
        // SAFETY: the bytes lie inside the mapping.
        unsafe { racy::read(self.0.as_ptr().add(offset), value.as_mut_bytes()) };
        value
    }

    pub fn put(&self, offset: usize, value: &(impl IntoBytes + Immutable + ?Sized)) {
        assert!(offset + size_of_val(value) <= self.0.len());
        // SAFETY: the bytes lie inside the mapping, which is writable and never borrowed.
        unsafe { racy::write(self.0.as_mut_ptr().add(offset), value.as_bytes()) };
    }
}

pub fn handle(attr_id: u16, data: u64) -> Attr {
    Attr { attr_id, len: 0, flags: attr_flag::MANDATORY, attr_data: 0, data }
}

pub fn input(id: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Attr {
    let bytes = value.as_bytes();
    let mut data = bytes.as_ptr().expose_provenance() as u64;
    if bytes.len() <= 8 {
        data = 0;
        data.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    }
    Attr { len: bytes.len() as u16, ..handle(id, data) }
}

pub fn output(id: u16, value: &mut (impl IntoBytes + FromBytes + ?Sized)) -> Attr {
    let bytes = value.as_mut_bytes();
    Attr { len: bytes.len() as u16, ..handle(id, bytes.as_mut_ptr().expose_provenance() as u64) }
}

pub fn header(object_id: u16, method_id: u16, attrs: usize) -> IoctlHdr {
    let (length, num_attrs) = (24 + 16 * attrs as u16, attrs as u16);
    let driver_id = uverbs::driver_id::MLX5;
    IoctlHdr { length, object_id, method_id, num_attrs, driver_id, ..Default::default() }
}

/// Takes over an event file, and makes it non-blocking.
pub fn event_file(fd: u32) -> File {
    // SAFETY: a descriptor in a response is open, and is the caller's to close.
    let file = unsafe { File::from_raw_fd(fd as i32) };
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    file
}

/// The next record of an event file, if there is one.
pub fn next<T: FromBytes + IntoBytes>(mut file: &File) -> Option<T> {
    let mut record = T::new_zeroed();
    file.read_exact(record.as_mut_bytes()).ok().map(|()| record)
}

pub fn options(change: impl FnOnce(&mut ModelOptions)) -> ModelOptions {
    let mut options = ModelOptions::default();
    options.address = Some(([127, 0, 0, 1], 0).into());
    change(&mut options);
    options
}

pub fn context_request() -> mlx5::AllocUcontextReq {
    let lib_caps = mlx5::lib_cap::UAR_4K | mlx5::lib_cap::DYN_UAR;
    mlx5::AllocUcontextReq {
        total_num_bfregs: 16,
        max_cqe_version: 1,
        lib_caps,
        ..Default::default()
    }
}

/// The model is stepped, so it touches memory only inside a call.
pub struct Node {
    pub kernel: Arc<dyn Kernel>,
    pub machine: Arc<dyn Machine>,
}

impl Node {
    pub fn open(options: &ModelOptions) -> Self {
        Self::of(Model::Mlx5, options)
    }

    pub fn of(model: Model, options: &ModelOptions) -> Self {
        let machine = boot(model, options, true).unwrap();
        Self { kernel: machine.clone().open().unwrap(), machine }
    }

    pub fn send(&self, header: IoctlHdr, attrs: &mut [Attr]) -> Result<()> {
        let mut message = [header.as_bytes(), attrs.as_bytes()].concat();
        // SAFETY: each test points only at memory that outlives its last step, or at none.
        let result = unsafe { self.kernel.ioctl(&mut message) };
        attrs.as_mut_bytes().copy_from_slice(&message[size_of::<IoctlHdr>()..]);
        result.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap()))
    }

    pub fn ioctl(&self, object: u16, method: u16, attrs: &mut [Attr]) -> Result<()> {
        let driver_id = self.machine.driver_id();
        self.send(IoctlHdr { driver_id, ..header(object, method, attrs.len()) }, attrs)
    }

    /// A write-style command with driver data.
    pub fn vendor<Out: FromBytes + IntoBytes, Vendor: FromBytes + IntoBytes>(
        &self,
        command: u32,
        core: &(impl IntoBytes + Immutable + ?Sized),
        vendor: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<(Out, Vendor)> {
        let (mut response, mut from_vendor) = (Out::new_zeroed(), Vendor::new_zeroed());
        let mut attrs = [
            input(attr::WRITE_CMD, &u64::from(command)),
            input(attr::CORE_IN, core),
            output(attr::CORE_OUT, &mut response),
            input(attr::UHW_IN, vendor),
            output(attr::UHW_OUT, &mut from_vendor),
        ];
        self.ioctl(object::DEVICE, method::INVOKE_WRITE, &mut attrs)?;
        Ok((response, from_vendor))
    }

    pub fn command<Out: FromBytes + IntoBytes>(
        &self,
        command: u32,
        core: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<Out> {
        self.vendor(command, core, &()).map(|(response, ())| response)
    }

    pub fn port(&self) -> uverbs::QueryPortResp {
        let request = uverbs::QueryPort { port_num: 1, ..Default::default() };
        self.command(cmd::QUERY_PORT, &request).unwrap()
    }

    /// Takes a queue pair one step towards being connected to itself.
    pub fn modify(
        &self,
        qp: &uverbs::CreateQpResp,
        qp_state: u8,
        change: impl FnOnce(&mut ModifyQp),
    ) -> Result<()> {
        let port = self.port();
        let mask = match qp_state {
            qp_state::INIT => PKEY_INDEX | PORT | ACCESS_FLAGS,
            qp_state::RTR => AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            qp_state::RTS => TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC,
            _ => 0,
        };
        let dest = QpDest {
            dgid: std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets(),
            dlid: port.lid,
            sgid_index: 3,
            is_global: (port.link_layer == uverbs::link_layer::ETHERNET).into(),
            port_num: 1,
            ..Default::default()
        };
        let mut request = ModifyQp {
            dest,
            qp_handle: qp.qp_handle,
            attr_mask: STATE | mask,
            dest_qp_num: qp.qpn,
            qp_access_flags: RIGHTS,
            qp_state,
            path_mtu: uverbs::mtu::MTU_1024,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 1,
            port_num: 1,
            timeout: 20,
            retry_cnt: 6,
            ..Default::default()
        };
        change(&mut request);
        self.command(cmd::MODIFY_QP, &request)
    }

    /// Steps the model until `ready` gives something.
    pub fn until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            if let Some(value) = ready() {
                return value;
            }
            assert!(Instant::now() < deadline, "the model made no progress");
            self.machine.step();
        }
    }

    pub fn get_context(
        &self,
        request: &mlx5::AllocUcontextReq,
    ) -> Result<(File, mlx5::AllocUcontextResp)> {
        let (core, vendor): (uverbs::GetContextResp, _) =
            self.vendor(cmd::GET_CONTEXT, &0_u64, request)?;
        Ok((event_file(core.async_fd), vendor))
    }

    pub fn alloc_pd(&self) -> u32 {
        self.vendor::<u32, mlx5::AllocPdResp>(cmd::ALLOC_PD, &0_u64, &()).unwrap().0
    }

    /// Returns the page id and the offset to map.
    pub fn alloc_uar(&self, kind: u64) -> Result<(u32, u64)> {
        use mlx5::attr::*;
        let (mut page_id, mut offset, mut len) = (0_u32, 0_u64, 0_u32);
        let mut attrs = [
            handle(UAR_OBJ_ALLOC_HANDLE, 0),
            input(UAR_OBJ_ALLOC_TYPE, &kind),
            output(UAR_OBJ_ALLOC_PAGE_ID, &mut page_id),
            output(UAR_OBJ_ALLOC_MMAP_OFFSET, &mut offset),
            output(UAR_OBJ_ALLOC_MMAP_LENGTH, &mut len),
        ];
        self.ioctl(mlx5::object::UAR, mlx5::method::UAR_OBJ_ALLOC, &mut attrs)?;
        Ok((page_id, offset))
    }
}
