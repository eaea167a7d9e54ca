"""Reads `jaxpt check --json`, and prints its config if a pod's hosts can reach every path in it.

The one argument is a folder that all hosts mount, or empty. Any Python 3 can run this.
"""

import json
import os
import sys
from collections.abc import Collection
from pathlib import Path


def is_shared(path: str, mounts: Collection[str]) -> bool:
    is_url = "://" in path and not path.startswith(("file://", "local://", "memory://"))
    folders = Path(os.path.normpath(path)).parents
    return is_url or any(mount.startswith("/") and Path(mount) in folders for mount in mounts)


def paths_in(config: dict) -> dict[str, str]:
    data = config["data"]
    paths = {
        "run_dir": config["run_dir"],
        "branch_from": config["branch_from"],
        "data.cache_dir": data["cache_dir"],
    }
    for name, source in data["sources"].items():
        if not source["path"].startswith("builtin:"):
            paths[f"data.sources.{name}"] = source["path"]
    # These two may be Hub names, which look like relative paths.
    names = {"init_from": config["init_from"], "tokenizer.path": config["tokenizer"]["path"]}
    paths |= {key: name for key, name in names.items() if name and Path(name).expanduser().exists()}
    files = {"plugins": config["plugins"], "eval.tasks": config["eval"]["tasks"]}
    for key, listed in files.items():  # Each is a file, or the name of a module or of a task.
        paths |= {
            f"{key}.{n}": name for n, name in enumerate(listed) if Path(name).expanduser().is_file()
        }
    paths |= {f"eval.sets.{name}": each["path"] for name, each in config["eval"]["sets"].items()}
    return {key: path for key, path in paths.items() if path}


def private_paths(config: dict, mounts: Collection[str]) -> dict[str, str]:
    """By key, the paths that are neither in a bucket nor in a folder that all hosts mount."""
    return {key: path for key, path in paths_in(config).items() if not is_shared(path, mounts)}


def for_hosts(config: dict) -> str:
    # The default for a local run_dir is each host's own cache, which only the first would fill.
    cache = {"cache_dir": config["data"]["cache_dir"] or config["run_dir"] + "/cache"}
    return json.dumps({**config, "data": {**config["data"], **cache}}, indent=2, ensure_ascii=False)


def main(mount: str) -> None:
    config = json.load(sys.stdin)["config"]
    private = private_paths(config, [mount])
    for key, path in private.items():
        print(f"{key}: the TPU's hosts do not share {path!r}. Use gs://BUCKET/...", file=sys.stderr)
    if private:
        sys.exit(2)
    sys.stdout.buffer.write(for_hosts(config).encode())


if __name__ == "__main__":
    main(sys.argv[1])
