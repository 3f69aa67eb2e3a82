"""Runs the RC and UD part of rdma-core's test suite, and prints one verdict for each test.

Usage: pyverbs.py [--gid INDEX]
"""

import gzip
import pathlib
import random
import re
import sys
import tempfile
import unittest

PACKAGED = pathlib.Path("/usr/share/doc/rdma-core/tests")
SUBJECTS = "device pd mr addr cq cq_events cqex qp qpex atomic relaxed_ordering".split()
# Other transports, and memory on a card.
OFF_TOPIC = re.compile(r"_(uc|xrc|raw)(_|$)|\.(DM|SharedDM|DeviceMemory|DmaBuf)")


def unpack(directory):
    """Debian compresses the larger files. The suite imports every test that it finds."""
    directory.mkdir()
    for file in PACKAGED.glob("*.py*"):
        name = file.name.removesuffix(".gz")
        if not name.startswith("test_") or name[len("test_") : -len(".py")] in SUBJECTS:
            text = file.read_bytes()
            (directory / name).write_bytes(gzip.decompress(text) if name != file.name else text)


def leaves(suite):
    for test in suite:
        yield from leaves(test) if isinstance(test, unittest.TestSuite) else [test]


with tempfile.TemporaryDirectory() as scratch:
    unpack(pathlib.Path(scratch, "tests"))
    sys.path[:1] = [scratch, scratch + "/tests"]
    from args_parser import parser

    parser.parse_args()
    names = [f"tests.test_{subject}" for subject in SUBJECTS]
    for test in leaves(unittest.defaultTestLoader.loadTestsFromNames(names)):
        if OFF_TOPIC.search(test.id()):
            continue
        random.seed(test.id())
        result = unittest.TestResult()
        test.run(result)
        verdict = "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"
        details = [text for _, text in result.skipped + result.errors + result.failures]
        reason = details[0].strip().splitlines()[-1] if details else ""
        print("verdict", test.id().split(".", 2)[2], verdict, reason, flush=True)
