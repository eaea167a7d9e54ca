run_dir: run
seed: 0
init_from: null
branch_from: null
tokenizer:
  path: bytes
  vocab_size: null
  end_token: null
model:
  family: llama
  layers: 2
  width: 8
  heads: 2
  causal: true
  norm: rms
  norm_eps: 1e-05
  post_norm: false
  qk_norm: false
  activation: silu
  gated: true
  bias: false
  positions: rope
  max_positions: null
  token_types: 0
  head_transform: false
  tie_embeddings: true
  dropout: 0.0
  rope_scaling: null
  kv_heads: 2
  head_size: 4
  mlp_width: 16
  rope_theta: 10000.0
  init_std: 0.3535533905932738
data:
  seq_len: 32
  objective: causal
  mask_rate: null
  mask_documents: true
  sources:
    text:
      format: auto
      text_key: text
      split: file
      max_bad: 0
      path: corpus.jsonl
      weight: 1.0
    llmc:
      format: auto
      text_key: text
      split: file
      max_bad: 0
      path: llmc/shard.bin
      weight: 1.0
    nanogpt:
      format: auto
      text_key: text
      split: file
      max_bad: 0
      path: nanogpt/train.bin
      weight: 1.0
  stages: []
  cache_dir: null
train:
  steps: 8
  batch_size: 8
  micro_batch_size: auto
  z_loss: 0.0
  skip_steps: []
optimizer:
  name: adamw
  lr: 0.02
  beta1: 0.9
  beta2: 0.95
  eps: 1e-08
  weight_decay: 0.1
  weight_decay_on:
  - matrices
  - embeddings
  clip: 1.0
schedule:
  warmup_steps: auto
  decay: cosine
  decay_steps: null
  decay_end: null
  min_lr: 0.01
spikes:
  threshold: null
  max_in_a_row: 10
mesh:
  data: auto
  fsdp: auto
  tensor: 1
compute:
  dtype: auto
  attention: auto
  remat: auto
  deterministic: false
checkpoint:
  every: 4
  every_minutes: 30.0
  keep: 3
  keep_every: null
eval:
  every: 1000
  holdout: 0.1
  max_tokens: 1000000
  prompts: []
  sample_tokens: 64
log:
  every: 1
  tensorboard: false
  wandb: null
  profile_steps: null
