"""Small runs, drawn by a seed from all the features, and the files that they read.

A feature that the schema rules out beside the earlier ones is left out. The rules that need the
data or the devices are mostly kept here by hand, so a few draws are refused.
"""

import copy
import json
import math
import random
from dataclasses import dataclass, field

from jaxpt.config.run import valid_config
from jaxpt.config.yaml_file import to_yaml
from jaxpt.families import FAMILIES
from jaxpt.model.pipeline import most_runs
from jaxpt.runs.folder import RunDir
from jaxpt.tokenizer import train_tokenizer
from tests import toy
from tests.commands import ROOT
from tests.tokenizer import samples

STORED = [
    "format-1-bert-adamw",
    "format-1-gpt2-adamw-no-begin-token",
    "format-1-qwen3-muon",
    "format-2-experts-batch-stage",
    "format-2-frozen-groups",
    "format-2-llama-no-begin-token",
]
PLUGINS = [
    str(ROOT / name)
    for name in ("examples/gated_conv.py", "examples/auxiliary_loss.py", "tests/together/lab.py")
]
FILES = "../../files"
"""From the folder that a command runs in."""

TEXTS = {
    "jsonl": {"path": f"{FILES}/plain.jsonl"},
    "lines": {"path": f"{FILES}/lines.txt", "split": "line"},
    "books": {"path": f"{FILES}/books"},
    "scored": {"path": f"{FILES}/scored.jsonl", "text_key": "body", "where": "score >= 2"},
    "flawed": {"path": f"{FILES}/flawed.jsonl", "max_bad": 1},
    "table": {"path": f"{FILES}/table.data", "format": "csv"},
}
CHATS = {
    "talk": {"path": f"{FILES}/talk.jsonl"},
    "pairs": {"path": f"{FILES}/pairs.jsonl", "prompt_key": "ask", "completion_key": "answer"},
}


def write_files(folder):
    def write(name, records):
        (folder / name).write_text("".join(f"{json.dumps(each)}\n" for each in records))

    def turn(role):
        return {"role": role, "content": " ".join(rng.choices(toy.WORDS, k=rng.randint(1, 2)))}

    def pair():
        return {"ask": turn("user")["content"], "answer": turn("assistant")["content"]}

    rng = random.Random(0)
    (folder / "books").mkdir(parents=True)
    toy.write_corpus(folder / "plain.jsonl", toy.documents(60))
    (folder / "lines.txt").write_text(
        "".join(f"{text} <think> cano.\n" for text in toy.documents(40, 1))
    )
    for number in range(3):
        (folder / "books" / f"{number}.txt").write_text("\n\n".join(toy.documents(15, 2 + number)))
    scored = enumerate(toy.documents(80, 5))
    write("scored.jsonl", [{"body": text, "score": number % 4} for number, text in scored])
    write("flawed.jsonl", [*({"text": text} for text in toy.documents(40, 6)), {"title": "none"}])
    (folder / "table.data").write_text("\n".join(["text", *toy.documents(40, 7)]))
    write("talk.jsonl", [{"messages": [turn("user"), turn("assistant")]} for _ in range(150)])
    write("pairs.jsonl", [pair() for _ in range(150)])
    write("task.jsonl", [{"query": w, "choices": ["que", "ab"], "gold": 0} for w in toy.WORDS[:3]])
    # Nothing like the sources, so that its loss rises and patience runs out.
    (folder / "foreign.txt").write_text("WHY JAZZ, 1984? " * 20)
    train_tokenizer(toy.documents(60), 290).save(folder / "pieces")
    samples.write_byte_pairs(folder / "pairs")
    letters = [*"abcdefghijklmnopqrstuvwxyz0123456789.,?<>"]
    words = [*toy.WORDS, *letters, *(f"##{letter}" for letter in letters)]
    samples.write_word_pieces(folder / "words", words)


