"""The names under which Ray knows a launch's parts. A later version finds an earlier one's by
them, so they must not change."""

import re
import time

APPLICATION = NAMESPACE = "tandem"  # the second is that of the workers, and of our stored values
CONTROLLER_NAMESPACE = "tandem-controllers"  # a controller's name is its launch's id
RESPONSE_STORE = "response-store"  # an actor in NAMESPACE, which all launches share
SCRATCH_VARIABLE = "_TANDEM_SCRATCH"  # has a private cluster's folder, which goes with it


def new_launch_id() -> str:
    return f"actor-{int(time.time()):08x}"


def launch_of(name: str) -> str | None:
    """From the name of a worker or of its placement group. None if it is another program's."""
    found = re.match(r"actor-[0-9a-f]{8}", name)
    return found[0] if found else None
