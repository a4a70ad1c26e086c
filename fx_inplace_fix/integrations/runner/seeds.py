"""Gives two runs of a script the same random numbers, whatever it does about seeds.

The global generators of Python, NumPy and torch start from a fixed seed. Each seed that the script
chooses later goes through the supervisor, which answers the second run with the first run's seed.
That covers `torch.manual_seed(int(time.time()))`, and generators that seed themselves, such as
`np.random.default_rng()`.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

from ...ir.site import is_model_code
from .imports import after_import
from .messages import Channel, Seeded, after_fork, process_name

T = TypeVar("T")


def fix_seeds(channel: Channel) -> None:
    """Takes effect for each library as it is imported."""

    def agreed(seed: object) -> object:
        """The seed of the first run, for a call that the script itself makes two frames up."""
        caller = sys._getframe(2).f_code
        if not (is_model_code(caller.co_filename) and isinstance(seed, int | float | None)):
            return seed
        chosen = int.from_bytes(os.urandom(4)) if seed is None else cast(float, seed)
        where = process_name(), caller.co_filename, caller.co_name
        earlier = channel.ask(Seeded(where, chosen))
        return chosen if earlier is None else earlier

    def replayed(seeder: Callable[..., T], keyword: str) -> Callable[..., T]:
        @wraps(seeder)
        def seed(*args: object, **kwargs: object) -> T:
            given = args[0] if args else kwargs.pop(keyword, None)
            return seeder(agreed(given), *args[1:], **kwargs)

        return seed

    def fix_python() -> None:
        seed, construct = random.seed, random.Random.__init__
        seed(0)
        after_fork(lambda: seed(0))  # Python seeds a forked child afresh.
        random.seed = replayed(seed, "a")
        random.Random.__init__ = lambda self, x=None: construct(self, agreed(x))  # type: ignore[method-assign, misc, arg-type]

    def fix_numpy() -> None:
        generators = sys.modules["numpy.random"]
        generators.seed(0)
        for name in ("seed", "default_rng"):
            setattr(generators, name, replayed(getattr(generators, name), "seed"))
        # Any other generator without a seed, such as `RandomState()`, draws one from here.
        entropy = random.Random(0)
        generators.bit_generator.randbits = entropy.getrandbits

    def fix_torch() -> None:
        torch = sys.modules["torch"]
        manual_seed = torch.manual_seed
        manual_seed(0)

        @wraps(torch.seed)
        def seed() -> int:
            return manual_seed(agreed(None) or 0).initial_seed()

        seeders = {"manual_seed": replayed(manual_seed, "seed"), "seed": seed}
        vars(torch).update(seeders)
        vars(torch.random).update(seeders)

    fix_python()
    after_import("numpy.random", fix_numpy)
    after_import("torch", fix_torch)
