//! The bnxt models.

mod commands;
mod completions;
mod doorbells;
mod replay;
mod rig;
