//! Virtual NICs that stand beneath the real providers.
