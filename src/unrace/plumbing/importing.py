"""Act on a package as soon as the program has imported it, so that one which never does pays nothing."""

from collections.abc import Callable

import wrapt


def when_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Call `action` once the module `name` is imported. Returns a function that calls it off."""
    pending = [action]
    wrapt.register_post_import_hook(lambda _: [each() for each in pending], name)
    return pending.clear
