//! Models that stand behind the devices of a made-up sysfs, to test hosts with several NICs.
//!
//! In a tree that `SYSFS_PATH` names, a device whose directory has the file `bellpull-model` opens
//! as the model that the file names. The tree says which ports it has, and their states, link
//! layers, GIDs and partition keys. The model does all else: its one port stands for all of the
//! tree's ports, and its first partition key for all of the keys.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use bellpull_base::{ErrorExt, os};
use bellpull_hw_specs::uverbs::{
    Attr, ExQueryDeviceResp, IoctlHdr, ModifyQp, QueryDeviceResp, QueryPort, QueryPortResp, attr,
    cmd, link_layer, method, object,
};
use bellpull_providers::seam::{Kernel, Observer, Protection, Ucma};
use bellpull_providers::{Candidate, DeviceOptions, Error, Fault, Result};
use memmap2::MmapRaw;
use nix::errno::Errno::{EINVAL, EPROTONOSUPPORT};
use zerocopy::{FromBytes, IntoBytes};

use crate::uverbs::PORT_NUMBER;
use crate::{Model, ModelOptions, boot};

/// It holds a model's name, and may go on with a space and its variants.
const MARKER: &str = "bellpull-model";
/// A device that has this file is in a confidential guest, whose kernel bounces its DMA.
const BOUNCED: &str = "bellpull-bounced";
const CC_DMA_BOUNCE: u64 = 1 << 41;

const EX_QUERY_DEVICE: u32 = cmd::FLAG_EXTENDED | cmd::QUERY_DEVICE;

/// The devices that have a model behind them. A real sysfs has none.
pub(crate) fn candidates() -> impl Iterator<Item = Candidate> {
    let devices = fs::read_dir(os::sysfs_root().join("class/infiniband"));
    devices.into_iter().flatten().flatten().filter_map(|device| {
        let (directory, name) = (device.path(), device.file_name());
        let marker = fs::read_to_string(directory.join(MARKER)).ok()?;
        let (model, variants) = marker.trim().split_once(' ').unwrap_or((marker.trim(), ""));
        let (model, variants) = (Model::named(model)?, variants.to_owned());
        Candidate::over_model(name.to_str()?, move |device: &DeviceOptions| -> Result<_> {
            crate::log!(WARN, directory = %directory.display(), "this NIC is really {model}");
            let mut options = ModelOptions::of(device)?;
            options.vary(&variants)?;
            let model = boot(model, &options, false)
                .and_then(|machine| machine.open())
                .map_err(|cause| Error::os("start the model", cause))?;
            Ok(Arc::new(MadeUp { model, directory: directory.clone() }) as Arc<dyn Kernel>)
        })
    })
}

#[derive(Debug)]
struct MadeUp {
    model: Arc<dyn Kernel>,
    directory: PathBuf,
}

impl MadeUp {
    /// Replaces what the model said of its port with what the tree says of port `number`.
    fn describe_port(&self, number: u8, port: &mut QueryPortResp) -> io::Result<()> {
        let read = |file| self.attribute(&format!("ports/{number}/{file}"));
        let count = |table| count(&self.directory.join(format!("ports/{number}/{table}")));
        // The file starts with the state's number, as in "4: ACTIVE".
        let state = read("state")?.split(':').next().and_then(|code| code.parse().ok());
        port.state = state.ok_or(EINVAL)?;
        port.link_layer = match read("link_layer")?.trim() {
            "Ethernet" => link_layer::ETHERNET,
            _ => link_layer::INFINIBAND,
        };
        (port.gid_tbl_len, port.pkey_tbl_len) = (count("gids") as u32, count("pkeys") as u16);
        Ok(())
    }
}

fn count(directory: &Path) -> usize {
    fs::read_dir(directory).map_or(0, Iterator::count)
}

/// The attributes that follow a message's header.
fn attributes(message: &mut [u8]) -> io::Result<&mut [Attr]> {
    let bytes = message.get_mut(size_of::<IoctlHdr>()..).ok_or(EINVAL)?;
    <[Attr]>::mut_from_bytes(bytes).map_err(|_| EINVAL.into())
}

