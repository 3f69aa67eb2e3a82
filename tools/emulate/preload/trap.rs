//! Takes the fault of each store to a register, and leaves every other to the program.
//!
//! The program goes on setting and reading its handler for `SIGSEGV`, but that handler is kept
//! here and called from ours. No thread may block the signal, or Linux would kill it for a store.

use core::arch::{asm, naked_asm};
use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};
use core::mem::offset_of;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::node::{self, Turn};
use crate::registers;
use crate::store::{self, Cpu};
use crate::sys::{self, hooks};
use crate::wire::Message;

const SIGSEGV: c_int = 11;
const SIGSEGV_BIT: u64 = 1 << (SIGSEGV - 1);
const SIG_DFL: usize = 0;
const SIG_IGN: usize = 1;
const SIG_UNBLOCK: c_int = 1;
const SA_SIGINFO: u32 = 4;
const SA_ONSTACK: u32 = 0x0800_0000;
const SA_RESTART: u32 = 0x1000_0000;
const SA_NODEFER: u32 = 0x4000_0000;
const SA_RESETHAND: u32 = 0x8000_0000;

/// `sigset_t`, of which Linux uses the first word.
type Set = [u64; 16];

/// `struct sigaction`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Action {
    handler: usize,
    mask: Set,
    flags: u32,
    restorer: usize,
}

const DEFAULT: Action = Action { handler: SIG_DFL, mask: [0; 16], flags: 0, restorer: 0 };

/// The start of `siginfo_t`.
#[repr(C)]
struct Info {
    signal_and_errno: [c_int; 2],
    /// Positive for a fault, as against a signal that somebody sent.
    code: c_int,
    address: usize,
}

/// The start of `ucontext_t`.
#[repr(C)]
struct Context {
    before: [u64; 5],
    registers: [u64; 23],
    vectors: *const u8,
    reserved: [u64; 8],
    blocked: u64,
}

unsafe extern "C" {
    /// glibc's own `sigaction`, whoever else has hooked that name.
    fn __sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
}

hooks! {
    sigaction: (signal: c_int, new: *const Action, old: *mut Action) -> c_int = |next| {
        if signal != SIGSEGV || !INSTALLED.load(Relaxed) {
            // A handler may ring a doorbell too.
            let new = new.as_ref().map(|new| Action { mask: without_faults(new.mask), ..*new });
            return next(signal, new.as_ref().map_or(core::ptr::null(), |new| new), old);
        }
        let new = new.as_ref().copied();
        let before = with_theirs(|theirs| core::mem::replace(theirs, new.unwrap_or(*theirs)));
        if !old.is_null() {
            old.write(before);
        }
        0
    };
    signal, __sysv_signal: (number: c_int, handler: usize) -> usize = |next| {
        if number != SIGSEGV || !INSTALLED.load(Relaxed) {
            return next(number, handler);
        }
        let new = Action { handler, flags: SA_RESTART, ..DEFAULT };
        with_theirs(|theirs| core::mem::replace(theirs, new)).handler
    };
    sigprocmask, pthread_sigmask: (how: c_int, new: *const Set, old: *mut Set) -> c_int = |next| {
        match new.as_ref() {
            Some(&set) if how != SIG_UNBLOCK => next(how, &without_faults(set), old),
            _ => next(how, new, old),
        }
    };
}

fn without_faults(mut set: Set) -> Set {
    set[0] &= !SIGSEGV_BIT;
    set
}

static INSTALLED: AtomicBool = AtomicBool::new(false);

/// What the program has asked for.
struct Theirs(UnsafeCell<Action>);

// SAFETY: it is only reached through `with_theirs`.
unsafe impl Sync for Theirs {}

fn with_theirs<T>(run: impl FnOnce(&mut Action) -> T) -> T {
    static THEIRS: Theirs = Theirs(UnsafeCell::new(DEFAULT));
    let _turn = Turn::take(sys::getpid());
    // SAFETY: one thread has the turn at a time, and no handler interrupts it.
    run(unsafe { &mut *THEIRS.0.get() })
}

