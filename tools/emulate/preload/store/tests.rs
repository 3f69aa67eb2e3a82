//! The CPU is the judge: each instruction stores once to memory, and once to a page that faults.

use core::arch::asm;
use core::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::vec::Vec;
use std::{eprintln, is_x86_feature_detected};

use super::*;

/// The address and the bytes of the last store that faulted.
static SEEN: Mutex<Option<(usize, u8, [u8; WIDEST_STORE])>> = Mutex::new(None);

unsafe extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives both, for a thread that has faulted on one of the stores below.
    unsafe {
        let saved = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext;
        let registers = &mut *(&raw mut saved.gregs).cast();
        let (len, bytes) = skip(&mut Cpu { registers, vectors: saved.fpregs.cast() }).unwrap();
        *SEEN.lock().unwrap() = Some(((*info).si_addr().addr(), len, bytes));
    }
}

type Instruction = unsafe fn(to: *mut u8, from: *const u8);

/// Each case loads a register from `rsi` and stores to `rdi`, which is also in `r12` and `r13`
/// because their encodings are special. `rdx` is 2.
macro_rules! cases {
    ($($feature:tt: $($load:literal => $store:literal),+;)*) => {
        [$($(($store, is_x86_feature_detected!($feature), (|to: *mut u8, from: *const u8| {
            // SAFETY: the CPU has the feature, both buffers are long enough and aligned, and no
            // case changes more than the registers that a call may.
            unsafe {
                asm!($load, $store, in("rdi") to, in("rsi") from, in("r12") to, in("r13") to,
                    in("rdx") 2_u64, clobber_abi("C"));
            }
        }) as Instruction)),+),*]
    };
}

#[test]
fn a_skipped_store_gives_the_bytes_that_the_cpu_would_write() {
    let cases = cases! {
        "sse2":
            "mov rax, [rsi]" => "mov [rdi], rax",
            "mov r11, [rsi]" => "mov [r12], r11",
            "mov r8, [rsi]" => "mov [r13], r8d",
            "mov rcx, [rsi]" => "mov [rdi + 8 * rdx + 0x20], cx",
            "mov rsi, [rsi]" => "mov [rdi + 0x800], sil",
            "lea rax, [rdi + 64]" => "mov [rax - 8], rdx",
            "shr rdi, 1" => "mov [2 * rdi + 16], rdx",
            "mov r9, [rsi]" => "movnti [rdi], r9",
            "" => "mov byte ptr [rdi], 0x81",
            "" => "mov word ptr [rdi + 2], 0x8182",
            "" => "mov dword ptr [rdi + 0x400], 0x81828384",
            "" => "mov qword ptr [rdi], -2",
            "movups xmm9, [rsi]" => "movaps [rdi + 16], xmm9",
            "movups xmm1, [rsi]" => "movups [r12 + 1], xmm1",
            "movups xmm2, [rsi]" => "movdqu [rdi], xmm2",
            "movups xmm3, [rsi]" => "movntdq [rdi], xmm3",
            "movups xmm4, [rsi]" => "movq qword ptr [rdi], xmm4",
            "movups xmm5, [rsi]" => "movd dword ptr [rdi], xmm5",
            "movups xmm6, [rsi]" => "movhps qword ptr [rdi], xmm6",
            "movups xmm7, [rsi]" => "movsd qword ptr [rdi], xmm7",
            "movups xmm0, [rsi]" => "movss dword ptr [rdi], xmm0";
        "sse4.1": "movups xmm8, [rsi]" => "pextrq qword ptr [rdi + 8], xmm8, 1";
        "movbe":
            "mov r10, [rsi]" => "movbe [rdi], r10",
            "mov rax, [rsi]" => "movbe [rdi], eax";
        "avx":
            "vmovups ymm1, [rsi]" => "vmovdqa [rdi], xmm1",
            "vmovups ymm14, [rsi]" => "vmovdqu [rdi + 32], ymm14",
            "vmovups ymm3, [rsi]" => "vmovaps [r13 + 0x800], ymm3",
            "vmovups ymm4, [rsi]" => "vextractf128 xmmword ptr [rdi + 16], ymm4, 1",
            "vzeroall" => "vmovdqu [rdi], ymm5";
        "avx512vl":
            "vmovups zmm9, [rsi]" => "vmovdqa64 [rdi + 64], zmm9",
            "vmovups zmm29, [rsi]" => "vmovups [r12], zmm29",
            "vmovups zmm16, [rsi]" => "vmovdqu64 [rdi + 0x801], ymm16";
    };
    const BLANK: u8 = 0xee;
    let source: Vec<u8> = (1..=64).collect();
    // SAFETY: the mappings are new and never freed, and this test has its process to itself.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let page = |rights| libc::mmap(core::ptr::null_mut(), 4096, rights, flags, -1, 0).cast();
        let (memory, register): (*mut u8, _) =
            (page(libc::PROT_READ | libc::PROT_WRITE), page(libc::PROT_READ));
        let mut action: libc::sigaction = core::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, core::ptr::null_mut()), 0);

        for (text, supported, store) in cases {
            if !supported {
                eprintln!("NOT RUN, as this CPU lacks it: {text}");
                continue;
            }
            memory.write_bytes(BLANK, 4096);
            store(memory, source.as_ptr());
            store(register, source.as_ptr());
            let (address, len, bytes) = SEEN.lock().unwrap().take().unwrap();
            let mut decoded = [BLANK; 4096];
            let len = usize::from(len);
            decoded[address - register.addr()..][..len].copy_from_slice(&bytes[..len]);
            assert!(decoded == memory.cast::<[u8; 4096]>().read(), "{text}: {:x?}", &bytes[..len]);
        }
    }
}

#[test]
fn what_does_more_than_store_is_refused() {
    let refused: [(&str, &[u8]); 5] = [
        ("add [rdi], rax", &[0x48, 0x01, 0x07]),
        ("lock xadd [rdi], eax", &[0xf0, 0x0f, 0xc1, 0x07]),
        ("rep movsb", &[0xf3, 0xa4]),
        ("mov [rdi], ah", &[0x88, 0x27]),
        ("vmovups [rdi]{k1}, zmm0", &[0x62, 0xf1, 0x7c, 0x49, 0x11, 0x07]),
    ];
    for (text, code) in refused {
        let mut code = code.iter();
        assert_eq!(decode(|| *code.next().unwrap()), None, "{text}");
    }
}

proptest::proptest! {
    #[test]
    fn no_bytes_name_a_register_or_a_lane_that_does_not_exist(
        escape in proptest::sample::select(&[0x0f_u8, 0x62, 0x66, 0xc4, 0xc5][..]),
        rest: [u8; 14],
    ) {
        let mut code = [escape].into_iter().chain(rest);
        match decode(|| code.next().unwrap_or(0)) {
            Some(Store { source: Source::Vector(number, start), width }) => {
                assert!(number < 32 && start + width <= WIDEST_STORE);
            }
            Some(Store { source: Source::General(number) | Source::Swapped(number), width }) => {
                assert!(number < SAVED_AT.len() && width <= 8);
            }
            _ => {}
        }
    }
}
