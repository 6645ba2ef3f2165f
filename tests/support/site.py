"""An operator's folder: a config file, and the models' files and code beside it."""

import json
import textwrap

FACTORY = """
import numpy as np
from trilane import TensorSpec
from trilane.backend import Function

def make():
    amount = {amount}
    spec = TensorSpec("x", [4], "float32")
    return Function(lambda x: x + np.float32(amount), [spec], [spec])
"""


def factory(amount, before=""):
    """The source of a model that adds what an expression gave when its factory was called."""
    return textwrap.dedent(before) + FACTORY.format(amount=amount)


class Site:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "trilane.toml"
        self.models = {}
        self.configure()

    def write(self, name, content):
        """Replace a file at one stroke, as a careful operator does."""
        path, partial = self.folder / name, self.folder / "partial"
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        return partial.replace(path)

    def install(self, **contents):
        """Give each model a file of bytes or a module's source, or with ``None`` remove it."""
        for name, content in contents.items():
            if content is None:
                del self.models[name]
            elif isinstance(content, str):
                self.models[name] = f"{self.write(f'{name}_code.py', content).stem}:make"
            else:
                self.models[name] = self.write(f"{name}.bin", content).name
        self.configure()

    def configure(self, settings=""):
        table = "".join(f"{name} = {json.dumps(source)}\n" for name, source in self.models.items())
        self.write(self.config.name, f"{settings}\n[model]\n{table}")
