"""Calls into transformers that print nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging

from forerun.errors import ForerunError, one_line


@contextmanager
def quietly(failure: str) -> Iterator[None]:
    """Without transformers' bars and reports, and with its errors as ours."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except ForerunError:
        raise
    except Exception as error:
        raise ForerunError(f"{failure}: {one_line(error):.400}.") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
