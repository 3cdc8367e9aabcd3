"""Starts the command line. Status 1 means a leak, so no failure to start may end with it.

Until `main` has set its handlers, Ctrl-C prints a traceback, so this imports as little as it can.
"""

import os
import sys

# These repeat ExitStatus, which cannot be imported when imports are what fails.
_INTERNAL, _INTERRUPTED = 5, 130


def _start() -> int:
    import signal

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # An exception could be lost or disguised inside an import, and nothing needs cleaning yet.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: os._exit(_INTERRUPTED))
    from leakhunt._internal.cli.loading import load_command_line

    run_command_line = load_command_line()
    return run_command_line()


def main() -> None:
    try:
        status = _start()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception as error:
        try:
            remedy = "Check `ulimit -v`, or else reinstall it."
            os.write(2, os.fsencode(f"Error: leakhunt cannot run ({error!r}). {remedy}\n"))
        finally:
            os._exit(_INTERNAL)
    sys.exit(status)


if __name__ == "__main__":
    main()
