"""The wrapper that pickles of format 2 have in the place of an exact module's `forward`."""

from typing import Any

from ..model.modules import make_exact


class Method:
    """It is loaded before its module's state. The module's `__setstate__` then drops it."""

    stored_with_format_2 = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.own = state["own"]
        make_exact(state["module"])
