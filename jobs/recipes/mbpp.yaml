# A pretrained model learns to repair bugs in MBPP's programs, from a few reference repairs and then from tests alone.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: auto
tasks:
  train:
    - google-research-datasets/mbpp:full:prompt
    - google-research-datasets/mbpp:full:test
    - google-research-datasets/mbpp:full:validation
    - google-research-datasets/mbpp:full:train
  inject: 4
  held_out: 600
  validation: 150
env: {reply_format: edits, max_prompt_tokens: 640, max_reply_tokens: 96}
base: {formats: [whole]}
rollout: {batch_samples: 384}
executor: {max_timeouts: 1}
learner: {micro_batch_tokens: 1536}
stages:
  - kind: sft
    steps: 32
    batch_tasks: 8
    lr: 1.0e-4
    warmup_steps: 3
    final_lr_share: 0.1
  - kind: grpo
    name: rl
    advantage: mean_normalized
    steps: 132
    batch_tasks: 24
    group_size: 16
    temperature: 0.8
    skip_tied_groups: true
    lr: 3.5e-5
    warmup_steps: 4
    final_lr_share: 0.05
    kl_coefficient: 0
    checkpoint_every: 11
    validation: {every: 44, final_model: last}
    rewards:
      - {kind: execution, partial_credit: 0}
