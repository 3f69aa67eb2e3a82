//! Opening a bnxt_re device: which chip it is, and what its kernel driver grants.

use std::sync::{Arc, Mutex};

use bellpull_base::os::lock;
use bellpull_base::{ErrorExt, error, log};
use bellpull_hw_specs::bnxt::{
    self as abi, CHIP_NUM_MASK, CqBase, HEADER_SLOTS, SLOT, chip_num, uctx_mask, uctx_support,
    wqe_mode,
};
use bellpull_hw_specs::uverbs::driver_id;
use zerocopy::IntoBytes;

use super::Cq;
use super::address::SharedPage;
use super::doorbell::DoorbellPage;
use super::shape::Rules;
use crate::dispatch::AnyCompletionRing;
use crate::provider::{AddressVector, Destination, Handle, Opened, Provider};
use crate::seam::Kernel;
use crate::uverbs::{self, Vendor};
use crate::verbs::{BringUp, CqId, DeviceOptions, LinkLayer};
use crate::{Error, Result};

pub(crate) const VENDOR: Vendor = Vendor {
    name: "bnxt_re",
    driver_id: driver_id::BNXT_RE,
    abi_versions: &[abi::ABI_VERSION],
    pd_response_len: size_of::<abi::PdResp>(),
    max_retries: 7,
    is_full_with_eio: true,
    doorbell_page_comes_with_pd: true,
    modify_srq_len: 0,
    // The event is not sure to come. Like its send queue, a queue pair is taken to have stopped
    // when the firmware has answered.
    flushes_until_last_wqe: false,
};

/// The NIC reports a send queue's progress in 16 bits.
const MAX_QUEUE_DEPTH: u32 = 1 << 15;

#[derive(Debug)]
pub(super) struct Context {
    pub uverbs: Arc<uverbs::Context>,
    pub rules: Rules,
    /// As the kernel advertises it.
    pub max_srq_wr: u32,
    paced: bool,
    doorbell_page: Mutex<Option<Arc<DoorbellPage>>>,
    shared_page: Mutex<SharedPage>,
}

pub(crate) fn open(kernel: Arc<dyn Kernel>, options: &DeviceOptions) -> Result<Opened> {
    let request =
        abi::UctxReq { comp_mask: uctx_support::POW2_SUPPORT | uctx_support::VAR_WQE_SUPPORT };
    let mut granted = abi::UctxResp::default();
    let uverbs =
        uverbs::Context::open(kernel, &VENDOR, request.as_bytes(), granted.as_mut_bytes())?;
    let variable = check_chip(&granted, options.bring_up)?;

    let has = |bit: u64| granted.comp_mask & bit != 0;
    let mut capabilities = uverbs.capabilities();
    let rules = Rules {
        variable,
        msn_table: has(uctx_mask::MSN_TABLE_ENABLED),
        powers_of_two: !has(uctx_mask::POW2_DISABLED),
        max_requests: capabilities.max_queue_depth,
        max_completions: granted.max_cqd,
    };
    log!(DEBUG, chip = format_args!("{:#x}", granted.chip_id0), ?rules, "opened bnxt_re");

    let max_srq_wr = capabilities.max_srq_depth;
    let data_slots = (rules.longest_wqe() - HEADER_SLOTS) as u32;
    capabilities.max_segments = capabilities.max_segments.min(data_slots);
    capabilities.max_inline = capabilities.max_segments * SLOT as u32;
    capabilities.max_queue_depth = capabilities.max_queue_depth.min(MAX_QUEUE_DEPTH);
    // `bnxt_re_create_srq` refuses the depth that it advertises.
    capabilities.max_srq_depth = capabilities.max_srq_depth.saturating_sub(1).min(MAX_QUEUE_DEPTH);
    capabilities.max_cq_depth = rules.deepest_cq();
    // The kernel's command to the firmware has no field for it.
    capabilities.udp_source_port = false;

    let paced = has(uctx_mask::DBR_PACING_ENABLED);
    let context = Context {
        uverbs: uverbs.clone(),
        rules,
        max_srq_wr,
        paced,
        doorbell_page: Mutex::new(None),
        shared_page: Mutex::default(),
    };
    Ok(Opened { provider: Box::new(Arc::new(context)), control: uverbs, capabilities })
}

