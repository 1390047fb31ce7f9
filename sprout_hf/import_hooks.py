"""Import a module of ours as soon as a library has been imported."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(library: str, ours: str) -> None:
    if library in sys.modules:
        import_module(ours)
    else:
        sys.meta_path.insert(0, _Finder(library, ours))


class _Finder:
    def __init__(self, library: str, ours: str) -> None:
        self.library, self.ours = library, ours

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.library:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) and (loader := spec.loader):
            load = loader.exec_module

            def load_both(module: ModuleType) -> None:
                load(module)
                if module.__name__ == self.library:  # one loader may serve many modules
                    import_module(self.ours)

            loader.exec_module = load_both  # type: ignore[method-assign]
        return spec
