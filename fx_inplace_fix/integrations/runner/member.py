"""Makes a Python process a member of the run. It loads torch only if the script does.

So the script can still set `OMP_NUM_THREADS` before its own import, and the helper processes that
never use torch start as fast as ever.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import sys
import warnings
from pathlib import Path

from . import overlay
from .imports import after_import
from .messages import INVITATION, Channel, Invitation


def join() -> None:
    """Called at start-up, before any code of the script."""
    try:
        invitation: Invitation = pickle.loads(Path(os.environ[INVITATION]).read_bytes())
    except (KeyError, OSError):
        return  # The run is over, and this process has merely inherited its environment.
    settings = invitation.settings
    if "multiprocessing.resource_tracker" in sys.orig_argv[-1]:
        # It has to outlive a script that is stopped, to free its semaphores and shared memory.
        if settings.stops_early:
            warnings.filterwarnings("ignore", "resource_tracker: There appear to be")
        return
    if settings.patched:
        overlay.restart_if_script_is_in(settings.patched)
        overlay.install(settings.patched)
    channel = Channel(invitation)
    if settings.records and importlib.util.find_spec("torch"):
        from .seeds import fix_seeds

        fix_seeds(channel)

    def watch() -> None:
        from .watcher import Watcher

        Watcher(channel, settings).start()

    after_import("torch", watch)
