//! The `bellpull` command.

fn main() {}
