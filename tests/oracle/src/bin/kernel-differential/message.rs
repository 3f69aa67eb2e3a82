//! One ioctl, in a form that suits both sides and is easy to spoil.

use bellpull_hw_specs::uverbs::{IoctlHdr, attr, attr_flag, method, object};

use crate::fields::{Field, Fields, Name, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Input,
    Output,
    /// A handle or a file descriptor that is given.
    Object,
    /// One that is created.
    Created,
}

#[derive(Clone, Debug)]
pub struct Attribute {
    pub id: u16,
    pub name: &'static str,
    pub kind: Kind,
    pub fields: Fields,
    /// The length that it claims.
    pub len: usize,
    /// What an input is padded with, up to that length.
    pub padding: u8,
    /// Whether it points to memory that cannot be accessed, and not to its fields.
    pub dangles: bool,
    pub flags: u16,
    pub reserved: u16,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub object: u16,
    pub method: u16,
    pub attributes: Vec<Attribute>,
    /// Has the last word on the header.
    pub header: fn(&mut IoctlHdr),
}

/// Driver data: the request and the response.
pub type Udata = (Fields, Fields);

impl Message {
    pub fn method(object: u16, method: u16) -> Self {
        Self { object, method, attributes: Vec::new(), header: |_| () }
    }

    /// A write-style command.
    pub fn command(number: u32, request: Fields, response: Fields) -> Self {
        let mut message = Self::method(object::DEVICE, method::INVOKE_WRITE)
            .constant(attr::WRITE_CMD, "command", number)
            .with(attr::CORE_IN, "request", Kind::Input, request)
            .with(attr::CORE_OUT, "response", Kind::Output, response);
        message.field("command").varies = false;
        message
    }

    pub fn udata(self, (request, response): Udata) -> Self {
        self.with(attr::UHW_IN, "udata request", Kind::Input, request.within("udata")).with(
            attr::UHW_OUT,
            "udata response",
            Kind::Output,
            response.within("udata"),
        )
    }

    /// Adds an attribute, unless it has no fields.
    pub fn with(mut self, id: u16, name: &'static str, kind: Kind, fields: Fields) -> Self {
        let len = if matches!(kind, Kind::Input | Kind::Output) { fields.size() } else { 0 };
        let (padding, dangles, flags, reserved) = (0, false, attr_flag::MANDATORY, 0);
        let attribute =
            Attribute { id, name, kind, fields, len, padding, dangles, flags, reserved };
        self.attributes.extend((!attribute.fields.0.is_empty()).then_some(attribute));
        self
    }

    fn single(self, id: u16, name: &'static str, kind: Kind, width: usize, value: Value) -> Self {
        self.with(id, name, kind, Fields::new(&[(name, width)]).set(name, value))
    }

    /// Adds an input of four bytes.
    pub fn input(self, id: u16, name: &'static str, value: impl Into<Value>) -> Self {
        self.single(id, name, Kind::Input, 4, value.into())
    }

    /// Adds an input of eight bytes.
    pub fn constant(self, id: u16, name: &'static str, value: impl Into<Value>) -> Self {
        self.single(id, name, Kind::Input, 8, value.into())
    }

    /// Adds an output that is compared.
    pub fn output(self, id: u16, name: &'static str, width: usize) -> Self {
        self.single(id, name, Kind::Output, width, Value::default())
    }

    /// Adds an output that defines a name.
    pub fn naming(self, id: u16, name: &'static str, width: usize, defined: Name) -> Self {
        self.single(id, name, Kind::Output, width, defined.into())
    }

    pub fn object(self, id: u16, name: &'static str, handle: Name) -> Self {
        self.single(id, name, Kind::Object, 8, handle.into())
    }

    pub fn creating(self, id: u16, handle: Name) -> Self {
        self.single(id, "new handle", Kind::Created, 8, handle.into())
    }

    pub fn fields(&mut self) -> impl Iterator<Item = &mut Field> {
        self.attributes.iter_mut().flat_map(|attribute| &mut attribute.fields.0)
    }

    /// The first field of this name. Requests come before responses.
    pub fn field(&mut self, name: &str) -> &mut Field {
        self.fields().find(|field| field.name == name).expect(name)
    }

    pub fn set(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.field(name).value = value.into();
        self
    }

    /// Has the reply define `name` where it would have defined `usual`.
    pub fn defining(mut self, usual: Name, name: Name) -> Self {
        let fields = self.fields().filter(|field| field.value == usual.into());
        fields.for_each(|field| field.value = name.into());
        self
    }

    /// Leaves alone all fields but those whose names start with one of these.
    pub fn varying(mut self, names: &[&str]) -> Self {
        self.fields().for_each(|it| it.varies = names.iter().any(|name| it.name.starts_with(name)));
        self
    }
}
