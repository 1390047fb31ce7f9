"""Change an object for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overriding(target: object, **attributes: object) -> Iterator[None]:
    """Set attributes or methods of one instance, and put back what it had."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)
        for name in attributes.keys() - before.keys():
            del own[name]