/// Where the attribute `id` points, if it has the length of a `T`.
fn pointee<T>(message: &mut [u8], id: u16) -> io::Result<*mut T> {
    let is_it = |it: &&Attr| it.attr_id == id && usize::from(it.len) == size_of::<T>();
    let found = attributes(message)?.iter().find(is_it).ok_or(EINVAL)?;
    Ok(std::ptr::with_exposed_provenance_mut(found.data as usize))
}

/// Points the message at another request, which must outlive the command.
fn replace_request(message: &mut [u8], request: &[u8]) -> io::Result<()> {
    let found = attributes(message)?.iter_mut().find(|it| it.attr_id == attr::CORE_IN);
    found.ok_or(EINVAL)?.data = request.as_ptr().expose_provenance() as u64;
    Ok(())
}

// SAFETY: the model does all that touches the process's memory, but for the replies to queries.
unsafe impl Kernel for MadeUp {
    fn attribute(&self, path: &str) -> io::Result<String> {
        fs::read_to_string(self.directory.join(path))
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (header, _) = IoctlHdr::read_from_prefix(message).map_err(|_| EINVAL)?;
        let command = match (header.object_id, header.method_id) {
            // As before Linux 5.10, which has the provider read the table from sysfs.
            (object::DEVICE, method::QUERY_GID_TABLE) => return Err(EPROTONOSUPPORT.into()),
            (object::DEVICE, method::INVOKE_WRITE) => {
                let found = attributes(message)?.iter().find(|it| it.attr_id == attr::WRITE_CMD);
                found.map(|it| it.data as u32)
            }
            _ => None,
        };
        // SAFETY: the caller vouches for each pointer in the message, and `pointee` checks the
        // length. Each request that replaces the caller's is as long, and outlives the command.
        unsafe {
            match command {
                Some(cmd::QUERY_DEVICE) => {
                    self.model.ioctl(message)?;
                    let reply = pointee::<QueryDeviceResp>(message, attr::CORE_OUT)?;
                    let phys_port_cnt = count(&self.directory.join("ports")) as u8;
                    reply.write_unaligned(QueryDeviceResp {
                        phys_port_cnt,
                        ..reply.read_unaligned()
                    });
                }
                Some(EX_QUERY_DEVICE) if self.directory.join(BOUNCED).exists() => {
                    self.model.ioctl(message)?;
                    let reply = pointee::<ExQueryDeviceResp>(message, attr::CORE_OUT)?;
                    let mut device = reply.read_unaligned();
                    device.device_cap_flags_ex |= CC_DMA_BOUNCE;
                    reply.write_unaligned(device);
                }
                Some(cmd::QUERY_PORT) => {
                    let asked = pointee::<QueryPort>(message, attr::CORE_IN)?.read_unaligned();
                    let request = QueryPort { port_num: PORT_NUMBER, ..asked };
                    replace_request(message, request.as_bytes())?;
                    self.model.ioctl(message)?;
                    let reply = pointee::<QueryPortResp>(message, attr::CORE_OUT)?;
                    let mut port = reply.read_unaligned();
                    self.describe_port(asked.port_num, &mut port)?;
                    reply.write_unaligned(port);
                }
                Some(cmd::MODIFY_QP) => {
                    let mut request = pointee::<ModifyQp>(message, attr::CORE_IN)?.read_unaligned();
                    (request.port_num, request.dest.port_num) = (PORT_NUMBER, PORT_NUMBER);
                    request.pkey_index = 0;
                    replace_request(message, request.as_bytes())?;
                    self.model.ioctl(message)?;
                }
                _ => self.model.ioctl(message)?,
            }
        }
        Ok(())
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        self.model.map(offset, len, protection)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        self.model.observer()
    }

    fn open_ucma(&self) -> io::Result<Box<dyn Ucma>> {
        self.model.open_ucma()
    }

    fn inject(&self, fault: Fault) -> io::Result<()> {
        self.model.inject(fault)
    }
}
