//! The bytes of a call and of its answer. Each end checks all that it gets.

use anyhow::{Context, Result, ensure};

pub const LEN: usize = 32;
pub type Bytes = [u8; LEN];

/// Call `number` is its products with these, so that every word differs from call to call.
const FACTORS: [u64; 4] = [1, 0x9E37_79B9_7F4A_7C15, 0xBF58_476D_1CE4_E5B9, 0x94D0_49BB_1331_11EB];

#[inline(always)]
fn words(number: u64, mask: u64) -> Bytes {
    let words = FACTORS.map(|factor| (number.wrapping_mul(factor) ^ mask).to_ne_bytes());
    words.as_flattened().try_into().expect("four words are a message")
}

/// A word at a time, as the C compiler has it. Wider loads would stall on the stores of `words`.
#[inline(always)]
fn is_message(bytes: &[u8], number: u64, mask: u64) -> bool {
    let differences = bytes
        .as_chunks()
        .0
        .iter()
        .zip(FACTORS)
        .map(|(word, factor)| u64::from_ne_bytes(*word) ^ number.wrapping_mul(factor) ^ mask);
    bytes.len() == LEN && differences.fold(0, |any, difference| any | difference) == 0
}

#[inline(always)]
fn first_word(bytes: &[u8]) -> Result<u64> {
    Ok(u64::from_ne_bytes(*bytes.first_chunk().context("a message is too short")?))
}

#[inline(always)]
pub fn request(number: u64) -> Bytes {
    words(number, 0)
}

/// Gives the request's number.
#[inline(always)]
pub fn check_request(bytes: &[u8]) -> Result<u64> {
    let number = first_word(bytes)?;
    ensure!(is_message(bytes, number, 0), "call {number} has arrived changed");
    Ok(number)
}

/// It is the request, inverted.
#[inline(always)]
pub fn answer(number: u64) -> Bytes {
    words(number, !0)
}

/// The number of the call that an answer claims to be for.
#[inline(always)]
pub fn number_of(answer: &[u8]) -> Result<u64> {
    Ok(!first_word(answer)?)
}

#[inline(always)]
pub fn check(answer: &[u8], number: u64) -> Result<()> {
    ensure!(is_message(answer, number, !0), "the answer to call {number} is wrong");
    Ok(())
}
