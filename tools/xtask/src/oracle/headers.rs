//! hw-specs against the C headers: each claim becomes an assertion for the C compiler.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use bellpull_hw_specs::{bnxt, mlx5, ucma, uverbs};

use super::Check;
use super::lab::Lab;
use crate::tool::CC;

const HEADERS: [&str; 16] = [
    "stddef.h",
    "netinet/in.h",
    "rdma/ib_user_verbs.h",
    "rdma/ib_user_ioctl_verbs.h",
    "rdma/ib_user_ioctl_cmds.h",
    "rdma/rdma_user_ioctl_cmds.h",
    "rdma/rdma_user_cm.h",
    "rdma/rdma_user_rxe.h",
    "rdma/bnxt_re-abi.h",
    "rdma/mlx5-abi.h",
    "rdma/mlx5_user_ioctl_cmds.h",
    "rdma/mlx5_user_ioctl_verbs.h",
    "infiniband/verbs.h",
    "infiniband/mlx5dv.h",
    "infiniband/ib.h",
    "infiniband/sa.h",
];

/// Only librdmacm's header names the events. It also declares these again, so they are renamed there.
const DECLARED_TWICE: [&str; 14] = [
    "RDMA_PS_IPOIB",
    "RDMA_PS_TCP",
    "RDMA_PS_UDP",
    "RDMA_PS_IB",
    "RDMA_OPTION_ID",
    "RDMA_OPTION_IB",
    "RDMA_OPTION_ID_TOS",
    "RDMA_OPTION_ID_REUSEADDR",
    "RDMA_OPTION_ID_AFONLY",
    "RDMA_OPTION_ID_ACK_TIMEOUT",
    "RDMA_OPTION_IB_PATH",
    "RDMA_MC_JOIN_FLAG_FULLMEMBER",
    "RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER",
    "RDMA_MC_JOIN_FLAG_RESERVED",
];

/// How those claims start that no installed header declares. Any other unknown name is an error,
/// and so is an entry here that is not needed.
const UNDECLARED: &[&str] = &[
    // The formats of bnxt's silicon are private to its drivers. The differential test covers them.
    "sq_",
    "rq_wqe_hdr",
    "cq_",
    "bnxt_qplib_db_pacing_data",
    "SQ_SEND_FLAGS_",
    "CQ_",
    "CHIP_NUM_",
    "BNXT_RE_WR_OPCD_",
    "BNXT_RE_QUE_TYPE_",
    // So are those of its firmware, which Linux's own drivers exercise in a guest.
    "input",
    "output",
    "hwrm_",
    "cmdq_",
    "creq_",
    "roce_tlv",
    "nq_cn",
    "tx_bd",
    "rx_cmp",
    "HWRM_",
    "VER_GET_",
    "FUNC_",
    "PORT_PHY_",
    "RING_ALLOC_",
    "CFA_L2_",
    "CMP_TYPE_",
    "CMPL_BASE_",
    "ASYNC_EVENT_CMPL_",
    "NQ_",
    "TX_BD_",
    "CMDQ_",
    "CREQ_",
    "PTU_PTE_",
    "DBC_DBC_",
    "SQ_FR_PMR_",
    // rdma-core 65 has these from a Linux later than the headers' 6.12.
    "bnxt_re_cq_req.comp_mask",
    "bnxt_re_qp_req.sq_npsn",
    "BNXT_RE_UCNTX_CMASK_QP_RATE_LIMIT_ENABLED",
];

/// The constants that belong to no family.
const SINGLES: &[(&str, u64)] = &[
    ("RDMA_VERBS_IOCTL", uverbs::RDMA_VERBS_IOCTL as u64),
    ("IB_USER_VERBS_ABI_VERSION", uverbs::ABI_VERSION as u64),
    ("(1 << UVERBS_ID_NS_SHIFT)", uverbs::DRIVER_NS as u64),
    ("RDMA_USER_CM_ABI_VERSION", ucma::ABI_VERSION as u64),
    ("RDMA_MAX_PRIVATE_DATA", ucma::MAX_PRIVATE_DATA as u64),
    ("RDMA_UDP_QKEY", ucma::UDP_QKEY as u64),
    ("MLX5_IB_UVERBS_ABI_VERSION", mlx5::ABI_VERSION as u64),
    ("MLX5_RCV_DBR", mlx5::RCV_DBR as u64),
    ("MLX5_SND_DBR", mlx5::SND_DBR as u64),
    ("MLX5_CQ_DOORBELL", mlx5::CQ_DOORBELL as u64),
    ("MLX5_CQ_DB_REQ_NOT_SOL", mlx5::CQ_DB_REQ_NOT_SOL as u64),
    ("MLX5_CQE_OWNER_MASK", mlx5::CQE_OWNER_MASK as u64),
    ("MLX5_SEND_WQE_BB", mlx5::SEND_WQE_BB as u64),
    ("MLX5_INLINE_SEG", mlx5::INLINE_SEG as u64),
    ("MLX5_EXTENDED_UD_AV", mlx5::EXTENDED_UD_AV as u64),
    ("sizeof(struct ibv_grh)", bellpull_hw_specs::roce::Grh::LEN as u64),
    ("BNXT_RE_AVID_OFFT", bnxt::AVID_OFFSET as u64),
    ("MLX5_INVALID_LKEY", mlx5::INVALID_LKEY as u64),
    ("BNXT_RE_ABI_VERSION", bnxt::ABI_VERSION as u64),
    ("BNXT_RE_CQ_TOGGLE_PAGE_SUPPORT", bnxt::CQ_TOGGLE_PAGE_SUPPORT),
];