@dataclass
class Draw:
    seed: int
    config: dict = field(default_factory=dict)
    devices: int = 1
    before: list = field(default_factory=list)
    """The commands that make what the config names, in the folder `../before`."""
    export: list = field(default_factory=list)

    def __post_init__(self):
        # A generator for each part, so that a new feature leaves a seed's other parts as they are.
        for part in (
            _start,
            _model,
            _origin,
            _data,
            _training,
            _watching,
            _layout,
            _export,
            _branch,
        ):
            self.rng = random.Random(f"{self.seed} {part.__name__}")
            part(self)

    @property
    def valid(self):
        return valid_config(self.config)

    def as_yaml(self):
        """As a user would write it, who leaves to `init_from` what comes with it."""
        config = copy.deepcopy(self.config)
        if "init_from" in config:
            del config["tokenizer"]["path"]
            config["model"] = {
                k: v for k, v in config["model"].items() if k == "max_positions" and v
            }
        return to_yaml({key: value for key, value in config.items() if value != {}})

    def one_of(self, *values):
        return self.rng.choice(values)

    def by(self, chance):
        return self.rng.random() < chance

    def maybe(self, chance, section, **keys):
        """Set keys of a section, by that chance and if the schema lets it. Returns whether."""
        if not self.by(chance):
            return False
        config = place = copy.deepcopy(self.config)
        for name in filter(None, section.split(".")):
            place = place.setdefault(name, {})
        place.update(keys)
        if is_valid := bool(valid_config(config)):
            self.config = config
        return is_valid

    def each(self, chance, section, **choices):
        for key, values in choices.items():
            self.maybe(chance, section, **{key: self.one_of(*values)})


def _start(draw):
    family = draw.one_of(*FAMILIES)
    draw.config = {
        "run_dir": "run",
        "seed": draw.seed,
        "plugins": PLUGINS,
        "tokenizer": {"vocab_size": 300},
        "model": {"family": family, "layers": 2, "width": 32, "heads": 4, "mlp_width": 32},
        "data": {"seq_len": 32, "sources": {"jsonl": dict(TEXTS["jsonl"])}},
        "train": {"steps": draw.rng.randint(7, 9), "batch_size": 8},
        "optimizer": {"lr": 0.01},
    }


def _model(draw):
    """The family's own half of the time, since few others can be exported."""
    one_of, preset = draw.one_of, FAMILIES[draw.config["model"]["family"]].preset
    if len(pattern := preset.get("pattern", [])) > 2:  # Both its kinds of layer, in two.
        draw.maybe(0.8, "model", pattern=[pattern[0], pattern[-1]])
    draw.maybe(0.2, "model", layers=one_of(1, 3, 4, 4))
    draw.each(0.3, "model", kv_heads=[1, 2, 2], dropout=[0.1], tie_embeddings=[False, True])
    if "window" in preset:
        draw.maybe(0.8, "model", window=9)
    if draw.by(0.5):
        _other_layers(draw)
    scaling = {"type": one_of("yarn", "llama3", "linear"), "factor": 2}
    if scaling["type"] != "linear":
        scaling["original_max_positions"] = 16
    pattern = draw.valid.model.pattern
    if not pattern or any(layer.rope_scaling == "inherit" for layer in pattern):
        draw.maybe(0.15, "model", rope_scaling=scaling)
    if draw.valid.model.experts:
        draw.maybe(0.8, "model.experts", count=4)
        draw.maybe(0.15, "model.experts", active=1, renormalize=False)
        draw.maybe(0.2, "model.experts", router="sigmoid")
        draw.maybe(0.3, "model.experts", groups=2, active_groups=1)
        draw.each(0.2, "model.experts", mlp_width=[16], dense_layers=[0, 1], shared_width=[0, 16])
        draw.each(0.2, "model.experts", shared_gate=[True], z_loss=[1e-3], balance=[0, 0.05])
        draw.each(0.2, "model.experts", bias_rate=[0.05], scale=[2])
    draw.each(0.3, "model.latent", rank=[16], query_rank=[8], value_size=[4], interleaved=[False])
    draw.each(0.3, "model.delta", key_heads=[2], value_heads=[4], value_size=[4], conv_size=[2])


