# Coffee-Gym with million-parameter models, from scratch, on generated functions with generated feedback.
scratch: {width: 128, layers: 4, heads: 4}
gpus: auto
tasks:
  train: builtin:micro-feedback:8000
  held_out: 1000
env:
  template: "{{ description }}\n{{ code }}\n"
  max_prompt_tokens: 96
  max_reply_tokens: 16
editor:
  model: editor
  env:
    template: "{{ description }}\n{{ code }}\n{{ feedback }}\n"
    reply_format: whole
    max_prompt_tokens: 112
    max_reply_tokens: 56
  rollout: {backend: transformers, batch_samples: 256}
rollout: {backend: transformers, batch_samples: 256}
stages:
  - kind: editor
    name: with-keywords
    keywords: true
    steps: 900
    batch_tasks: 12
    lr: 2.0e-3
    warmup_steps: 20
    final_lr_share: 0.5
    weight_decay: 0.1
    checkpoint_every: 500
  - kind: editor
    steps: 500
    batch_tasks: 12
    lr: 1.0e-3
    warmup_steps: 10
    final_lr_share: 0.05
    weight_decay: 0.1
    checkpoint_every: 500
  - kind: sft
    demonstrations: 200
    steps: 900
    batch_tasks: 8
    lr: 1.0e-3
    warmup_steps: 20
    final_lr_share: 0.05
    weight_decay: 0.3
    checkpoint_every: 500
  - kind: ppo
    steps: 150
    batch_tasks: 32
    group_size: 8
    skip_tied_groups: true
    temperature: 1.8
    lr: 4.0e-4
    warmup_steps: 5
    final_lr_share: 0.1
    critic: shared
    center: group
    gae_lambda: 1.0
    value_coefficient: 0.1
    kl_coefficient: 0.001
    rewards:
      - {kind: execution, partial_credit: 0}
      - {kind: cut_off}
