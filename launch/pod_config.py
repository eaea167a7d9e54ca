"""What a config needs of the hosts that run it. It takes only the standard library.

`for-hosts MOUNT` reads `jaxpt check --json`, and prints its config if the hosts can reach every
path in it. MOUNT is a folder that they all mount, or empty.
`extras tpu|cuda` reads a config, and prints the extras to install for it.
"""

import json
import os
import re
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
    names = {  # These may be Hub names, which look like relative paths.
        "init_from": config["init_from"],
        "tokenizer.path": config["tokenizer"]["path"],
        "distill.teacher": (config["distill"] or {}).get("teacher"),
    }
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


def config_in(checked: dict) -> dict:
    """Of `jaxpt check --json`. The model has no defaults, since a begun run keeps its own."""
    return {**checked["config"], "model": checked["given"].get("model", {})}


def for_hosts(config: dict) -> dict:
    # The default for a local run_dir is each host's own cache, which only the first would fill.
    cache = {"cache_dir": config["data"]["cache_dir"] or config["run_dir"] + "/cache"}
    return {**config, "data": {**config["data"], **cache}}


def as_json(config: dict) -> str:
    return json.dumps(config, indent=2, ensure_ascii=False)


def extras_for(config: dict) -> list[str]:
    """Those that training needs. Dask is only for `jaxpt prepare`."""
    tasks = config["eval"]["tasks"]
    names = [*paths_in(config).values(), *tasks, config["init_from"], config["tokenizer"]["path"]]
    needs = {
        # A JSON Lines file is the one kind of task that jaxpt scores without lm-eval.
        "eval": not all(re.search(r"(?i)\.(nd)?jsonl?(\.(?!ya?ml)\w+)?$", task) for task in tasks),
        "s3": any(re.search(r"\bs3a?://", name) for name in names if name),
        "wandb": config["log"]["wandb"],
    }
    return [extra for extra, is_needed in needs.items() if is_needed]


def print_extras(platform: str) -> None:
    print(",".join([platform, *extras_for(json.load(sys.stdin.buffer))]))


def print_for_hosts(mount: str) -> None:
    config = config_in(json.load(sys.stdin))
    private = private_paths(config, [mount])
    for key, path in private.items():
        print(f"{key}: the TPU's hosts do not share {path!r}. Use gs://BUCKET/...", file=sys.stderr)
    if private:
        sys.exit(2)
    sys.stdout.buffer.write(as_json(for_hosts(config)).encode())


if __name__ == "__main__":
    {"for-hosts": print_for_hosts, "extras": print_extras}[sys.argv[1]](sys.argv[2])
