//! C's pointers, checked as far as they can be.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::{ptr, slice};

use bellpull::Secret;
use bellpull::verbs::PathSettings;

use crate::status::{BELLPULL_ERR_UNSUPPORTED, Failure, Result};

/// The place for a result.
pub(crate) fn out<T>(place: Option<&mut T>) -> Result<&mut T> {
    place.ok_or_else(|| Failure::invalid("the pointer for the result is NULL"))
}

/// # Safety
///
/// `text` must be NULL or a C string that outlives `'a`.
pub(crate) unsafe fn optional_text<'a>(text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    let utf8 = |text: &'a CStr| {
        text.to_str().map_err(|_| Failure::invalid(format!("{text:?} is not UTF-8")))
    };
    text.map(utf8).transpose()
}

/// # Safety
///
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(text: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(text) }?.ok_or_else(|| Failure::invalid("a name or address is NULL"))
}

/// A pointer from which a slice of `count` elements can be made, if C's claim is true.
pub(crate) fn checked<T>(start: *const c_void, count: usize) -> Result<*mut T> {
    let start = start.cast::<T>().cast_mut();
    let room = (isize::MAX as usize).min(usize::MAX - start.addr());
    match count {
        0 => Ok(ptr::dangling_mut()),
        _ if start.is_null() => Err(Failure::invalid(format!("{count} elements are at NULL"))),
        _ if !start.is_aligned() => Err(Failure::invalid("the data is not aligned for its type")),
        _ if count > room / size_of::<T>() => {
            Err(Failure::invalid(format!("a length of {count} is beyond any memory")))
        }
        _ => Ok(start),
    }
}

/// # Safety
///
/// Unless `start` is NULL, it must point to `count` elements that nothing writes during `'a`.
pub(crate) unsafe fn elements<'a, T>(start: *const c_void, count: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's promise, and the checks.
    checked(start, count).map(|start| unsafe { slice::from_raw_parts(start, count) })
}

/// # Safety
///
/// Unless `start` is NULL, it must point to `count` elements that nothing else uses during `'a`.
pub(crate) unsafe fn elements_mut<'a, T>(start: *mut c_void, count: usize) -> Result<&'a mut [T]> {
    // SAFETY: the caller's promise, and the checks.
    checked(start, count).map(|start| unsafe { slice::from_raw_parts_mut(start, count) })
}

/// # Safety
///
/// As for [`elements`].
pub(crate) unsafe fn secret(bytes: *const c_void, len: u32) -> Result<Option<Secret>> {
    // SAFETY: the caller's promise.
    let bytes: &[u8] = unsafe { elements(bytes, len as usize) }?;
    Ok((len != 0).then(|| Secret::new(bytes)).transpose()?)
}

/// Reads a list such as `traffic-class=106,mtu=1024`.
///
/// # Safety
///
/// As for [`optional_text`].
pub(crate) unsafe fn path_settings(list: *const c_char) -> Result<PathSettings> {
    // SAFETY: the caller's promise.
    let list = unsafe { optional_text(list) }?.unwrap_or_default();
    let mut settings = PathSettings::default();
    for item in list.split(',').filter(|item| !item.trim().is_empty()) {
        let wrong = |why: &dyn Display| Failure::invalid(format!("the setting {item:?}: {why}"));
        let (name, value) = item.split_once('=').ok_or_else(|| wrong(&"write NAME=VALUE"))?;
        settings.set(name, value.trim()).map_err(|why| wrong(&why))?;
    }
    Ok(settings)
}

/// Overwrites a default, unless the option was left at 0.
pub(crate) fn set_if_given(setting: &mut u32, given: u32) {
    if given != 0 {
        *setting = given;
    }
}

/// Reads options of any version: what the caller's lack is 0, and what ours lack must be.
///
/// No `T` may have padding, which C need not zero and a later version would read as a field.
///
/// # Safety
///
/// `T` must start with a `usize`, and be valid when zeroed. `given` must be NULL, or point to as
/// many bytes as that `usize` says, which are valid for the fields of `T` that they cover.
pub(crate) unsafe fn options<T>(given: *const T) -> Result<T> {
    const LARGEST: usize = 4096;
    // SAFETY: the caller's promise.
    let mut options: T = unsafe { std::mem::zeroed() };
    if given.is_null() {
        return Ok(options);
    }
    // SAFETY: the caller's promise.
    let size = unsafe { given.cast::<usize>().read() };
    if size == 0 || size > LARGEST || !size.is_multiple_of(align_of::<T>()) {
        return Err(Failure::invalid(format!(
            "the options' size is {size}; set it to their sizeof"
        )));
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { elements::<u8>(given.cast(), size) }?;
    let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        return Err(Failure::new(BELLPULL_ERR_UNSUPPORTED, "an option needs a newer libbellpull"));
    }
    // SAFETY: `known` is no longer than a `T`, and ends between two of its fields.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut options).cast(), known.len()) };
    Ok(options)
}

/// Refuses flags that this version does not have.
pub(crate) fn known_flags(flags: u32, known: u32) -> Result {
    match flags & !known {
        0 => Ok(()),
        rest => {
            Err(Failure::new(BELLPULL_ERR_UNSUPPORTED, format!("the flags {rest:#x} are unknown")))
        }
    }
}
