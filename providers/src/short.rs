//! Copying a few bytes into a WQE without calling `memcpy`.

use std::ptr::copy_nonoverlapping;

/// Copies at most 64 bytes, as two moves that may overlap. With a constant length, it folds to the
/// fewest moves that will do.
///
/// # Safety
///
/// `to` must be writable for `from.len()` bytes that nothing else is using.
#[inline(always)]
pub(crate) unsafe fn copy_short(from: &[u8], to: *mut u8) {
    debug_assert!(from.len() <= 64);
    let (from, len) = (from.as_ptr(), from.len());
    // SAFETY: each arm moves the first and the last `width` bytes, where `width <= len`.
    let ends = |width: usize| unsafe {
        copy_nonoverlapping(from, to, width);
        copy_nonoverlapping(from.add(len - width), to.add(len - width), width);
    };
    match len {
        8..=16 => ends(8),
        17..=32 => ends(16),
        33.. => ends(32),
        4..=7 => ends(4),
        2..=3 => ends(2),
        1 => ends(1),
        0 => {}
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_every_length_and_no_more() {
        let source: Vec<u8> = (1..=64).collect();
        for len in 0..=64 {
            let mut target = [0; 65];
            // SAFETY: the target is longer than the source.
            unsafe { super::copy_short(&source[..len], target.as_mut_ptr()) };
            assert_eq!(target[..len], source[..len]);
            assert!(target[len..].iter().all(|&byte| byte == 0), "{len}");
        }
    }
}
