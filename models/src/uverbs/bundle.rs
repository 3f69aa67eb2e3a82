//! The ioctl's envelope, checked as `core/uverbs_ioctl.c` checks it.

use bellpull_hw_specs::uverbs::{Attr, IoctlHdr, attr, attr_flag};
use bellpull_providers::seam::Protection;
use nix::errno::Errno::{EFAULT, EINVAL, ENOENT, EOPNOTSUPP, EPROTONOSUPPORT};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::user::{Caller, MALFORMED, Result, Span, page_size, refuse, require};

/// What a method accepts under one attribute number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spec {
    id: u16,
    kind: Kind,
    min: usize,
    max: usize,
    /// A longer input is accepted if the excess is zero, and a longer output always.
    extensible: bool,
    mandatory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Input,
    Output,
    /// A handle or a file descriptor, given or to be created.
    Object,
}

impl Spec {
    /// Driver data, for the methods that pass some on.
    pub(crate) const UHW_IN: Self = Self::input::<()>(attr::UHW_IN).or_longer().optional();
    pub(crate) const UHW_OUT: Self = Self::output::<()>(attr::UHW_OUT).or_longer().optional();

    const fn new(id: u16, kind: Kind, size: usize) -> Self {
        Self { id, kind, min: size, max: size, extensible: false, mandatory: true }
    }

    /// An input of exactly this type's size. Constants are always `u64`.
    pub(crate) const fn input<T>(id: u16) -> Self {
        Self::new(id, Kind::Input, size_of::<T>())
    }

    pub(crate) const fn flags(id: u16) -> Self {
        Self { max: 8, ..Self::input::<u32>(id) }
    }

    pub(crate) const fn output<T>(id: u16) -> Self {
        Self::new(id, Kind::Output, size_of::<T>())
    }

    pub(crate) const fn object(id: u16) -> Self {
        Self::new(id, Kind::Object, 0)
    }

    pub(crate) const fn optional(self) -> Self {
        Self { mandatory: false, ..self }
    }

    pub(crate) const fn or_longer(self) -> Self {
        Self { max: u16::MAX as usize, ..self }
    }

    pub(crate) const fn extensible(self) -> Self {
        Self { extensible: true, ..self }
    }
}

/// Splits a message into its header and its attributes.
pub(super) fn split(message: &mut [u8], driver_id: u32) -> Result<(IoctlHdr, &mut [u8])> {
    let (header, _) = IoctlHdr::read_from_prefix(message).map_err(|_| refuse(EFAULT, MALFORMED))?;
    let length = size_of::<IoctlHdr>() + usize::from(header.num_attrs) * size_of::<Attr>();
    let reason = "the ioctl's length is not that of its attributes, or is above a page";
    require(usize::from(header.length) == length && length as u64 <= page_size(), EINVAL, reason)?;
    require(header.reserved1 == 0 && header.reserved2 == 0, EPROTONOSUPPORT, MALFORMED)?;
    require(header.driver_id == driver_id, EINVAL, "the ioctl is for another vendor's driver")?;
    Ok((
        header,
        message.get_mut(size_of::<IoctlHdr>()..length).ok_or_else(|| refuse(EFAULT, MALFORMED))?,
    ))
}

/// An attribute that the method knows.
#[derive(Debug)]
struct Argument {
    attr: Attr,
    /// Its place in the message.
    index: usize,
    input: Vec<u8>,
    output: Span,
}

/// The arguments of one call.
///
/// Buffers are checked before the method runs, so it never has an object to undo because of one.
#[derive(Debug)]
pub(crate) struct Bundle<'a> {
    caller: Caller,
    arguments: Vec<Argument>,
    message: &'a mut [u8],
}

impl<'a> Bundle<'a> {
    pub(super) fn parse(
        caller: Caller,
        message: &'a mut [u8],
        specs: impl Iterator<Item = &'static Spec> + Clone,
    ) -> Result<Self> {
        let mut arguments = Vec::<Argument>::new();
        for (index, bytes) in message.chunks_exact(size_of::<Attr>()).enumerate() {
            let attr = Attr::read_from_bytes(bytes).map_err(|_| refuse(EFAULT, MALFORMED))?;
            let demand = |condition, errno, flaw| {
                require(condition, errno, format_args!("attribute {:#x} {flaw}", attr.attr_id))
            };
            let Some(spec) = specs.clone().find(|spec| spec.id == attr.attr_id) else {
                demand(
                    attr.flags & attr_flag::MANDATORY == 0,
                    EPROTONOSUPPORT,
                    "is unknown to the model",
                )?;
                continue;
            };
            demand(
                arguments.iter().all(|seen| seen.attr.attr_id != spec.id),
                EINVAL,
                "comes twice",
            )?;
            let len = usize::from(attr.len);
            demand(
                len >= spec.min && (len <= spec.max || spec.extensible),
                EINVAL,
                "has the wrong length",
            )?;
            demand(attr.attr_data == 0, EINVAL, "sets a reserved field")?;

            let (mut input, mut output) = (Vec::new(), Span::EMPTY);
            match spec.kind {
                Kind::Input if len <= 8 => input.extend(&attr.data.as_bytes()[..len]),
                Kind::Input => {
                    input.resize(len, 0);
                    caller.buffer(attr.data, len, Protection::Read)?.read(0, &mut input);
                }
                Kind::Output => output = caller.buffer(attr.data, len, Protection::ReadWrite)?,
                Kind::Object => {}
            }
            demand(cleared(&input, spec.max), EOPNOTSUPP, "has fields that the model lacks")?;
            arguments.push(Argument { attr, index, input, output });
        }
        let bundle = Self { caller, arguments, message };
        match specs.filter(|spec| spec.mandatory).find(|spec| !bundle.has(spec.id)) {
            Some(spec) => Err(refuse(EINVAL, format_args!("attribute {:#x} is missing", spec.id))),
            None => Ok(bundle),
        }
    }

