"""Where the process starts and ends. Outside `main`, Ctrl-C has nothing to clean up, and ends it at once."""

import os
import signal


def start() -> None:
    usual = signal.getsignal(signal.SIGINT)
    # A shell's background job ignores Ctrl-C.
    at_once = usual if usual is signal.SIG_IGN else lambda *_: os._exit(130)
    signal.signal(signal.SIGINT, at_once)
    from forerun.cli.main import main

    try:
        signal.signal(signal.SIGINT, usual)
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGINT, at_once)