pub fn checks() -> Vec<Check> {
    vec![Check::new("headers", headers)]
}

/// A C expression, and the value that hw-specs gives it.
struct Claim {
    /// A constant, a struct's tag, or `tag.field`.
    name: String,
    expression: String,
    value: u64,
}

fn claims() -> Vec<Claim> {
    let mut claims = Vec::new();
    for layout in bellpull_hw_specs::layouts() {
        // In C a struct ends before the fields that came later, but for its padding.
        let tag = layout.name;
        let is_later = |field| UNDECLARED.contains(&format!("{tag}.{field}").as_str());
        let later = layout.fields.iter().find(|(field, _)| is_later(field));
        let value = later.map_or(layout.size, |(_, offset)| offset.next_multiple_of(8)) as u64;
        claims.push(Claim { name: tag.into(), expression: format!("sizeof(struct {tag})"), value });
        claims.extend(layout.fields.iter().map(|&(field, offset)| Claim {
            name: format!("{tag}.{field}"),
            expression: format!("offsetof(struct {tag}, {field})"),
            value: offset as u64,
        }));
    }
    let constants = bellpull_hw_specs::constants().map(|it| (it.name, it.value));
    claims.extend(constants.chain(SINGLES.iter().copied()).map(|(name, value)| {
        // The kernel keeps these to itself, and libibverbs passes its own straight through.
        let expression = match name.strip_prefix("IB_") {
            Some(rest) if !rest.starts_with("UVERBS_") && !rest.starts_with("USER_") => {
                format!("IBV_{rest}")
            }
            _ => name.into(),
        };
        Claim { name: name.into(), expression, value }
    }));
    claims
}

fn headers(lab: &Lab) -> Result<()> {
    let claims = claims();
    let mut source: String = HEADERS.map(|header| format!("#include <{header}>\n")).concat();
    source += &DECLARED_TWICE.map(|name| format!("#define {name} LIB{name}\n")).concat();
    source += "#include <rdma/rdma_cma.h>\n";
    source += &DECLARED_TWICE.map(|name| format!("#undef {name}\n")).concat();
    source += "#line 1 \"claim\"\n";
    for Claim { expression, value, .. } in &claims {
        source += &format!("_Static_assert({expression} == {value}ull, \"\");\n");
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&file, source)?;

    let mut cc = CC.command()?;
    cc.env("LC_ALL", "C").args(["-fsyntax-only", "-ftrack-macro-expansion=0"]);
    cc.arg("-I").arg(lab.conda.join("x86_64-conda-linux-gnu/sysroot/usr/include"));
    let output = cc.arg("-I").arg(lab.conda.join("include")).arg(file.path()).output()?;
    let complaints = String::from_utf8_lossy(&output.stderr);

    // The first complaint about each claim, by its index.
    let mut errors = BTreeMap::new();
    for (place, error) in complaints.lines().filter_map(|line| line.split_once("error: ")) {
        let line =
            place.strip_prefix("claim:").and_then(|it| it.split(':').next()?.parse::<usize>().ok());
        let line = line.with_context(|| format!("the headers do not compile:\n{complaints}"))?;
        errors.entry(line - 1).or_insert(error);
    }

    let (mut problems, mut unneeded) = (Vec::new(), UNDECLARED.to_vec());
    for (&index, error) in &errors {
        let Claim { name, expression, value } = &claims[index];
        let excuse = UNDECLARED.iter().find(|start| name.starts_with(**start));
        unneeded.retain(|start| Some(start) != excuse);
        if excuse.is_none() || error.starts_with("static assertion failed") {
            problems.push(format!("hw-specs has {expression} = {value:#x}: {error}"));
        }
    }
    problems.extend(unneeded.iter().map(|start| format!("{start}* is declared after all")));
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    println!("       {} of {} claims are declared in C", claims.len() - errors.len(), claims.len());
    Ok(())
}
