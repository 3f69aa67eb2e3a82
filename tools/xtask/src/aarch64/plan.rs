//! Which tests run under QEMU, and which cannot.

pub const SMALL_PAGES: u32 = 4 << 10;
pub const LARGE_PAGES: u32 = 64 << 10;

/// Some of a suite.
pub struct Part {
    pub suite: &'static str,
    pub page_size: u32,
    /// For `BELLPULL_TEST_DEVICES`.
    pub devices: Option<&'static str>,
    /// For the suite's command line.
    pub filter: &'static [&'static str],
}

const fn part(
    suite: &'static str,
    page_size: u32,
    devices: Option<&'static str>,
    filter: &'static [&'static str],
) -> Part {
    Part { suite, page_size, devices, filter }
}

/// A device by itself, with none of its variants.
const PLAIN: &[&str] = &["--skip=/", "--skip=+"];

/// What a quick run builds: the library's own tests, and the suites that reach a driver or a mapping.
/// Building takes longer than running.
pub const QUICK_TARGETS: &[&str] = &[
    "--exclude=bellpull-bench",
    "--exclude=bellpull-examples",
    "--exclude=bellpull-oracle",
    "--exclude=xtask",
    "--lib",
    "--test=command",
    "--test=conformance",
    "--test=engine",
    "--test=raw",
    "--test=sharing",
    "--test=soft",
    "--test=transport",
];

/// What a quick run takes of the long suites, the longest first. Any other runs whole, with small
/// pages. Each driver and each path meets large pages, which no other task has.
pub const QUICK: &[Part] = &[
    part("tests/engine", LARGE_PAGES, Some("mlx5-model"), &["mlx5-model/rdma::"]),
    part("tests/conformance", LARGE_PAGES, Some("mlx5-model,bnxt-p7-model"), PLAIN),
    part("tests/conformance", SMALL_PAGES, Some("soft,bnxt-p5-model"), PLAIN),
    part("tests/sharing", LARGE_PAGES, Some("soft"), &[]),
    part("tests/engine", LARGE_PAGES, Some("soft"), &["/p2p::"]),
    part("tools/cli/command", LARGE_PAGES, None, &["selftest::passes", "--skip=/loss"]),
    part("roce/transport", SMALL_PAGES, None, &["--skip=goodput::"]),
    part("models/raw", LARGE_PAGES, None, &[]),
    part("models", LARGE_PAGES, None, &[]),
    part("engine", LARGE_PAGES, None, &[]),
];

/// How many cases a quick run draws.
pub const QUICK_COUNTS: [(&str, &str); 1] = [("PROPTEST_CASES", "16")];

/// A test that qemu-user cannot run.
pub struct Skip {
    pub suite: &'static str,
    pub test: &'static str,
    pub reason: &'static str,
}

const THREAD_AFTER_FORK: &str =
    "QEMU aborts when the forked child of a threaded program starts a thread";

pub const SKIPS: &[Skip] = &[
    Skip {
        suite: "providers/soft",
        test: "a_forked_child_is_refused_and_disturbs_nothing",
        reason: THREAD_AFTER_FORK,
    },
    Skip {
        suite: "tests/faults",
        test: "a_forked_child_drops_everything_and_disturbs_nothing",
        reason: THREAD_AFTER_FORK,
    },
    Skip {
        suite: "tests/sharing",
        test: "a_forked_child_has_no_mapping_and_ends_none",
        reason: "QEMU ignores MADV_DONTFORK",
    },
    Skip {
        suite: "base",
        test: "a_child_of_a_raw_clone_is_not_its_parent",
        reason: "QEMU ignores MADV_WIPEONFORK",
    },
    Skip {
        suite: "tests/sharing",
        test: "huge_pages_are_huge_and_survive_a_hole",
        reason: "QEMU ignores MADV_COLLAPSE",
    },
];