/// Refuses a chip whose formats are not known, and tells whether its send entries are variable.
fn check_chip(granted: &abi::UctxResp, bring_up: Option<BringUp>) -> Result<bool> {
    if granted.comp_mask & uctx_mask::HAVE_CCTX == 0 {
        return Err(error!(Unsupported, "its kernel driver does not say which chip it is")
            .remedy("use a newer Linux"));
    }
    let mode = match granted.comp_mask & uctx_mask::HAVE_MODE {
        0 => wqe_mode::STATIC,
        _ => granted.mode,
    };
    if mode > wqe_mode::VARIABLE || granted.cqe_sz as usize != size_of::<CqBase>() {
        let size = granted.cqe_sz;
        return Err(error!(
            Unsupported,
            "its kernel driver chose WQE mode {mode} and CQEs of {size} bytes, and Bellpull knows \
             modes 0 and 1 with 32 bytes"
        ));
    }
    let variable = mode == wqe_mode::VARIABLE;
    let reports_msn_table = granted.comp_mask & uctx_mask::MSN_TABLE_ENABLED != 0;

    use chip_num::{BCM57502, BCM57504, BCM57508, BCM57608, BCM58818};
    let chip = granted.chip_id0 & CHIP_NUM_MASK;
    match (chip, bring_up) {
        // Kernels before 6.11 give a Thor2 an MSN table and do not report it. Variable WQEs came
        // later still, so a kernel that grants those can be believed if it reports no such table.
        (BCM57608 | BCM58818, _) if !variable && !reports_msn_table => Err(error!(
            Unsupported,
            "its kernel driver does not report this Thor2's MSN table, and with the wrong table a \
             lost packet can corrupt data"
        )
        .remedy("use Linux 6.11 or later, or RHEL 9.6 or later")),
        (BCM57508 | BCM57504 | BCM57502 | BCM57608 | BCM58818, _) => Ok(variable),
        (_, None) => {
            Err(error!(Unsupported, "its chip {chip:#06x} is neither Thor (P5) nor Thor2 (P7)")
                .remedy("to try it on a test machine, set BELLPULL_BRING_UP to bnxt-p5 or bnxt-p7"))
        }
        (_, Some(BringUp::BnxtP5)) if variable => Err(error!(
            Unsupported,
            "its chip {chip:#06x} has variable WQEs, so it is not like a P5; try bnxt-p7"
        )),
        (_, Some(assumed)) => {
            log!(
                WARN,
                "BRING-UP: driving the unknown chip {chip:#06x} as {assumed}; if the guess is \
                 wrong, the NIC may hang or corrupt memory"
            );
            Ok(variable)
        }
    }
}

impl Context {
    /// The page that all of the context's queues share. A NIC has few, so it is taken only when the
    /// first queue needs it, and listing devices takes none.
    pub fn doorbell_page(&self) -> Result<Arc<DoorbellPage>> {
        let mut page = lock(&self.doorbell_page);
        Ok(match &*page {
            Some(page) => page.clone(),
            None => page.insert(DoorbellPage::map(&self.uverbs, self.paced)?).clone(),
        })
    }
}

impl Provider for Arc<Context> {
    fn create_cq(&self, id: CqId, depth: u32) -> Result<(Handle, AnyCompletionRing)> {
        Cq::create(self, id, depth).map(|cq| (cq.handle, AnyCompletionRing::Bnxt(cq)))
    }

    fn create_ah(
        &self,
        pd: Handle,
        _: LinkLayer,
        to: &AddressVector,
    ) -> Result<(Option<Handle>, Destination)> {
        // In a forked child the lock may be held for ever.
        self.uverbs
            .check_process()
            .map_err(|cause| Error::os("create an address handle", cause))?;
        let (handle, ah_number) = lock(&self.shared_page).create_ah(&self.uverbs, pd, to)?;
        Ok((Some(handle), Destination { ah_number, ..Destination::default() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granted(chip_id0: u32, mode: u32) -> abi::UctxResp {
        let comp_mask = uctx_mask::HAVE_CCTX | uctx_mask::HAVE_MODE | uctx_mask::MSN_TABLE_ENABLED;
        abi::UctxResp { chip_id0, mode, comp_mask, cqe_sz: 32, ..Default::default() }
    }

    #[test]
    fn a_known_chip_gets_the_mode_that_the_kernel_chose() {
        for chip in [0x1750, 0x1751, 0x1752, 0x0101_1760, 0xd818] {
            assert!(!check_chip(&granted(chip, 0), None).unwrap());
        }
        assert!(check_chip(&granted(0x1760, 1), Some(BringUp::BnxtP5)).unwrap());
        let silent = abi::UctxResp { comp_mask: uctx_mask::HAVE_CCTX, ..granted(0x1750, 1) };
        assert!(!check_chip(&silent, None).unwrap());
    }

    #[test]
    fn a_thor2_has_a_psn_table_only_on_a_kernel_that_would_report_the_other() {
        let comp_mask = uctx_mask::HAVE_CCTX | uctx_mask::HAVE_MODE;
        for chip in [0x1760, 0xd818] {
            let check =
                |mode| check_chip(&abi::UctxResp { comp_mask, ..granted(chip, mode) }, None);
            assert!(check(wqe_mode::STATIC).unwrap_err().to_string().contains("MSN table"));
            assert!(check(wqe_mode::VARIABLE).unwrap());
        }
    }

    #[test]
    fn an_unknown_chip_is_driven_only_on_request() {
        let refusal = |granted, bring_up| check_chip(&granted, bring_up).unwrap_err().to_string();
        let text = refusal(granted(0x1780, 1), None);
        assert!(text.contains("0x1780") && text.contains("BELLPULL_BRING_UP"), "{text}");
        assert!(refusal(granted(0x1780, 1), Some(BringUp::BnxtP5)).contains("try bnxt-p7"));
        assert!(check_chip(&granted(0x1780, 1), Some(BringUp::BnxtP7)).unwrap());
        assert!(!check_chip(&granted(0x1780, 0), Some(BringUp::BnxtP5)).unwrap());

        // No option makes up for a format that is not known.
        let as_p7 = Some(BringUp::BnxtP7);
        assert!(refusal(granted(0x1760, 2), as_p7).contains("mode 2"));
        let wide = abi::UctxResp { cqe_sz: 64, ..granted(0x1760, 1) };
        assert!(refusal(wide, as_p7).contains("64 bytes"));
        let nameless = abi::UctxResp { comp_mask: 0, ..granted(0x1760, 0) };
        assert!(refusal(nameless, as_p7).contains("which chip"));
    }
}
