# Line credit with a tiny model, from scratch, on generated modules with up to six bugs. Each line is judged by its own tests.
scratch: {width: 96, layers: 3, heads: 4}
gpus: auto
tasks:
  train: builtin:micro-module:3000
  held_out: 600
env:
  template: "{{ description }}\n{{ code }}\n"
  reply_format: whole
  max_prompt_tokens: 96
  max_reply_tokens: 64
rollout: {backend: transformers, batch_samples: 256}
stages:
  - kind: sft
    demonstrations: 100
    steps: 1000
    batch_tasks: 4
    lr: 2.0e-3
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.5
    checkpoint_every: 500
  - kind: grpo
    steps: 120
    batch_tasks: 16
    group_size: 8
    advantage: centered
    lr: 3.0e-4
    warmup_steps: 5
    final_lr_share: 0.1
    kl_coefficient: 0
    rewards:
      - {kind: execution, by_coverage: true, credit_for: fail_to_pass}
