//! The numbers in commands, replies and events.

/// Declares a module for each family of constants, with the prefix that they have in C.
macro_rules! codes {
    ($(
        $(#[$meta:meta])*
        mod $module:ident: $type:ty = $prefix:literal { $($name:ident = $value:expr,)* }
    )*) => {$(
        $(#[$meta])*
        #[doc = concat!("\n\nIn C, `", $prefix, "*`.")]
        #[allow(missing_docs, reason = "constants are named as in C")]
        pub mod $module {
            $(pub const $name: $type = $value;)*

            /// Each of them, with its name.
            pub const ALL: &[($type, &str)] = &[$(($name, stringify!($name))),*];
        }
    )*};
}

codes! {
    /// Commands. `TO_ERR_QP` and `TO_RST_QP` are `2ERR_QP` and `2RST_QP`.
    mod op: u32 = "MLX5_CMD_OP_" {
        QUERY_HCA_CAP = 0x100,
        QUERY_ADAPTER = 0x101,
        INIT_HCA = 0x102,
        TEARDOWN_HCA = 0x103,
        ENABLE_HCA = 0x104,
        DISABLE_HCA = 0x105,
        QUERY_PAGES = 0x107,
        MANAGE_PAGES = 0x108,
        SET_HCA_CAP = 0x109,
        QUERY_ISSI = 0x10a,
        SET_ISSI = 0x10b,
        CREATE_MKEY = 0x200,
        DESTROY_MKEY = 0x202,
        QUERY_SPECIAL_CONTEXTS = 0x203,
        CREATE_EQ = 0x301,
        DESTROY_EQ = 0x302,
        CREATE_CQ = 0x400,
        DESTROY_CQ = 0x401,
        MODIFY_CQ = 0x403,
        CREATE_QP = 0x500,
        DESTROY_QP = 0x501,
        RST2INIT_QP = 0x502,
        INIT2RTR_QP = 0x503,
        RTR2RTS_QP = 0x504,
        RTS2RTS_QP = 0x505,
        TO_ERR_QP = 0x507,
        TO_RST_QP = 0x50a,
        QUERY_QP = 0x50b,
        INIT2INIT_QP = 0x50e,
        CREATE_XRC_SRQ = 0x705,
        DESTROY_XRC_SRQ = 0x706,
        QUERY_VPORT_STATE = 0x750,
        QUERY_NIC_VPORT_CONTEXT = 0x754,
        MODIFY_NIC_VPORT_CONTEXT = 0x755,
        SET_ROCE_ADDRESS = 0x761,
        QUERY_HCA_VPORT_CONTEXT = 0x762,
        MODIFY_HCA_VPORT_CONTEXT = 0x763,
        QUERY_HCA_VPORT_GID = 0x764,
        QUERY_HCA_VPORT_PKEY = 0x765,
        QUERY_VPORT_COUNTER = 0x770,
        ALLOC_Q_COUNTER = 0x771,
        DEALLOC_Q_COUNTER = 0x772,
        QUERY_Q_COUNTER = 0x773,
        ALLOC_PD = 0x800,
        DEALLOC_PD = 0x801,
        ALLOC_UAR = 0x802,
        DEALLOC_UAR = 0x803,
        ACCESS_REG = 0x805,
        NOP = 0x80d,
        ALLOC_XRCD = 0x80e,
        DEALLOC_XRCD = 0x80f,
        ALLOC_TRANSPORT_DOMAIN = 0x816,
        DEALLOC_TRANSPORT_DOMAIN = 0x817,
        CREATE_TIR = 0x900,
        MODIFY_TIR = 0x901,
        DESTROY_TIR = 0x902,
        CREATE_SQ = 0x904,
        MODIFY_SQ = 0x905,
        DESTROY_SQ = 0x906,
        QUERY_SQ = 0x907,
        CREATE_RQ = 0x908,
        MODIFY_RQ = 0x909,
        DESTROY_RQ = 0x90a,
        QUERY_RQ = 0x90b,
        CREATE_RMP = 0x90c,
        MODIFY_RMP = 0x90d,
        DESTROY_RMP = 0x90e,
        QUERY_RMP = 0x90f,
        CREATE_TIS = 0x912,
        DESTROY_TIS = 0x914,
        CREATE_RQT = 0x916,
        MODIFY_RQT = 0x917,
        DESTROY_RQT = 0x918,
        SET_FLOW_TABLE_ROOT = 0x92f,
        CREATE_FLOW_TABLE = 0x930,
        DESTROY_FLOW_TABLE = 0x931,
        CREATE_FLOW_GROUP = 0x933,
        DESTROY_FLOW_GROUP = 0x934,
        SET_FLOW_TABLE_ENTRY = 0x936,
        DELETE_FLOW_TABLE_ENTRY = 0x938,
        MODIFY_FLOW_TABLE = 0x93c,
    }

    /// How a command ended.
    mod status: u8 = "MLX5_CMD_STAT_" {
        OK = 0x0,
        BAD_OP_ERR = 0x2,
        BAD_PARAM_ERR = 0x3,
        BAD_SYS_STATE_ERR = 0x4,
        BAD_RES_ERR = 0x5,
        RES_BUSY = 0x6,
        LIM_ERR = 0x8,
        BAD_RES_STATE_ERR = 0x9,
        NO_RES_ERR = 0xf,
        BAD_QP_STATE_ERR = 0x10,
        BAD_SIZE_OUTS_CQES_ERR = 0x40,
        BAD_INP_LEN_ERR = 0x50,
    }

    /// Why a command did not reach the firmware.
    mod delivery: u8 = "MLX5_CMD_DELIVERY_STAT_" {
        OK = 0x0,
        TOK_ERR = 0x2,
        BAD_BLK_NUM_ERR = 0x3,
        OUT_PTR_ALIGN_ERR = 0x4,
        IN_PTR_ALIGN_ERR = 0x5,
        FW_ERR = 0x6,
        IN_LENGTH_ERR = 0x7,
        OUT_LENGTH_ERR = 0x8,
        CMD_DESCR_ERR = 0x10,
    }

    /// Pages of capabilities.
    mod cap: u32 = "MLX5_CAP_" {
        GENERAL = 0,
        ETHERNET_OFFLOADS = 1,
        ODP = 2,
        ATOMIC = 3,
        ROCE = 4,
        FLOW_TABLE = 7,
    }

    /// Events.
    mod event: u8 = "MLX5_EVENT_TYPE_" {
        COMP = 0x00,
        COMM_EST = 0x02,
        CQ_ERROR = 0x04,
        WQ_CATAS_ERROR = 0x05,
        PORT_CHANGE = 0x09,
        CMD = 0x0a,
        WQ_INVAL_REQ_ERROR = 0x10,
        WQ_ACCESS_ERROR = 0x11,
        SRQ_CATAS_ERROR = 0x12,
        SRQ_LAST_WQE = 0x13,
        SRQ_RQ_LIMIT = 0x14,
    }

    /// Registers.
    mod reg: u32 = "MLX5_REG_" {
        PMTU = 0x5003,
        PTYS = 0x5004,
        PAOS = 0x5006,
        PFCC = 0x5007,
        PPCNT = 0x5008,
        PVLC = 0x500f,
        NODE_DESC = 0x6001,
        HOST_ENDIANNESS = 0x7004,
    }

    /// A queue pair's services.
    mod service: u32 = "MLX5_QP_ST_" {
        RC = 0x0,
        UD = 0x2,
        QP0 = 0x7,
        QP1 = 0x8,
        REG_UMR = 0xc,
    }

    /// Where its receives are.
    mod rq_type: u32 = "MLX5_" {
        NON_ZERO_RQ = 0,
        SRQ_RQ = 1,
        ZERO_LEN_RQ = 3,
    }

    /// The optional fields that a transition sets.
    mod optpar: u32 = "MLX5_QP_OPTPAR_" {
        RRE = 1 << 1,
        RAE = 1 << 2,
        RWE = 1 << 3,
        PKEY_INDEX = 1 << 4,
        Q_KEY = 1 << 5,
        RNR_TIMEOUT = 1 << 6,
        PM_STATE = 1 << 10,
        PRI_PORT = 1 << 16,
    }

    /// The states of an SQ, and of an RQ or an RMP.
    mod wq_state: u32 = "MLX5_SQC_STATE_" {
        RST = 0,
        RDY = 1,
        ERR = 3,
    }

    /// The fields of a key that a UMR entry sets.
    mod mkey_mask: u64 = "MLX5_MKEY_MASK_" {
        LEN = 1 << 0,
        PAGE_SIZE = 1 << 1,
        START_ADDR = 1 << 6,
        PD = 1 << 7,
        EN_RINVAL = 1 << 8,
        KEY = 1 << 13,
        LW = 1 << 18,
        RR = 1 << 19,
        RW = 1 << 20,
        A = 1 << 21,
        RELAXED_ORDERING_WRITE = 1 << 25,
        FREE = 1 << 29,
    }
}
