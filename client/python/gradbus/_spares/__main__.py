"""Runs a Python program as the interpreter would. A spare first waits until it becomes a rank."""

import os
import sys

from gradbus._spares.import_log import ImportRecorder
from gradbus._spares.program import Program
from gradbus._spares.spare import Spare


def main() -> None:
    program = Program(sys.argv[1:])
    log = int(os.environ["GRADBUS_IMPORT_LOG_FD"])
    if "GRADBUS_SPARE_FD" in os.environ:
        Spare(log, int(os.environ["GRADBUS_SPARE_FD"])).wait_for_rank()
    elif os.environ["GRADBUS_RESTART_COUNT"] == "0":
        sys.meta_path.insert(0, ImportRecorder(log, program.package))
    for name in ("GRADBUS_IMPORT_LOG_FD", "GRADBUS_SPARE_FD"):
        os.environ.pop(name, None)
    os.set_inheritable(log, False)
    program.run()


main()
