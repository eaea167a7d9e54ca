"""The lines of one of lm-eval's task files, so that its errors can name one."""

import traceback
from pathlib import Path

from ruamel.yaml import YAML, MappingNode, YAMLError

from jaxpt.errors import UserError
from jaxpt.system.files import locate, read_text


class TaskFile:
    def __init__(self, path: Path):
        """Nothing in the file is run."""
        self.path = path
        try:
            root = YAML(typ="safe", pure=True).compose(read_text(locate(path)))
        except YAMLError as error:
            line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
            problem = getattr(error, "problem", None) or "this is not YAML"
            raise UserError(f"{path}:{line}: {problem}. Fix the YAML.") from None
        except RecursionError:
            raise UserError(f"{path}: is nested too deeply to be a task.") from None
        pairs = root.value if isinstance(root, MappingNode) else []
        self.keys = {str(k.value): (k.start_mark.line + 1, v.value) for k, v in pairs}
        """The line and the value of each top-level key."""
        if not self.keys.keys() & {"task", "group"}:
            raise UserError(f"{path}:1: an lm-eval task file needs the key `task` or `group`.")

    def place(self, *keys: str) -> str:
        """Of the first of these keys that the file has."""
        lines = (f":{self.keys[key][0]}" for key in keys if key in self.keys)
        return f"{self.path}{next(lines, '')}"

    def place_of(self, error: Exception) -> str:
        """In the task's own functions; or else of the key that was in use, or that is quoted."""
        frames = traceback.extract_tb(error.__traceback__)[::-1]
        for frame in frames:
            if Path(frame.filename).parent == self.path.resolve().parent:
                return f"{frame.filename}:{frame.lineno}"
        in_use = [frame.name for frame in frames]  # lm-eval names its methods after the keys.
        if "load_dataset" in in_use:
            in_use += ["dataset_kwargs", "dataset_path"]
        quoted = [
            key
            for key, (_, value) in self.keys.items()
            if f"'{key}'" in str(error) or (isinstance(value, str) and f"'{value}'" in str(error))
        ]
        return self.place(*in_use, *quoted)