/// Puts our handler in front of the current one, which a library may have set behind our back.
pub fn install() {
    let handler = if is_under_valgrind() { on_fault_under_valgrind } else { on_fault };
    let (handler, flags) = (handler as *const () as usize, SA_SIGINFO | SA_ONSTACK | SA_RESTART);
    let ours = Action { handler, mask: [u64::MAX; 16], flags, ..DEFAULT };
    with_theirs(|theirs| {
        let mut current = DEFAULT;
        // SAFETY: both actions are live, and the handler takes what `SA_SIGINFO` passes.
        if unsafe { __sigaction(SIGSEGV, &ours, &mut current) } == 0 && current.handler != handler {
            *theirs = current;
        }
        INSTALLED.store(true, Relaxed);
    });
}

/// Valgrind's client request `RUNNING_ON_VALGRIND`, from `valgrind.h`.
fn is_under_valgrind() -> bool {
    let request = [0x1001u64, 0, 0, 0, 0, 0];
    let mut answer = 0u64;
    // SAFETY: on a CPU the rotations add up to two whole turns, and change only the flags.
    // Valgrind recognises the sequence, reads the request and writes its answer to rdx.
    unsafe {
        asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") request.as_ptr(),
            inout("rdx") answer,
            options(nostack, readonly),
        );
    }
    answer != 0
}

/// Calls [`on_fault`] with the vector registers, from which a BlueFlame copy is stored.
///
/// Valgrind does not save them in the signal's context, as Linux does. It leaves them as they
/// were, so they are saved here, before any compiled code can change them.
#[unsafe(naked)]
unsafe extern "C" fn on_fault_under_valgrind(_: c_int, _: *mut Info, _: *mut Context) {
    naked_asm!(
        "push rbp; mov rbp, rsp",
        // Room for the x87, SSE and AVX components. Valgrind has no AVX-512.
        "sub rsp, 832; and rsp, -64",
        "mov [rdx + {vectors}], rsp",
        "mov r8, rdx; mov eax, 7; xor edx, edx; xsave [rsp]; mov rdx, r8",
        "call {on_fault}",
        "leave; ret",
        vectors = const offset_of!(Context, vectors),
        on_fault = sym on_fault,
    )
}

unsafe extern "C" fn on_fault(_: c_int, info: *mut Info, context: *mut Context) {
    // SAFETY: the kernel gives both, for this call alone. The context is that of a thread which
    // has just fetched and begun the instruction that it points to.
    unsafe {
        let register = registers::find((*info).address).filter(|_| (*info).code > 0);
        if let Some((node, offset)) = register {
            let mut cpu = Cpu { registers: &mut (*context).registers, vectors: (*context).vectors };
            if let Some((len, bytes)) = store::skip(&mut cpu) {
                // As with a card that has been pulled, a store that reaches nobody is dropped.
                let _ = node::ask(node, Message::Store { offset, len, bytes });
                return;
            }
            sys::complain("a doorbell page was written by an instruction that is not a plain move");
        }
        pass_on(info, context);
    }
}

/// Does what the kernel would have done without us.
///
/// # Safety
///
/// The arguments must be those of the signal that is being handled.
unsafe fn pass_on(info: *mut Info, context: *mut Context) {
    let action = with_theirs(|theirs| match theirs.flags & SA_RESETHAND {
        0 => *theirs,
        _ => core::mem::replace(theirs, DEFAULT),
    });
    // SAFETY: the caller's promise, and the handler is one that the program gave for this signal.
    // One that takes only the signal's number ignores the other arguments.
    unsafe {
        match (action.handler, (*info).code > 0) {
            (SIG_IGN, false) => {}
            // On our return a fault happens again, and a signal that was sent is pending.
            (SIG_DFL | SIG_IGN, fault) => {
                __sigaction(SIGSEGV, &DEFAULT, core::ptr::null_mut());
                if !fault {
                    sys::raise(SIGSEGV);
                }
            }
            (handler, _) => {
                type Handler = unsafe extern "C" fn(c_int, *mut Info, *mut c_void);
                let itself = if action.flags & SA_NODEFER == 0 { SIGSEGV_BIT } else { 0 };
                sys::block_signals((*context).blocked | action.mask[0] | itself);
                core::mem::transmute::<usize, Handler>(handler)(SIGSEGV, info, context.cast());
            }
        }
    }
}