def _other_layers(draw):
    kinds = [{}, {"window": 5}, {"rope_theta": None}, {"experts": None}]
    kinds += [{"mixer": name} for name in ("gated_delta", "latent_attention", "gated_conv")]
    draw.maybe(0.3, "model", experts={"count": 4, "active": 2})
    draw.maybe(0.3, "model", pattern=draw.rng.sample([*kinds, {"feed_forward": "centred"}], 2))
    draw.maybe(0.2, "model", mixer=draw.one_of("gated_delta", "latent_attention", "gated_conv"))
    draw.maybe(0.15, "model", init="mup", tie_embeddings=False)
    draw.each(
        0.1,
        "model",
        causal=[False],
        feed_forward=["centred"],
        attention=["sharper"],
        activation=["relu2", "clamped_swiglu", "softsign"],
        norm=["layer", "layer_no_bias", "rms_plus_one"],
        post_norm=[True],
        embed_norm=[True],
        branch_norm=["after", "both"],
        qk_norm=[True, "all_heads"],
        query_scalar=[4],
        output_gate=[True],
        sinks=[True],
        gated=[False],
        bias=[True, "attention", "qkv"],
        positions=["learned"],
        max_positions=[64],
        token_types=[2],
        head_transform=[True],
        scale_embeddings=[True],
        logit_cap=[5],
        head_size=[16],
        rope_share=[0.5],
        window=[7],
    )
    draw.maybe(0.5, "model", options={"gated_conv": {"taps": 2}})


def _origin(draw):
    """Its tokenizer, and any model that it starts or learns from."""
    causal, by = draw.valid.model.causal, draw.by
    if by(0.35):
        draw.config["tokenizer"] = {"path": f"{FILES}/{draw.one_of('pieces', 'pairs')}"}
        draw.maybe(0.5 * (not causal), "tokenizer", path=f"{FILES}/words")
    if not causal and draw.config["tokenizer"].get("path", "").endswith("pairs"):
        draw.config["tokenizer"]["path"] = f"{FILES}/pieces"  # The other has no mask token.
    if by(0.08):
        parent = copy.deepcopy(draw.config) | {"eval": {"holdout": 0}}
        parent["train"]["steps"] = 1
        draw.before.append(["train", parent])
        draw.config |= {"init_from": "../before/run", "tokenizer": {"path": "../before/run"}}
        draw.maybe(0.25, "distill", teacher="../before/run")
    elif by(0.3):
        runs = [RunDir.open(ROOT / "tests" / "stored" / name / "run") for name in STORED]
        run = draw.one_of(*(run for run in runs if run.config().model.causal == causal))
        draw.config["tokenizer"] = {"path": str(run.path)}
        if by(0.5):
            draw.config |= {"init_from": str(run.path), "model": run.config().given["model"]}
            if by(0.5) and "format-2" in str(run.path):
                draw.before.append(["export", str(run.path), "--format=hf", "--out=hf"])
                draw.config["init_from"] = "../before/hf"
        draw.maybe(0.3 if "init_from" in draw.config else 1, "distill", teacher=str(run.path))
    if draw.valid.distill:
        draw.each(0.3, "distill", weight=[1], temperature=[2])
    else:
        is_bpe = not draw.config["tokenizer"].get("path", "").endswith("words")
        draw.maybe(0.4 * is_bpe, "tokenizer", extend=4)
        draw.maybe(0.2, "tokenizer", add_tokens=["<think>"])
    if draw.maybe(0.5 if "init_from" in draw.config else 0.08, "lora", rank=2):
        draw.each(0.3, "lora", alpha=[4], targets=[["blocks.attention.*"]])


