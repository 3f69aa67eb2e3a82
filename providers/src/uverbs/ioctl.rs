//! Encodes one `RDMA_VERBS_IOCTL`, on the stack.

use std::io;
use std::marker::PhantomData;

use bellpull_hw_specs::uverbs::{Attr, IoctlHdr, attr, attr_flag, method, object};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::seam::Kernel;

const MAX_ATTRS: usize = 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    header: IoctlHdr,
    attrs: [Attr; MAX_ATTRS],
}

/// A method call, which borrows the buffers that its attributes point to.
///
/// Every attribute is mandatory, as the kernel would otherwise skip one that it does not know.
pub(crate) struct Call<'a> {
    message: Message,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Call<'a> {
    pub fn new(object: u16, method: u16) -> Self {
        let mut message = Message::new_zeroed();
        (message.header.object_id, message.header.method_id) = (object, method);
        Self { message, buffers: PhantomData }
    }

    /// Wraps a write-style command. Unlike `write`, the ioctl works after a change of credentials.
    pub fn command(command: u32, request: &'a [u8], response: &'a mut [u8]) -> Self {
        Self::new(object::DEVICE, method::INVOKE_WRITE)
            .input_value(attr::WRITE_CMD, &u64::from(command).to_ne_bytes())
            .input(attr::CORE_IN, request)
            .output(attr::CORE_OUT, response)
    }

    /// Adds the vendor's part of the request and of the response.
    pub fn vendor(self, request: &'a [u8], response: &'a mut [u8]) -> Self {
        self.input(attr::UHW_IN, request).output(attr::UHW_OUT, response)
    }

    /// Adds an input, unless it is empty.
    pub fn input(self, id: u16, bytes: &'a [u8]) -> Self {
        match bytes.len() {
            0 => self,
            1..=8 => self.input_value(id, bytes),
            len => self.push(id, len, bytes.as_ptr().expose_provenance() as u64),
        }
    }

    /// Adds an input of at most eight bytes, which travels in place of the pointer.
    pub fn input_value(self, id: u16, bytes: &[u8]) -> Self {
        let mut data = [0; 8];
        data[..bytes.len()].copy_from_slice(bytes);
        self.push(id, bytes.len(), u64::from_ne_bytes(data))
    }

    /// Adds an output, unless it is empty.
    pub fn output(self, id: u16, bytes: &'a mut [u8]) -> Self {
        match bytes.len() {
            0 => self,
            len => self.push(id, len, bytes.as_mut_ptr().expose_provenance() as u64),
        }
    }

    /// Names an object. For one that the call creates, give 0, and add it first.
    pub fn object(self, id: u16, handle: u32) -> Self {
        self.push(id, 0, handle.into())
    }

    fn push(mut self, attr_id: u16, len: usize, data: u64) -> Self {
        let (len, flags) = (len.try_into().unwrap_or(u16::MAX), attr_flag::MANDATORY);
        let count = &mut self.message.header.num_attrs;
        self.message.attrs[usize::from(*count)] = Attr { attr_id, len, flags, attr_data: 0, data };
        *count += 1;
        self
    }

    /// Makes the call, and returns the handle in its first attribute.
    ///
    /// # Safety
    ///
    /// Memory that the command gives to the device must be kept as [`Kernel::ioctl`] demands.
    pub unsafe fn run(mut self, kernel: &dyn Kernel, driver_id: u32) -> io::Result<u32> {
        let header = &mut self.message.header;
        let len = size_of::<IoctlHdr>() + usize::from(header.num_attrs) * size_of::<Attr>();
        (header.length, header.driver_id) = (len as u16, driver_id);
        loop {
            // SAFETY: each pointer in the message is to a buffer that is borrowed for `'a`.
            match unsafe { kernel.ioctl(&mut self.message.as_mut_bytes()[..len]) } {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|()| self.message.attrs[0].data as u32),
            }
        }
    }
}
