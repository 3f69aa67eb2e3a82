//! The firmware beneath a small driver of our own, with no QEMU.

mod commands;
mod driver;
mod hostile;
mod queues;
mod traffic;