def _data(draw):
    config, rng = draw.valid, draw.rng
    may_add_tokens = config.model.causal and not config.distill
    sources = {name: dict(TEXTS[name]) for name in rng.sample(list(TEXTS), draw.one_of(1, 1, 2, 3))}
    draw.config["data"]["sources"] = sources
    for name in sources:
        draw.each(0.15, f"data.sources.{name}", weight=[0.3, 2], max_tokens=[1500])
        draw.maybe(0.15 * may_add_tokens, f"data.sources.{name}", fim=draw.one_of(0.5, 1))
        draw.maybe(0.5 * (name == "lines"), f"data.sources.{name}", special_tokens="parse")
    if may_add_tokens and draw.by(0.3):
        name = draw.one_of(*CHATS)
        draw.maybe(1, "data.sources", **{name: CHATS[name] | {"weight": draw.one_of(0, 1, 3)}})
        if config.model.positions == "rope" or not config.init_from:
            draw.maybe(1, "model", max_positions=64)
            draw.maybe(1, "data", seq_len=48)
    elif config.tokenizer.path and draw.config["tokenizer"].keys() == {"path"} and draw.by(0.3):
        text, tokenizer = f"{FILES}/plain.jsonl", config.tokenizer.path
        if not any(source.fim for source in draw.valid.data.sources.values()):
            draw.before.append(["prepare", text, f"--tokenizer={tokenizer}", "--out=tokens"])
            draw.maybe(1, "data.sources", prepared={"path": "../before/tokens"})
    names, stages = list(draw.config["data"]["sources"]), []
    for step in sorted(rng.sample(range(2, 8), 2)):
        stage = {"weights": {name: rng.randint(0, 2) for name in names}} if len(names) > 1 else {}
        stage |= {"batch_size": 16} if draw.by(0.12) else {}
        if draw.maybe(0.5, "data", stages=[*stages, {"start_step": step, **stage}]):
            stages = draw.config["data"]["stages"]
    draw.each(0.15, "data", mask_documents=[False], objective=["reweighted"], mask_rate=[0.3])


def _training(draw):
    one_of = draw.one_of
    if draw.maybe(0.08, "spikes", threshold=one_of(1.5, 6)):  # It looks only from step 30 on.
        draw.maybe(1, "train", steps=45)
    elif not draw.maybe(0.1, "train", steps=None, tokens=2200):
        draw.maybe(0.15 * (len(draw.valid.data.sources) == 1), "train", steps=None, epochs=0.9)
    draw.each(0.15, "train", z_loss=[1e-3], skip_steps=[[1], [4, 5]], loss=["smooth"])
    draw.maybe(0.45, "optimizer", name=one_of("muon", "muon", "noisy_lion"))
    draw.each(0.25, "optimizer", state_dtype=["bfloat16"], offload=[True], options=[{"b1": 0.8}])
    draw.each(0.15, "optimizer", clip=[None], base_batch_tokens=[512], beta2=[0.99])
    draw.each(0.15, "optimizer", weight_decay_on=[["vectors"]], weight_decay=[0])
    draw.maybe(0.7, "optimizer", base_width=16)
    groups = [{"blocks.*": {"lr_scale": 0.5, "weight_decay": 0}}]
    if not draw.valid.lora:
        groups += [{name: {"lr_scale": 0}} for name in ("embed.*", "blocks.*", "*norm*")]
    draw.maybe(0.25, "optimizer", groups=one_of(*groups))
    draw.maybe(0.5, "schedule", decay=one_of("linear", "1-sqrt", "constant"))
    draw.each(0.25, "schedule", warmup_steps=[2, "25%"], decay_steps=[3, "50%"], min_lr=[1e-3])
    draw.maybe(0.1, "schedule", decay_end="90%")
    is_large = not draw.config["tokenizer"].get("path", "").endswith("words")
    draw.maybe(0.15 * is_large, "train", sampled_softmax={"size": 128, "until": one_of(4, "80%")})


