//! One open of the kernel's node or of the model's: it sends messages, and keeps the names.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use bellpull_hw_specs::uverbs::{Attr, IoctlHdr};
use bellpull_providers::seam::Kernel;
use nix::errno::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::fields::{Field, Name, Names};
use crate::message::{Attribute, Kind, Message};

/// Fills an output beforehand, so that what is not written shows.
const MARKER: u8 = 0xa5;

/// So many bytes follow each buffer, for a driver that heeds no length.
const SLACK: usize = 64;

/// What a command has written, as text by field, or its error.
pub type Reply = Result<Vec<(String, String)>, Errno>;

pub struct Side {
    pub kernel: Arc<dyn Kernel>,
    pub names: Names,
    driver_id: u32,
    files: Vec<OwnedFd>,
}

pub fn errno_of(error: io::Error) -> Errno {
    Errno::from_raw(error.raw_os_error().unwrap_or(0))
}

impl Side {
    pub fn new(kernel: Arc<dyn Kernel>, driver_id: u32, names: Names) -> Self {
        Self { kernel, names, driver_id, files: Vec::new() }
    }

    pub fn send(&mut self, message: &Message) -> Reply {
        let mut buffers = Vec::from_iter(message.attributes.iter().map(|it| self.buffer(it)));
        let attrs = message.attributes.iter().zip(&mut buffers).map(|(it, to)| self.attr(it, to));
        let attrs = Vec::from_iter(attrs);
        let mut header = IoctlHdr {
            length: (size_of::<IoctlHdr>() + attrs.as_bytes().len()) as u16,
            object_id: message.object,
            method_id: message.method,
            num_attrs: attrs.len() as u16,
            driver_id: self.driver_id,
            ..Default::default()
        };
        (message.header)(&mut header);
        let mut bytes = [header.as_bytes(), attrs.as_bytes(), &[0; SLACK]].concat();
        // SAFETY: each pointer is to one of `buffers`, or to memory that cannot be accessed. An
        // address within a request is of that kind too, or lies in `memory`, which stays mapped
        // and which Rust never touches.
        unsafe { self.kernel.ioctl(&mut bytes) }.map_err(errno_of)?;

        let attrs = bytes[size_of::<IoctlHdr>()..].chunks_exact(size_of::<Attr>());
        let attrs = attrs.flat_map(Attr::read_from_bytes);
        let (mut reply, mut defined) = (Vec::new(), Names::new());
        for ((attribute, buffer), attr) in message.attributes.iter().zip(&buffers).zip(attrs) {
            reply.push((format!("{}'s flags", attribute.name), attr.flags.to_string()));
            let mut rest = match attribute.kind {
                Kind::Output => &buffer[..],
                Kind::Created => attr.data.as_bytes(),
                Kind::Input | Kind::Object => continue,
            };
            for field in &attribute.fields.0 {
                let bytes = rest.split_off(..field.width).expect("the buffer holds its fields");
                reply.push((field.name.clone(), self.describe(field, bytes, &mut defined)));
            }
            let written = rest.iter().rposition(|&byte| byte != MARKER).map_or(0, |last| last + 1);
            reply.push((format!("{}'s tail", attribute.name), format!("{:x?}", &rest[..written])));
        }
        for file in [Name::Channel, Name::Events, Name::NewFile] {
            // SAFETY: a descriptor in a response is open, and is the caller's to close.
            let adopt = |&fd| unsafe { OwnedFd::from_raw_fd(fd as i32) };
            self.files.extend(defined.get(&file).map(adopt));
        }
        self.names.extend(defined);
        Ok(reply)
    }

    fn buffer(&self, attribute: &Attribute) -> Vec<u8> {
        let len = attribute.len.max(attribute.fields.size()) + SLACK;
        if matches!(attribute.kind, Kind::Output | Kind::Created) {
            return vec![MARKER; len];
        }
        let mut bytes = attribute.fields.bytes(&self.names);
        bytes.resize(len, attribute.padding);
        bytes
    }

    fn attr(&self, attribute: &Attribute, buffer: &mut [u8]) -> Attr {
        let &Attribute { id, kind, len, flags, reserved, .. } = attribute;
        let data = match kind {
            _ if attribute.dangles => self.names[&Name::End] as u64,
            Kind::Output => buffer.as_mut_ptr().expose_provenance() as u64,
            Kind::Input if len > 8 => buffer.as_ptr().expose_provenance() as u64,
            _ => number(&buffer[..8]) as u64,
        };
        Attr { attr_id: id, len: len as u16, flags, attr_data: reserved, data }
    }

    /// Of a name, only this is compared: that it is written, and that two fields which hold the same
    /// name agree.
    fn describe(&self, field: &Field, bytes: &[u8], defined: &mut Names) -> String {
        let value = number(bytes);
        match field.value.name {
            _ if bytes.iter().all(|&byte| byte == MARKER) => "unwritten".into(),
            Some(Name::Other) => "a name".into(),
            // A reply repeats this one, and does not define it.
            Some(Name::Gid) if self.names.get(&Name::Gid) == Some(&value) => "Gid".into(),
            Some(name) if name != Name::Gid => match defined.insert(name, value) {
                Some(earlier) if earlier != value => "a second name".into(),
                _ => "a name".into(),
            },
            _ if bytes.len() > size_of::<u128>() => format!("{bytes:x?}"),
            _ => format!("{value:#x}"),
        }
    }
}

fn number(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u128::from(byte))
}
