//! Engines, and listening.

use std::ffi::{CString, c_char, c_void};
use std::time::Duration;

use bellpull::verbs::DeviceOptions;
use bellpull::{Engine, EngineOptions, ListenOptions, Listener, Server};

use crate::arguments::{self, known_flags, optional_text, out, path_settings, secret, text};
use crate::handles::{Handle, handle};
use crate::status::{bellpull_status, boundary};

/// An open device, from which memory, listeners and workers are made.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bellpull_engine {
    id: u64,
}
handle!(bellpull_engine => Opened, "engine");

pub(crate) struct Opened {
    pub(crate) engine: Engine,
    device: CString,
}

/// A TCP socket on which peers connect.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bellpull_listener {
    id: u64,
}
handle!(bellpull_listener => Listening, "listener");

pub(crate) enum Listening {
    Manual(Listener),
    Serving(Server),
}

/// BELLPULL_ENGINE_ flags, combined with |.
pub type bellpull_engine_flags = u32;
/// Refuse every device that is not a NIC.
pub const BELLPULL_ENGINE_REQUIRE_HARDWARE: bellpull_engine_flags = 1;

/// BELLPULL_LISTEN_ flags, combined with |.
pub type bellpull_listen_flags = u32;
/// A thread accepts every client, and frees each when it has gone.
pub const BELLPULL_LISTEN_SERVE: bellpull_listen_flags = 1;

/// How to open an engine. The environment's BELLPULL_ variables fill what is left at 0.
#[repr(C)]
pub struct bellpull_engine_options {
    /// The sizeof this struct.
    size: usize,
    /// Such as "mlx5_0" or "soft". By default, the first usable of a NIC, rxe and "soft".
    device: *const c_char,
    /// How peers on this host are reached: "auto", "p2p" (a mapping) or "rdma".
    path: *const c_char,
    /// Path settings for all its connections, such as "traffic-class=106,service-level=3". They are
    /// named as the flags in `bellpull bench --help` are.
    settings: *const c_char,
    /// How long a peer may leave work unanswered before it has failed. 5000 by default.
    timeout_ms: u32,
    /// BELLPULL_ENGINE_REQUIRE_HARDWARE, or 0.
    flags: bellpull_engine_flags,
}

/// How to listen.
#[repr(C)]
pub struct bellpull_listen_options {
    /// The sizeof this struct.
    size: usize,
    /// A secret that clients must prove they know. It never crosses the wire.
    secret: *const c_void,
    /// Its length, or 0 for none.
    secret_len: u32,
    /// BELLPULL_LISTEN_SERVE, or 0 to take each client with bellpull_accept().
    flags: bellpull_listen_flags,
}

/// Opens an engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_engine_open(
    options: *const bellpull_engine_options,
    engine: Option<&mut bellpull_engine>,
) -> bellpull_status {
    boundary(|| {
        let engine = out(engine)?;
        // SAFETY: the header's rules for options and strings.
        let (name, path, settings, given) = unsafe {
            let given = arguments::options(options)?;
            let (name, path) = (optional_text(given.device)?, optional_text(given.path)?);
            (name, path, path_settings(given.settings)?, given)
        };
        known_flags(given.flags, BELLPULL_ENGINE_REQUIRE_HARDWARE)?;
        let mut device = name.map(DeviceOptions::named).unwrap_or_default();
        device.require_hardware = given.flags & BELLPULL_ENGINE_REQUIRE_HARDWARE != 0;
        device.path_settings = settings;
        let mut options = EngineOptions::default();
        options.devices.push(device);
        options.path = path.map(str::parse).transpose()?;
        options.timeout =
            (given.timeout_ms != 0).then(|| Duration::from_millis(given.timeout_ms.into()));
        let opened = Engine::open(&options)?;
        let name = opened.devices().next().and_then(|device| CString::new(device.name()).ok());
        *engine = Handle::new(Opened { engine: opened, device: name.unwrap_or_default() });
        Ok(())
    })
}

/// Gives the name of the device that an engine has opened, which lasts until the handle is closed.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_engine_device(
    engine: bellpull_engine,
    name: Option<&mut *const c_char>,
) -> bellpull_status {
    boundary(|| {
        *out(name)? = engine.get()?.device.as_ptr();
        Ok(())
    })
}

/// Closes an engine. What was made from it goes on working, and the device closes with the last.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_engine_close(engine: bellpull_engine) -> bellpull_status {
    boundary(|| engine.close().map(drop))
}

/// Listens on an address such as "127.0.0.1:7471". Port 0 picks a free one. Without a secret,
/// whoever can reach the address can use every key that is published.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_listen(
    engine: bellpull_engine,
    address: *const c_char,
    options: *const bellpull_listen_options,
    listener: Option<&mut bellpull_listener>,
) -> bellpull_status {
    boundary(|| {
        let (listener, mut settings) = (out(listener)?, ListenOptions::default());
        // SAFETY: the header's rules for options, strings and lengths.
        let (address, flags) = unsafe {
            let given = arguments::options(options)?;
            settings.secret = secret(given.secret, given.secret_len)?;
            (text(address)?, given.flags)
        };
        known_flags(flags, BELLPULL_LISTEN_SERVE)?;
        let listening = engine.get()?.engine.listen_with(address, &settings)?;
        *listener = Handle::new(match flags & BELLPULL_LISTEN_SERVE {
            0 => Listening::Manual(listening),
            _ => Listening::Serving(listening.serve()?),
        });
        Ok(())
    })
}

/// Gives the TCP port that a listener is bound to.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_listener_port(
    listener: bellpull_listener,
    port: Option<&mut u16>,
) -> bellpull_status {
    boundary(|| {
        *out(port)? = match &*listener.get()? {
            Listening::Manual(listener) => listener.local_addr().port(),
            Listening::Serving(server) => server.local_addr().port(),
        };
        Ok(())
    })
}

/// Stops listening. Clients that it serves are disconnected, and accepted peers are left alone.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_listener_close(listener: bellpull_listener) -> bellpull_status {
    boundary(|| listener.close().map(drop))
}