def _watching(draw):
    one_of, causal = draw.one_of, draw.valid.model.causal
    scale = 5 if draw.valid.spikes.threshold else 1
    draw.maybe(1, "checkpoint", every=scale * one_of(2, 3, 3))
    draw.each(0.25, "checkpoint", keep=[1, 2], keep_every=[5 * scale], keep_best=[False])
    draw.maybe(1, "log", every=one_of(1, 1, 2, 3))
    draw.each(0.12, "log", norms=[True], metrics=[["moved"]], tensorboard=[True])
    draw.maybe(1, "eval", every=scale * one_of(2, 3, 4), holdout=one_of(0, 0.1, 0.1))
    draw.each(0.2, "eval", at_start=[True], max_tokens=[100])
    sets = {"foreign": {"path": f"{FILES}/foreign.txt"}}
    if draw.maybe(0.25, "eval", sets=sets):
        draw.maybe(0.5, "eval", holdout=0)
        draw.maybe(0.7, "train", patience=one_of(1, 2))
    if causal and not draw.valid.distill:
        draw.maybe(0.3 * (draw.valid.data.seq_len > 32), "eval.sets", talk=CHATS["talk"])
    draw.maybe(0.1 * causal, "eval", tasks=[f"{FILES}/task.jsonl"], task_limit=2)
    draw.maybe(0.12, "eval", prompts=["arma" if causal else "arma [MASK]"])
    if causal and draw.valid.eval.prompts:
        draw.maybe(1, "eval", sample_tokens=3)


def _layout(draw):
    one_of, config = draw.one_of, draw.valid
    model, mesh = config.model, {}
    splits = {
        "pipeline": most_runs(model) % 2 == 0,
        "expert": bool(model.experts),
        "tensor": model.kv_heads % 2 == 0,
        "context": True,
        "fsdp": True,
        "data": True,
    }
    axes = [axis for axis in splits if splits[axis]]
    axes += [axis for axis in axes if axis in ("pipeline", "expert")]
    for _ in range(one_of(0, 0, 0, 0, 1, 1, 1, 2, 2, 3)):
        mesh[one_of(*axes)] = 2
    draw.devices = math.prod(mesh.values())
    draw.maybe(1, "mesh", **mesh)
    draw.maybe(0.3, "train", micro_batch_size=one_of(1, 2) if draw.devices < 8 else 1)
    draw.maybe(0.4, "compute", dtype=one_of("bfloat16", "float16"))
    draw.maybe(0.15 * (draw.valid.compute.dtype != "float16"), "compute", matmul="fp8")
    draw.maybe(0.3, "compute", remat=one_of("selective", "full"))
    draw.each(0.15, "compute", embedding=["one_hot"], attention_block=[16], deterministic=[True])
    draw.maybe(0.3 * bool(model.experts), "compute", experts="batched")
    if "pipeline" not in mesh:
        draw.maybe(0.1 if model.layers < 3 else 0.7, "compute", unroll=model.layers < 3)
    elif not (config.init_from or config.log.norms or config.log.metrics):
        is_plain = config.train.loss == "cross_entropy" and config.optimizer.name != "noisy_lion"
        is_plain &= config.optimizer.offload is not True and most_runs(model) == model.layers
        if draw.maybe(0.6 * is_plain, "model", layers=4):
            draw.maybe(1, "compute", interleave=2)


def _export(draw):
    has_gguf = FAMILIES[draw.valid.model.family].gguf
    format = "gguf" if draw.by(0.4 if has_gguf else 0.05) else "hf"
    dtype = draw.one_of("f32", "f32", "f32", "bf16", "q8_0" if format == "gguf" else "f16")
    draw.export = [f"--format={format}", f"--dtype={dtype}"]
    draw.export += draw.one_of([], [], [], [], ["--average=2"], ["--step=best"])


def _branch(draw):
    if not (draw.by(0.06) and draw.valid.train.steps and "init_from" not in draw.config):
        return
    parent = copy.deepcopy(draw.config) | {"schedule": {}}
    parent["train"]["steps"] = 2
    draw.before.append(["train", parent])
    draw.config["branch_from"] = "../before/run/checkpoints/2"
    draw.each(0.4, "optimizer", lr=[0.02, 0.005], groups=[{}])
    draw.maybe(0.2, "train", batch_size=16)
