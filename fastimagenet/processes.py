"""Keeping worker processes from outliving whoever started them."""

import os
import threading
import time


def exit_with(parent: int) -> None:
    """End this process soon after `parent` dies, even by `kill -9`; an orphan would hold GPUs and locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
