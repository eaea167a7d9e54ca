# BERT-base (cased) by masked language modelling, all at length 512. Set data.sources.
# The steps, batch and rates are BERT's. But BERT ran 90% of its steps at length 128, so this is
# 131B tokens where it had 43B, and no reproduction of it.
run_dir: runs/bert-base
tokenizer: {path: google-bert/bert-base-cased}
data:
  seq_len: 512
  sources: corpus/
model: {family: bert, layers: 12, width: 768, heads: 12, dropout: 0.1}
train: {steps: 1000000, batch_size: 256}
optimizer: {name: adamw, lr: 1e-4, beta2: 0.999, eps: 1e-6, weight_decay: 0.01}
schedule: {warmup_steps: 10000, decay: linear}
checkpoint: {every: 10000}
eval: {every: 10000, holdout: 0.001}
