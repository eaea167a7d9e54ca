# speedrun at width 256 with a vocabulary of 32,000, where a sampled softmax saves time. Set data.sources.
extends: speedrun
run_dir: runs/speedrun-32k
tokenizer: {vocab_size: 32000}
model: {width: 256, heads: 8}
train:
  sampled_softmax: {size: 2048, until: 80%}
