"""Says what a trace must be told of a library whose objects it cannot see into."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from warpfit._trace.guards import is_library


class Adapters(NamedTuple):
    """Is given to a trace by whoever knows the library."""

    # Those that `vouches_for` counts beside PyTorch and the standard library.
    packages: Collection[str]
    # For a class, the function from a tracer, an instance and its Source to a proxy, or None.
    find: Callable[[type], Callable[..., Any] | None]
    # Integer attributes that need no guard while they are only passed on.
    passed_attributes: Collection[str]
    # Modules whose cached functions describe the process. A guard calls those again.
    queried_modules: Collection[str]
    # Context variables that only choose among functions which the trace then follows.
    routing_variables: Collection[str]
    # From a tracer, a function, its Source and its traced copy, to what traced code gets for it.
    of_function: Callable[..., Any]

    def vouches_for(self, module_name: str) -> bool:
        """Tells whether its look-ups have no effects, and its `except` clauses mind no tensor."""
        return is_library(module_name) or module_name.partition(".")[0] in self.packages
