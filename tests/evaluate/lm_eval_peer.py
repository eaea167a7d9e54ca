"""lm-eval's Hugging Face backend, for each model in a file of jobs. It runs beside PyTorch."""

import json
import sys
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

results = []
for job in json.loads(Path(sys.argv[1]).read_text()):
    lm = HFLM(job["model"], device="cpu", dtype="float32", batch_size=4)
    requests = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in job["requests"]]
    results.append({"likelihoods": lm.loglikelihood(requests)})
    if job["tasks"]:
        manager = TaskManager(include_defaults=False)
        options = {"limit": job["limit"], "bootstrap_iters": 1000, "log_samples": False}
        found = simple_evaluate(lm, tasks=job["tasks"], task_manager=manager, **options)
        results[-1]["tasks"] = found["results"]
Path(sys.argv[1]).write_text(json.dumps(results))