    fn argument(&self, id: u16) -> Result<&Argument> {
        self.arguments.iter().find(|argument| argument.attr.attr_id == id).ok_or(ENOENT)
    }

    pub(crate) fn has(&self, id: u16) -> bool {
        self.argument(id).is_ok()
    }

    pub(crate) fn get<T: FromBytes + IntoBytes>(&self, id: u16) -> Result<T> {
        Ok(padded(&self.argument(id)?.input))
    }

    /// A constant, which must fit the type that the kernel keeps it in.
    pub(crate) fn constant<T: TryFrom<u64>>(&self, id: u16) -> Result<T> {
        self.get::<u64>(id)?
            .try_into()
            .map_err(|_| refuse(EINVAL, format_args!("attribute {id:#x} is out of range")))
    }

    pub(crate) fn flags(&self, id: u16, allowed: u32) -> Result<u32> {
        let flags = match self.argument(id).map(|argument| argument.input.len()) {
            Err(_) => 0,
            Ok(4) => self.get(id)?,
            Ok(8) => self.constant(id)?,
            Ok(_) => return Err(refuse(EINVAL, "flags take four or eight bytes")),
        };
        require(flags & !allowed == 0, EINVAL, "a flag is unknown").map(|()| flags)
    }

    /// The handle or file descriptor that the caller gave.
    pub(crate) fn object(&self, id: u16) -> Result<i64> {
        Ok(self.argument(id)?.attr.data as i64)
    }

    /// Tells the caller the handle or file descriptor that the method created.
    pub(crate) fn created(&mut self, id: u16, handle: u32) {
        self.update(id, |attr| attr.data = handle.into());
    }

    pub(crate) fn output_len(&self, id: u16) -> usize {
        self.argument(id).map_or(0, |argument| argument.output.len())
    }

    /// Writes as much of a result as the caller has room for, if it asked for it at all.
    pub(crate) fn put(&mut self, id: u16, value: &(impl IntoBytes + Immutable + ?Sized)) {
        if let Ok(argument) = self.argument(id) {
            argument.output.write(0, value);
            self.mark_valid(id);
        }
    }

    /// As [`Self::put`], and zeroes the rest of the caller's buffer.
    pub(crate) fn put_struct(&mut self, id: u16, value: &(impl IntoBytes + Immutable)) {
        let mut bytes = value.as_bytes().to_vec();
        bytes.resize(self.output_len(id), 0);
        self.put(id, &bytes[..]);
    }

    pub(super) fn mark_valid(&mut self, id: u16) {
        self.update(id, |attr| attr.flags |= attr_flag::VALID_OUTPUT);
    }

    fn update(&mut self, id: u16, change: impl FnOnce(&mut Attr)) {
        if let Ok(&Argument { mut attr, index, .. }) = self.argument(id) {
            change(&mut attr);
            let place = &mut self.message[index * size_of::<Attr>()..][..size_of::<Attr>()];
            place.copy_from_slice(attr.as_bytes());
        }
    }

    pub(super) fn input(&self, id: u16) -> &[u8] {
        self.argument(id).map_or(&[], |argument| &argument.input)
    }

    /// The vendor's part of the call.
    pub(crate) fn udata(&self) -> Udata<'_> {
        let output = self.argument(attr::UHW_OUT).map_or(Span::EMPTY, |argument| argument.output);
        Udata { caller: self.caller, input: self.input(attr::UHW_IN), output }
    }
}

/// Driver data in and out, as `struct ib_udata`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Udata<'a> {
    pub(crate) caller: Caller,
    pub(crate) input: &'a [u8],
    pub(crate) output: Span,
}

impl Udata<'_> {
    /// The request, with zeroes for the fields that an older library leaves off.
    pub(crate) fn request<T: FromBytes + IntoBytes>(&self) -> T {
        padded(self.input)
    }

    /// Responds as `ib_copy_to_udata` does, which takes the room for granted.
    pub(crate) fn respond(&self, response: &(impl IntoBytes + Immutable)) -> Result<()> {
        require(
            size_of_val(response) <= self.output.len(),
            EFAULT,
            "the driver's response has no room",
        )?;
        self.output.write(0, response);
        Ok(())
    }
}

/// Whether there is nothing but zeroes from `offset` on.
pub(crate) fn cleared(bytes: &[u8], offset: usize) -> bool {
    bytes.iter().skip(offset).all(|&byte| byte == 0)
}

/// A struct that starts with these bytes, and has zeroes for the rest.
pub(super) fn padded<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let len = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    value
}
